#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include "tests/rpc/pserver_bench.h"
#include "tests/rpc/simulator/dice.h"

namespace cleave {
namespace {

using testing::HasSubstr;
using Verb = void (*)(wire::Command&, const std::string& name);

constexpr Verb kReadRows = [](auto& command, const auto& name) { command.set_read_rows(name); };
constexpr Verb kWriteRows = [](auto& command, const auto& name) { command.set_write_rows(name); };
constexpr Verb kCountRows = [](auto& command, const auto& name) { command.set_count_rows(name); };
constexpr std::array<Verb, 11> kVerbs{
    kReadRows,
    kWriteRows,
    kCountRows,
    [](auto& command, const auto& name) { command.set_read_slices(name); },
    [](auto& command, const auto& name) { command.set_check_room(name); },
    [](auto& command, const auto& name) { command.mutable_write_slice()->set_variable(name); },
    [](auto& command, const auto& name) {
      command.mutable_freeze()->mutable_save()->set_name(name);
    },
    [](auto& command, const auto& name) { command.set_write(name); },
    [](auto& command, const auto& name) {
      command.mutable_discard()->mutable_save()->set_name(name);
    },
    [](auto& command, const auto& name) { command.mutable_check_load()->set_folder(name); },
    [](auto& command, const auto& name) { command.mutable_load()->set_folder(name); }};

Message command(Verb verb, const std::string& name, std::vector<Value> values) {
  Message message{.values = std::move(values)};
  verb(*message.as_request().mutable_command(), name);
  return message;
}

class PserverTest : public testing::TestWithParam<Mode> {
 protected:
  PserverTest() { bench.admit_trainers(); }
  void TearDown() override { std::filesystem::remove_all(storage); }

