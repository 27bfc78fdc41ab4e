#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include "tests/rpc/host_bench.h"
#include "tests/rpc/simulator/dice.h"

namespace cleave {
namespace {

using testing::HasSubstr;
using Verb = wire::Command;

class HostTest : public testing::TestWithParam<Mode> {
 protected:
  HostTest() { bench.seat_trainers(); }
  void TearDown() override { std::filesystem::remove_all(storage); }

  std::string weights() {
    const Message reply = bench.tell(2, HostBench::pull());
    std::string bytes;
    for (const Value& value : reply.values) {
      bytes.append(reinterpret_cast<const char*>(value.data.bytes().data()),
                   value.data.bytes().size());
    }
    EXPECT_FALSE(bytes.empty()) << reply.header.reply().error() << bench.host().failure();
    return bytes;
  }

  void expect_refused(Message request, const std::string& words, Link link = 1) {
    const std::string before = weights();
    bench.tell(link, std::move(request));
    EXPECT_THAT(bench.wait(link, 5).header.reply().error(), HasSubstr(words));
    EXPECT_EQ(weights(), before);
  }

  void expect_a_step() {
    const std::string before = weights();
    bench.tell(1, bench.push(0));
    EXPECT_GE(bench.tell(2, bench.push(1)).header.reply().progress().step(), 1);
    EXPECT_NE(weights(), before);
  }

