// The codec, the link manager, and single faults on simulated links.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <limits>
#include <numeric>

#include "engine/build/all_ops.h"
#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "engine/trainer.h"
#include "rpc/client/session.h"
#include "rpc/server/pserver.h"
#include "rpc/server/sum.h"
#include "tests/rpc/simulator/fabric.h"

namespace cleave {
namespace {

using testing::HasSubstr;

Tensor ids_from(int64_t first, int64_t count) {
  Tensor ids;
  const std::span<int64_t> all = ids.reset<int64_t>({count});
  std::iota(all.begin(), all.end(), first);
  return ids;
}

Packet packet_of(std::vector<Value> values) {
  Message message = failure_message("some text");
  message.values = std::move(values);
  return {.message = std::make_shared<Message>(std::move(message))};
}

std::vector<Packet> decode(const std::vector<std::string_view>& parts) {
  Decoder decoder;
  std::vector<Packet> packets;
  for (const std::string_view part : parts) decoder.decode(std::as_bytes(std::span(part)), packets);
  return packets;
}

bool is_same(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         std::ranges::equal(a.bytes(), b.bytes());
}

TEST(Codec, AValueThatWasSentAheadTravelsOnceUnlessItHasChanged) {
  Tensor kept;
  Tensor changed;
  for (Tensor* tensor : {&kept, &changed}) std::ranges::fill(tensor->reset<float>({1000}), 1.0F);
  Message ahead{.values = {kept, changed}};
  ahead.header.mutable_ahead();
  Encoder encoder;
  const auto encode = [&](Message message) {
    return sim::join_pieces(
        encoder.encode({.message = std::make_shared<Message>(std::move(message))}));
  };
  const std::string early = encode(std::move(ahead));
  changed.write<float>()[0] = 2;
  Message push{.values = {changed, kept}};
  push.as_request().mutable_exchange();
  const std::string first = encode(push);
  const std::string second = encode(push);

  EXPECT_NEAR(first.size(), 4000, 100);
  EXPECT_NEAR(second.size(), 8000, 100);
  const std::vector<Packet> packets = decode({early, first, second});
  EXPECT_EQ(packets.at(0).message, nullptr);
  EXPECT_TRUE(is_same(packets.at(1).message->values.at(0).data, changed));
  EXPECT_TRUE(is_same(packets.at(1).message->values.at(1).data, kept));
  EXPECT_THROW(decode({first}), Error);
}

bool is_same_value(const Value& a, const Value& b) {
  return a.kind == b.kind && is_same(a.data, b.data) && is_same(a.index, b.index);
}

bool is_same_packet(const Packet& a, const Packet& b) {
  if (a.control.SerializeAsString() != b.control.SerializeAsString()) return false;
  if (!a.message || !b.message) return a.message == b.message;
  return a.message->header.SerializeAsString() == b.message->header.SerializeAsString() &&
         std::ranges::equal(a.message->values, b.message->values, is_same_value);
}

TEST(Codec, LeavesALargePieceWhereItArrivedAndItAddsUpWhereverItIsCut) {
  constexpr int64_t kCount = 9000;
  Message message;
  message.header.mutable_request()->mutable_combine()->add_pieces();
  const Tensor own = message.values.emplace_back(ids_from(0, kCount).reshaped({1, kCount})).data;
  const auto stream = std::make_shared<std::string>(
      sim::join_pieces(Encoder().encode({.message = std::make_shared<Message>(message)})));
  for (const size_t run : {1, 13, 4096}) {
    Decoder decoder;
    std::vector<Packet> packets;
    for (size_t at = 0; at < stream->size(); at += run) {
      decoder.decode(std::as_bytes(std::span(std::string_view(*stream).substr(at, run))), packets,
                     stream);
    }
    const Tensor& piece = packets.at(0).message->values.at(0).data;
    Tensor total(DType::kInt64, {kCount});

    add_up(std::array{&piece, &own, &piece}, DType::kInt64, false, total.writable_bytes());

    EXPECT_EQ(std::to_address(run_from(piece, (8 * kCount) - 1).end()),
              std::to_address(std::as_bytes(std::span(*stream)).end()));
    for (int64_t i = 0; i < kCount; ++i) ASSERT_EQ(total.read<int64_t>()[i], 3 * i);
    EXPECT_TRUE(is_same(piece, own));
  }
}

TEST(Codec, PadsTheHeadOfALargeMessageOnly) {
  const auto head_bytes = [](int64_t ids) {
    Message message;
    message.values.emplace_back(ids_from(0, ids));
    return Encoder().encode({.message = std::make_shared<Message>(message)}).front().head.size();
  };
  EXPECT_LT(head_bytes(1000), 32);
  EXPECT_GT(head_bytes(10'000), 256);
  EXPECT_GT(head_bytes((kWirePieceBytes / 8) + 1), 256);
}

TEST(Codec, GivesTheSamePacketsWhereverTheBytesAreCut) {
  const Tensor rows = Tensor::of<float>({2, 2}, {1, 2, 3, 4});
  std::vector<Packet> packets{
      packet_of({rows, Tensor::scalar(0.5), Tensor::of_bytes(""), ids_from(5, 8)}),
      {},
      packet_of({Value::sparse(ids_from(0, 2), rows), ids_from(5, 8),
                 Value::ragged(rows, Tensor::of<int64_t>({3}, {0, 0, 2}))}),
      packet_of({})};
  packets[1].control.set_received(7);
  Encoder encoder;
  std::string stream;
  for (const Packet& packet : packets) stream += sim::join_pieces(encoder.encode(packet));
  const std::string_view all = stream;
  for (size_t first = 0; first <= all.size(); ++first) {
    for (const size_t second : {1, 3, 17}) {
      const std::string_view rest = all.substr(first);
      const auto got = decode({all.substr(0, first), rest.substr(0, second),
                               rest.substr(std::min(second, rest.size()))});
      ASSERT_TRUE(std::ranges::equal(got, packets, is_same_packet)) << first << " + " << second;
    }
  }
  EXPECT_EQ(decode({all.substr(0, all.size() - 1)}).size(), packets.size() - 1);
}

TEST(Codec, CutsALargeTensorIntoPieces) {
  const Packet packet = packet_of({ids_from(0, (2 * kWirePieceBytes / sizeof(int64_t)) + 1)});
  const std::vector<Piece> pieces = Encoder().encode(packet);
  ASSERT_EQ(pieces.size(), 3);
  EXPECT_EQ(sim::join_pieces({pieces[1]}).size(), kWirePieceBytes);
  EXPECT_TRUE(is_same_packet(decode({sim::join_pieces(pieces)}).at(0), packet));
}

TEST(Codec, NamesARecentListOfIdsAndSendsAnOldOneAgain) {
  Encoder encoder;
  std::string stream;
  std::vector<Packet> packets;
  std::vector<bool> carried;
  for (const int first : {0, 1, 0, 2, 3, 0, 3}) {
    const Packet& packet = packets.emplace_back(packet_of({ids_from(first, 100)}));
    const std::string bytes = sim::join_pieces(encoder.encode(packet));
    carried.push_back(bytes.size() > 100 * sizeof(int64_t));
    stream += bytes;
  }
  EXPECT_THAT(carried, testing::ElementsAre(true, true, false, true, true, true, false));
  EXPECT_TRUE(std::ranges::equal(decode({stream}), packets, is_same_packet));
}

TEST(Codec, RoundsOnlyArraysOfFloatsToBfloat16) {
  // Halfway cases go to the even neighbour, and the largest float does not become infinity.
  const float largest = std::numeric_limits<float>::max();
  const Tensor exact = Tensor::of<float>({4}, {1 + 0x1p-8F, 1 + 0x3p-8F, -0.1F, largest});
  const Tensor rounded = Tensor::of<float>({4}, {1, 1 + 0x1p-6F, -0x1.9Ap-4F, 0x1.FEp127F});
  Message message = *packet_of({exact, Tensor::scalar(0.1), ids_from(257, 2)}).message;
  message.bfloat16 = true;
  const std::string stream =
      sim::join_pieces(Encoder().encode({.message = std::make_shared<Message>(message)}));
  const std::string_view all = stream;
  for (size_t cut = 0; cut < all.size(); ++cut) {
    EXPECT_TRUE(is_same_packet(decode({all.substr(0, cut), all.substr(cut)}).at(0),
                               packet_of({rounded, Tensor::scalar(0.1), ids_from(257, 2)})));
  }
}

std::string refusal_of(const std::string& frame, std::optional<uint32_t> claimed = {}) {
  const uint32_t length = claimed.value_or(frame.size());
  try {
    decode({{reinterpret_cast<const char*>(&length), sizeof(length)}, frame});
  } catch (const Error& error) {
    return error.what();
  }
  return "it was accepted";
}

std::string frame_of(const Ints& dims, void (*spoil)(wire::ValueSpec&) = nullptr) {
  wire::Frame frame;
  frame.mutable_header()->mutable_goodbye();
  wire::ValueSpec& value = *frame.add_values();
  value.mutable_data()->mutable_dims()->Add(dims.begin(), dims.end());
  if (spoil != nullptr) spoil(value);
  return frame.SerializeAsString();
}

TEST(Codec, RefusesMalformedFramesAndThoseOverItsLimits) {
  using Spec = wire::ValueSpec;
  EXPECT_EQ(refusal_of(frame_of({2})), "it was accepted");
  EXPECT_THAT(refusal_of("\xff\xff\xff"), HasSubstr("cannot be parsed"));
  EXPECT_THAT(refusal_of("", kMaxHeaderBytes + 1), HasSubstr("a header can have at most"));
  EXPECT_THAT(refusal_of(frame_of({-1})), HasSubstr("negative"));
  EXPECT_THAT(refusal_of(frame_of({(kMaxMessageBytes / 4) + 1})), HasSubstr("at most 64 GiB"));
  EXPECT_THAT(refusal_of(frame_of({1LL << 32U, 1LL << 32U})), HasSubstr("at most 64 GiB"));
  EXPECT_THAT(refusal_of(frame_of({0, INT64_MAX, 3})), HasSubstr("at most 64 GiB"));
  EXPECT_THAT(refusal_of(frame_of(Ints(100, 1))), HasSubstr("axes"));
  EXPECT_THAT(refusal_of(frame_of({}, [](Spec& s) { s.set_kind(3); })), HasSubstr("no kind is 3"));
  EXPECT_THAT(refusal_of(frame_of({}, [](Spec& s) { s.mutable_data()->set_dtype(9); })),
              HasSubstr("no dtype is 9"));
  EXPECT_THAT(refusal_of(frame_of({}, [](Spec& s) { s.mutable_data()->set_same_as(0); })),
              HasSubstr("no recent list"));
  const auto round_ids = [](Spec& s) {
    s.mutable_data()->set_dtype(static_cast<uint32_t>(DType::kInt64));
    s.mutable_data()->set_bfloat16(true);
  };
  EXPECT_THAT(refusal_of(frame_of({2}, round_ids)), HasSubstr("int64"));
}

// A link manager on connection 1, whose packets the test carries by hand.
struct Side final : Wire {
  Connection dial(const std::string& /*address*/) override { return 1; }
  void transmit(Connection /*connection*/, const Packet& packet) override {
    sent.push_back(packet);
  }
  void hang_up(Connection /*connection*/) override {}
  void pass_to(Side& other) {
    for (const Packet& packet : std::exchange(sent, {})) other.link_manager.on_packet(1, packet);
  }

  std::vector<Packet> sent;
  std::vector<LinkEvent> events;
  LinkManager link_manager{*this, 30, 1, [this](LinkEvent e) { events.push_back(std::move(e)); }};
};

struct TwoSides : testing::Test {
  TwoSides() {
    caller.link_manager.send(link, failure_message("first"));
    listener.link_manager.on_accepted(1);
  }

  Side caller;
  Side listener;
  Link link = caller.link_manager.connect("there");
};

// match-1
TEST_F(TwoSides, RefuseAnotherProtocolVersionAndNameBoth) {
  caller.sent.at(0).control.mutable_open()->set_version(kProtocolVersion + 6);
  caller.pass_to(listener);
  listener.pass_to(caller);
  caller.pass_to(listener);

  EXPECT_THAT(listener.events, testing::IsEmpty());
  ASSERT_EQ(caller.events.size(), 1);
  EXPECT_EQ(caller.events[0].reason,
            fmt::format("speaks protocol version {}, but this process speaks {}", kProtocolVersion,
                        kProtocolVersion + 6));
}

TEST_F(TwoSides, DropAMessageThatIsSentAgainAndRefuseAGap) {
  caller.pass_to(listener);
  listener.pass_to(caller);
  Packet first = caller.sent.at(0);
  caller.sent.push_back(first);
  caller.pass_to(listener);
  EXPECT_EQ(listener.events.size(), 1);

  first.control.set_sequence(3);
  listener.link_manager.on_packet(1, first);
  ASSERT_EQ(listener.events.size(), 2);
  EXPECT_EQ(listener.events[1].reason, "skipped a message");
}

TEST_F(TwoSides, RedialForTheLastWordsUntilNobodyListens) {
  caller.pass_to(listener);
  listener.pass_to(caller);
  caller.link_manager.close(link);
  for (const Seconds now : {0.2, 0.4, 0.6}) {
    caller.link_manager.on_broken(1, Breakage::kPassing, "reset");
    caller.link_manager.tick(now);
    EXPECT_TRUE(caller.link_manager.lingers());
  }
  caller.link_manager.on_broken(1, Breakage::kNoListener, "refused");
  EXPECT_FALSE(caller.link_manager.lingers());
}

// wrong-11
TEST(Link, AppliesAPushOnceThoughItsReplyIsLost) {
  for (const Mode mode : {Mode::kSync, Mode::kAsync}) {
    sim::Timeline timeline;
    sim::Fabric fabric(timeline, 1, 0.001);
    sim::Node trainer_node(fabric, "trainer", 3);
    sim::Node pserver_node(fabric, "pserver", 3);
    Pserver pserver(pserver_node, {.address = "pserver"}, all_ops());
    pserver_node.on_event = [&] {
      timeline.after(0, [&] { pserver.handle(*pserver_node.next(0)); });
    };
    int64_t lost = 0;
    fabric.on_message = [&](const sim::Node& /*sender*/, const Message& message) {
      if (message.header.reply().progress().step() <= lost) return;
      ++lost;
      fabric.silence_any();
    };
    Builder builder;
    const Variable w = builder.parameter("w", {1}, {.init = 0.0});
    optim::sgd(1).minimize(nn::mean(w * builder.input("x", {kBatch})));
    timeline.spawn([&] {
      const SessionOptions options{.pservers = {"pserver"}, .limits = {.timeout = 10}};
      EXPECT_NO_THROW({
        Trainer trainer(builder.program(), {.mode = mode},
                        std::make_shared<Job>(trainer_node, options));
        for (int step = 0; step < 3; ++step) trainer.step({{"x", Tensor::of<float>({1}, {1})}});
        EXPECT_EQ(trainer.read("w").item<float>(), -3);
      });
      trainer_node.kill();
      pserver_node.kill();
    });
    timeline.run();
    EXPECT_EQ(lost, 3);
  }
}

TEST(JointCall, IsLedAgainIfItsLeaderIsLost) {
  sim::Timeline timeline;
  sim::Fabric fabric(timeline, 1, 0.001);
  std::array<sim::Node, 3> nodes{{{fabric, "t0", 1}, {fabric, "t1", 1}, {fabric, "pserver", 1}}};
  Pserver pserver(nodes[2], {.address = "pserver"}, all_ops());
  nodes[2].on_event = [&] { timeline.after(0, [&] { pserver.handle(*nodes[2].next(0)); }); };
  fabric.on_message = [&](const sim::Node& sender, const Message& message) {
    if (&sender != nodes.data() || !message.header.request().has_command()) return;
    timeline.after(0, [&] { nodes[0].kill(); });
  };
  Builder builder;
  optim::sgd(1).minimize(nn::mean(builder.parameter("w", {1}) * builder.input("x", {kBatch})));
  const auto write = [&](int rank) {
    const SessionOptions options{
        .pservers = {"pserver"}, .rank = rank, .trainers = 2, .limits = {.timeout = 10}};
    Trainer trainer(builder.program(), {.mode = Mode::kAsync},
                    std::make_shared<Job>(nodes.at(rank), options));
    trainer.write("w", Tensor::of<float>({1}, {rank + 5.0F}));
    return trainer.read("w").item<float>();
  };
  timeline.spawn([&] { EXPECT_THROW(write(0), Error); });
  timeline.spawn([&] {
    EXPECT_NO_THROW(EXPECT_EQ(write(1), 6));
    for (sim::Node& node : nodes) node.kill();
  });
  timeline.run();
}

}  // namespace
}  // namespace cleave