  std::string weights() {
    const Message reply = bench.tell(2, PserverBench::pull());
    std::string bytes;
    for (const Value& value : reply.values) {
      bytes.append(reinterpret_cast<const char*>(value.data.bytes().data()),
                   value.data.bytes().size());
    }
    EXPECT_FALSE(bytes.empty()) << reply.header.reply().error() << bench.pserver().failure();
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

  std::filesystem::path storage = fmt::format("{}cleave-pserver-{}", testing::TempDir(), getpid());
  Program program = PserverBench::make_program(GetParam());
  PserverBench bench{program, storage};
};

wire::Exchange& exchange_of(Message& message) { return *message.as_request().mutable_exchange(); }

Value& pushed(Message& message, const std::string& name) {
  const auto& names = exchange_of(message).pushes(0).names();
  const auto at = std::ranges::find_if(names, [&](auto& one) { return one.starts_with(name); });
  return message.values.at(at - names.begin());
}

TEST_P(PserverTest, RefusesAMalformedExchangeAndGoesOn) {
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
  refuses("not joined plan 5", [](Message& m) { m.as_request().set_plan(5); });
  expect_a_step();
}

TEST_P(PserverTest, RefusesAMalformedCommandAndGoesOn) {
  const Tensor ids = Tensor::of<int64_t>({2}, {3, 7});
  const Tensor one = Tensor::of<float>({1, 2}, {1, 1});
  expect_refused(command(kReadRows, "w", {ids}), "'w' is not a table");
  expect_refused(command(kReadRows, "emb", {one}), "int64");
  expect_refused(PserverBench::write_slice(0, {one}), "[2, 1]");
  expect_refused(PserverBench::write_slice(0, {}), "lacks a value");
  expect_refused(command(kWriteRows, "emb", {ids, one}), "[2, 2]");
  for (const int64_t id : {-1, 100}) {
    expect_refused(command(kWriteRows, "emb", {Tensor::of<int64_t>({1}, {id}), one}),
                   fmt::format("the id {} is outside", id));
  }
  expect_refused(PserverBench::write_slice(1, {Tensor::of<float>({2, 1}, {1, 1})}),
                 "no slice of 'w' starts at row 1");
  Message pull = PserverBench::pull();
  pull.values[0] = Tensor::of<int64_t>({2}, {3, 100});
  expect_refused(pull, "100");
  expect_refused(command(kCountRows, "nothing", {}), "'nothing'");
  Message other;
  other.as_request().mutable_command()->mutable_freeze()->mutable_save()->set_name("../up");
  expect_refused(other, "cannot be the name of a save");
  other.as_request().mutable_command()->clear_verb();
  expect_refused(other, "no such command");
  other.as_request().mutable_query();
  expect_refused(other, "no such query");
  other.as_request().mutable_query()->set_claim(storage.native() + "-beside");
  expect_refused(other, "outside the pserver's storage");
  expect_a_step();
}

TEST_P(PserverTest, LetsAStrangerChangeNothing) {
  constexpr Link kStranger = 9;
  expect_refused(bench.push(0), "only a trainer", kStranger);
  expect_refused(bench.join(), "only a trainer", kStranger);
  expect_refused(PserverBench::hello(0), "already has a trainer 0", kStranger);
  expect_refused(PserverBench::hello(2), "has no trainer 2", kStranger);
  bench.tell(kStranger, failure_message("I say that it has failed"));
  bench.pserver().handle({.link = kStranger, .reason = "is dead"});
  expect_a_step();
}

TEST_P(PserverTest, RefusesAMalformedJoinAndGoesOn) {
  const auto refuses = [&](const std::string& words, Value sent) {
    Message join = bench.join();
    join.as_request().set_plan(1);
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
  wire::Request& request = message.as_request();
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
    const Verb verb = kVerbs.at(dice.bits() % kVerbs.size());
    verb(*request.mutable_command(), any_name());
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

// An admitted trainer can fail its own job, but never the process.
TEST_P(PserverTest, AnswersSpoiltMessagesOrFailsTheJobCleanly) {
  const Tensor ids = Tensor::of<int64_t>({2}, {3, 7});
  int refusals = 0;
  int64_t steps = 0;
  for (uint64_t seed = 0; seed < 500; ++seed) {
    sim::Dice dice(seed);
    PserverBench fresh(program, storage);
    fresh.admit_trainers();
    for (int turn = 0; turn < 12 && !fresh.pserver().ended(); ++turn) {
      const int rank = turn % 2;
      Message message = dice.chance(0.7)   ? fresh.push(rank)
                        : dice.chance(0.5) ? PserverBench::pull()
                                           : command(kReadRows, "emb", {ids});
      while (dice.chance(0.4)) spoil(message, program, dice);
      const wire::Reply reply = fresh.tell(rank + 1, std::move(message)).header.reply();
      refusals += reply.error().empty() ? 0 : 1;
      steps = std::max(steps, reply.progress().step());
    }
    if (fresh.pserver().ended()) {
      EXPECT_THAT(fresh.pserver().failure(), HasSubstr("pserver 0 (here): step "))
          << "seed " << seed;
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
    bench.admit_trainers();
    bench.tell(1, bench.push(0));
  }

  void lose(Link link) { bench.pserver().handle({.link = link, .reason = "is dead"}); }
  void barrier(Link link, bool has_leader) {
    Message message;
    message.as_request().mutable_barrier()->set_to_first_only(has_leader);
    message.as_request().mutable_barrier()->set_number(has_leader ? 1 : 0);
    bench.tell(link, message);
  }
  wire::Header come_back() {
    bench.tell(kBack, PserverBench::hello(0));
    bench.silence(1);
    EXPECT_EQ(bench.wait(kBack, 5).header.reply().error(), "");
    return bench.tell(kBack, bench.join()).header;
  }

  Program program = PserverBench::make_program(Mode::kAsync);
  PserverBench bench{program, testing::TempDir()};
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
  EXPECT_TRUE(joined.reply().joined().returning());
  EXPECT_EQ(joined.reply().joined().calls_made(), 0);
}

TEST_F(Returning, WaitsUntilTheJointCallThatItLedHasBeenLedAgain) {
  barrier(1, true);
  barrier(2, true);
  lose(1);
  EXPECT_FALSE(come_back().has_reply());
  for (const bool has_leader : {false, true}) {
    barrier(2, has_leader);
    EXPECT_FALSE(bench.wait(kBack, 1).header.has_reply());
  }
  barrier(2, false);
  const wire::Reply::Joined joined = bench.wait(kBack, 0).header.reply().joined();
  EXPECT_TRUE(joined.returning());
  EXPECT_EQ(joined.calls_made(), 1);
}

TEST_F(Returning, IsHeededAboutAnotherTrainerWhileItsHelloWaits) {
  bench.tell(kBack, PserverBench::hello(0));
  Message news;
  news.header.mutable_changes()->add_changes()->set_rank(1);
  bench.tell(kBack, news);
  bench.silence(1);
  EXPECT_TRUE(bench.wait(2, 0).header.has_expelled());
}

TEST(StandIn, LeavesNoAccountOfTheLostTrainersEarlierBatch) {
  const Program program = PserverBench::make_program(Mode::kAsync, {}, 2);
  PserverBench bench(program, testing::TempDir());
  bench.admit_trainers();
  const auto tell_trainer_1 = [&](Message request) {
    request.as_request().set_changes(1);
    const wire::Reply reply = bench.tell(2, std::move(request)).header.reply();
    EXPECT_EQ(reply.error(), "");
    return reply;
  };
  Message push = bench.push(0);
  exchange_of(push).set_goal(1);
  bench.tell(1, push);
  bench.pserver().handle({.link = 1, .reason = "is dead"});
  Message mend;
  mend.as_request().mutable_mend();
  ASSERT_EQ(tell_trainer_1(mend).standing().last().at(0).pushes_size(), 1);

  exchange_of(push).mutable_stand_in()->set_number(2);
  EXPECT_EQ(tell_trainer_1(push).progress().step(), 2);
  const wire::Applied last = tell_trainer_1(mend).standing().last().at(0);
  EXPECT_EQ(last.number(), 2);
  EXPECT_EQ(last.pushes_size(), 0);
}

TEST(FailedJob, WaitsForATrainerThatHasNotComeAndNotForAReplacement) {
  const Program program = PserverBench::make_program(Mode::kSync);
  PserverBench bench(program, testing::TempDir());
  bench.tell(1, PserverBench::hello(0));
  bench.pserver().handle({.link = 1, .reason = "is dead"});
  bench.tell(2, PserverBench::hello(0));
  EXPECT_FALSE(bench.pserver().ended());
  EXPECT_EQ(bench.tell(3, PserverBench::hello(1)).header.failure(), "trainer 0 is dead");
  EXPECT_TRUE(bench.pserver().ended());
}

TEST(PeriodicSave, DoesNotTakeItsSlowLeaderForIdle) {
  const Program program = PserverBench::make_program(Mode::kAsync);
  PserverBench bench(program, testing::TempDir());
  Message join = bench.join();
  join.as_request().mutable_join()->set_saves(true);
  join.as_request().mutable_join()->set_save_steps(1);
  for (const int rank : {0, 1}) {
    bench.tell(rank + 1, PserverBench::hello(rank));
    bench.tell(rank + 1, join);
  }
  Message opening;
  wire::Barrier& barrier = *opening.as_request().mutable_barrier();
  barrier.set_to_first_only(true);
  barrier.set_saves(true);
  barrier.set_needs_no_idle(true);
  const auto leads = [&](int rank) {
    EXPECT_TRUE(bench.tell(rank + 1, bench.push(rank)).header.reply().progress().save_due());
    bench.tell(rank + 1, opening);
    return bench.wait(rank + 1, 5).header.reply().has_gathered();
  };
  EXPECT_TRUE(leads(0));
  EXPECT_FALSE(leads(1));
}

INSTANTIATE_TEST_SUITE_P(Modes, PserverTest, testing::Values(Mode::kSync, Mode::kAsync),
                         [](const auto& info) { return info.index == 0 ? "Sync" : "Async"; });

}  // namespace
}  // namespace cleave