  std::filesystem::path storage = fmt::format("{}cleave-host-{}", testing::TempDir(), getpid());
  Program program = HostBench::make_program(GetParam());
  HostBench bench{program, storage};
};

wire::Exchange& exchange_of(Message& message) {
  return *HostBench::request_of(message).mutable_exchange();
}

Value& pushed(Message& message, const std::string& name) {
  const auto& names = exchange_of(message).pushes(0).names();
  const auto at = std::ranges::find_if(names, [&](auto& one) { return one.starts_with(name); });
  return message.values.at(at - names.begin());
}

TEST_P(HostTest, RefusesAMalformedExchangeAndGoesOn) {
  const auto refuses = [&](const std::string& words, void (*spoil)(Message&)) {
    Message push = bench.push(0);
    spoil(push);
    expect_refused(push, words);
  };
  refuses("has no value", [](Message& m) { m.values.pop_back(); });
  refuses("values for", [](Message& m) { m.values.push_back(m.values[0]); });
  refuses("w@GRAD", [](Message& m) { pushed(m, "w@GRAD") = Tensor::of<float>({1}, {1}); });
  refuses("w@GRAD", [](Message& m) { pushed(m, "w@GRAD") = Tensor::of<int64_t>({2, 1}, {1, 1}); });
  refuses("emb@GRAD", [](Message& m) { pushed(m, "emb@").index = Tensor::of<int64_t>({1}, {3}); });
  refuses("emb@GRAD", [](Message& m) { pushed(m, "emb@").kind = VarKind::kRagged; });
  refuses("the id 100 is outside",
          [](Message& m) { pushed(m, "emb@").index = Tensor::of<int64_t>({2}, {3, 100}); });
  refuses("2 pushes from 1 replicas", [](Message& m) { exchange_of(m).add_pushes(); });
  refuses("'nothing'",
          [](Message& m) { exchange_of(m).mutable_pushes(0)->set_names(0, "nothing"); });
  refuses("not an input", [](Message& m) { exchange_of(m).mutable_pushes(0)->set_names(0, "w"); });
  refuses("no phase 'serve'", [](Message& m) { exchange_of(m).set_phase("serve"); });
  refuses("go together", [](Message& m) { exchange_of(m).clear_phase(); });
  refuses("'nothing'", [](Message& m) { exchange_of(m).add_recvs("nothing"); });
  refuses("received whole", [](Message& m) { exchange_of(m).add_recvs("emb"); });
  refuses("no table 'w'", [](Message& m) { exchange_of(m).add_prefetches("w"); });
  refuses("not joined plan 5", [](Message& m) { HostBench::request_of(m).set_plan(5); });
  expect_a_step();
}

TEST_P(HostTest, RefusesAMalformedCommandAndGoesOn) {
  const Tensor ids = Tensor::of<int64_t>({2}, {3, 7});
  const Tensor one = Tensor::of<float>({1, 2}, {1, 1});
  expect_refused(HostBench::command(Verb::READ, "w", {ids}), "'w' is not a table");
  expect_refused(HostBench::command(Verb::READ, "emb", {one}), "int64");
  expect_refused(HostBench::command(Verb::WRITE, "w", {one}), "[2, 1]");
  expect_refused(HostBench::command(Verb::WRITE, "w"), "lacks a value");
  expect_refused(HostBench::command(Verb::WRITE, "emb", {one, ids}), "[2, 2]");
  for (const int64_t id : {-1, 100}) {
    expect_refused(HostBench::command(Verb::WRITE, "emb", {one, Tensor::of<int64_t>({1}, {id})}),
                   fmt::format("no id {}", id));
  }
  Message misplaced = HostBench::command(Verb::WRITE, "w", {Tensor::of<float>({2, 1}, {1, 1})});
  HostBench::request_of(misplaced).mutable_command()->set_first_row(1);
  expect_refused(misplaced, "no slice of 'w' starts at row 1");
  Message pull = HostBench::pull();
  pull.values[0] = Tensor::of<int64_t>({2}, {3, 100});
  expect_refused(pull, "100");
  expect_refused(HostBench::command(Verb::ROW_COUNT, "nothing"), "'nothing'");
  expect_refused(HostBench::command(Verb::SAVE, "../up"), "cannot be the name of a save");
  expect_refused(HostBench::command(static_cast<Verb::Verb>(99), ""), "no such command");
  Message outside = HostBench::command(Verb::CLAIM, "");
  HostBench::request_of(outside).mutable_command()->set_folder(storage.native() + "-beside");
  expect_refused(outside, "outside the pserver's storage");
  expect_a_step();
}

TEST_P(HostTest, LetsAStrangerChangeNothing) {
  constexpr Link kStranger = 9;
  expect_refused(bench.push(0), "only a trainer", kStranger);
  expect_refused(bench.join(), "only a trainer", kStranger);
  expect_refused(HostBench::hello(0), "already has a trainer 0", kStranger);
  expect_refused(HostBench::hello(2), "has no trainer 2", kStranger);
  bench.tell(kStranger, failure_message("I say that it has failed"));
  bench.host().handle({.link = kStranger, .reason = "is dead"});
  expect_a_step();
}

TEST_P(HostTest, RefusesAMalformedJoinAndGoesOn) {
  const auto refuses = [&](const std::string& words, Value sent) {
    Message join = bench.join();
    HostBench::request_of(join).set_plan(1);
    join.values[0] = std::move(sent);
    expect_refused(join, words);
  };
  const auto with = [&](const std::string& attr, int64_t value) {
    Program changed = program;
    changed.attrs.set(attr, value);
    return Tensor::of_bytes(to_binary(changed));
  };
  refuses("program", Tensor::of_bytes("no such thing"));
  refuses("float32", Tensor::of<float>({1}, {1}));
  refuses("no pserver 1 of 1", with("pserver", 1));
  refuses("for pserver 0 of 2, not 0 of 1", with("pservers", 2));
  refuses("for 3 trainers", with("trainers", 3));
  expect_refused(bench.join(), "has joined this plan before");
  expect_a_step();
}

void spoil(Message& message, const Program& program, sim::Dice& dice) {
  const auto any_name = [&] { return program.vars()[dice.bits() % program.vars().size()].name; };
  wire::Request& request = HostBench::request_of(message);
  const int place = dice.from(0, std::max<int>(message.values.size(), 1) - 1);
  const bool has_push =
      !request.exchange().pushes().empty() &&
      place < std::min<int>(request.exchange().pushes(0).names_size(), message.values.size());
  const int way = dice.from(0, 6);
  if (way == 0 && has_push) {
    exchange_of(message).mutable_pushes(0)->mutable_names()->DeleteSubrange(place, 1);
    message.values.erase(message.values.begin() + place);
  } else if (way == 1 && has_push) {
    exchange_of(message).mutable_pushes(0)->set_names(place, any_name());
  } else if (way == 2 && request.has_command()) {
    request.mutable_command()->set_name(any_name());
    request.mutable_command()->set_verb(static_cast<Verb::Verb>(dice.from(0, Verb::Verb_MAX)));
  } else if (way == 3 && request.has_exchange()) {
    exchange_of(message).add_recvs(any_name());
  } else if (way == 4 && request.has_exchange()) {
    exchange_of(message).add_pushes();
  } else if (!message.values.empty()) {
    constexpr std::array<int64_t, 7> kIds{INT64_MIN, -1, 3, 3, 100, 1LL << 40U, INT64_MAX};
    Value& value = message.values[place];
    Tensor& tensor = value.kind == VarKind::kDense || dice.chance(0.3) ? value.data : value.index;
    for (int64_t& id : tensor.reset<int64_t>({dice.chance(0.7) ? 2 : dice.from(0, 3)})) {
      id = kIds.at(dice.bits() % kIds.size());
    }
  }
}

// A seated trainer can fail its own job, but never the process.
TEST_P(HostTest, AnswersSpoiltMessagesOrFailsTheJobCleanly) {
  const Tensor ids = Tensor::of<int64_t>({2}, {3, 7});
  int refusals = 0;
  int64_t steps = 0;
  for (uint64_t seed = 0; seed < 500; ++seed) {
    sim::Dice dice(seed);
    HostBench fresh(program, storage);
    fresh.seat_trainers();
    for (int turn = 0; turn < 12 && !fresh.host().ended(); ++turn) {
      const int rank = turn % 2;
      Message message = dice.chance(0.7)   ? fresh.push(rank)
                        : dice.chance(0.5) ? HostBench::pull()
                                           : HostBench::command(Verb::READ, "emb", {ids});
      while (dice.chance(0.4)) spoil(message, program, dice);
      const wire::Reply reply = fresh.tell(rank + 1, std::move(message)).header.reply();
      refusals += reply.error().empty() ? 0 : 1;
      steps = std::max(steps, reply.progress().step());
    }
    if (fresh.host().ended()) {
      EXPECT_THAT(fresh.host().failure(), HasSubstr("pserver 0 (here): step ")) << "seed " << seed;
    }
  }
  EXPECT_GT(refusals, 100);
  EXPECT_GT(steps, 3);
}

// Trainer 0 of an async job is lost, and comes back on another link.
class Returning : public testing::Test {
 protected:
  static constexpr Link kBack = 3;

  Returning() {
    bench.seat_trainers();
    bench.tell(1, bench.push(0));
  }

  void lose(Link link) { bench.host().handle({.link = link, .reason = "is dead"}); }
  void meet(Link link, bool is_led) {
    Message message;
    HostBench::request_of(message).mutable_meet()->set_to_first_only(is_led);
    HostBench::request_of(message).mutable_meet()->set_number(is_led ? 1 : 0);
    bench.tell(link, message);
  }
  wire::Header come_back() {
    bench.tell(kBack, HostBench::hello(0));
    bench.silence(1);
    EXPECT_EQ(bench.wait(kBack, 5).header.reply().error(), "");
    return bench.tell(kBack, bench.join()).header;
  }

  Program program = HostBench::make_program(Mode::kAsync);
  HostBench bench{program, testing::TempDir()};
};

TEST_F(Returning, FindsTheValuesThoughAllOthersHaveLeft) {
  Message goodbye;
  goodbye.header.mutable_goodbye();
  bench.tell(2, goodbye);
  EXPECT_EQ(come_back().reply().progress().step(), 1);
}

TEST_F(Returning, TakesPartInAFirstJointCallThatHasNotBegun) {
  lose(1);
  const wire::Header joined = come_back();
  EXPECT_TRUE(joined.has_reply());
  EXPECT_THAT(joined.reply().counts(), testing::ElementsAre(1, 0));
}

TEST_F(Returning, WaitsUntilTheJointCallThatItLedHasBeenLedAgain) {
  meet(1, true);
  meet(2, true);
  lose(1);
  EXPECT_FALSE(come_back().has_reply());
  for (const bool is_led : {false, true}) {
    meet(2, is_led);
    EXPECT_FALSE(bench.wait(kBack, 1).header.has_reply());
  }
  meet(2, false);
  EXPECT_THAT(bench.wait(kBack, 0).header.reply().counts(), testing::ElementsAre(1, 1));
}

INSTANTIATE_TEST_SUITE_P(Modes, HostTest, testing::Values(Mode::kSync, Mode::kAsync),
                         [](const auto& info) { return info.index == 0 ? "Sync" : "Async"; });

}  // namespace
}  // namespace cleave
