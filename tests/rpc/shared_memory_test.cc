// Without gRPC, so that ThreadSanitizer can follow every thread.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <numeric>

#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "engine/job.h"
#include "engine/job/pserver_thread.h"
#include "engine/trainer.h"
#include "framework/base/file.h"
#include "framework/base/thread_pool.h"
#include "rpc/client/session.h"
#include "rpc/transport/segments.h"
#include "rpc/transport/socket_network.h"

namespace cleave {
namespace {

std::unique_ptr<RealNetwork> local_network(
    bool listens, const std::string& token = "a test's own secret, of 32 bytes or more") {
  return make_socket_network(
      {.listen = listens ? "127.0.0.1:0" : "", .token = token, .grpc = false});
}

Message floats_from(float first, int64_t count) {
  Tensor floats;
  const std::span<float> all = floats.reset<float>({count});
  std::iota(all.begin(), all.end(), first);
  return {.values = {floats}};
}

TEST(SharedMemory, HeldArraysKeepTheirValuesPastThePoolsEndAndTheSendersDeath) {
  constexpr int kMessages = SegmentPool::kMostSegments + 20;
  const auto size_of_message = [](int number) { return 1 + (number * 997); };
  const auto listener = local_network(true);
  auto dialler = local_network(false);
  const Link link = dialler->connect(listener->address());
  std::vector<Message> held;
  for (int i = 0; i < kMessages; ++i) {
    Message message = floats_from(static_cast<float>(i), size_of_message(i));
    message.as_request().set_id(i);
    dialler->send(link, std::move(message));
  }
  while (held.size() < kMessages) {
    std::optional<LinkEvent> event = listener->next(30);
    ASSERT_TRUE(event && event->message);
    held.push_back(std::move(*event->message));
  }
  dialler.reset();

  for (int i = 0; i < kMessages; ++i) {
    EXPECT_EQ(held[i].header.request().id(), i);
    EXPECT_TRUE(std::ranges::equal(
        held[i].values.at(0).data.bytes(),
        floats_from(static_cast<float>(i), size_of_message(i)).values[0].data.bytes()));
  }
}

TEST(SharedMemory, ASegmentIsTakenAgainOnlyOnceTheReceiverHasGivenItBack) {
  SegmentPool pool;
  const SegmentPool::Taken first = pool.take(1000);
  const Segment received(first.memory);
  first.bytes[0] = std::byte{7};
  EXPECT_EQ(received.bytes()[0], std::byte{7});
  EXPECT_NE(pool.take(1000).number, first.number);

  received.in_use().store(0);

  EXPECT_EQ(pool.take(1000).number, first.number);
  EXPECT_EQ(pool.take(size_t{1} << 30U).number, 0);
  EXPECT_NE(ftruncate(first.memory.descriptor(), 0), 0);
}

TEST(SharedMemory, AProcessWithAnotherTokenIsNotHeard) {
  const auto listener = local_network(true);
  const auto stranger = local_network(false, "another secret, of 32 bytes or more as well");
  const Link link = stranger->connect(listener->address());
  stranger->send(link, failure_message("hello"));

  EXPECT_FALSE(listener->next(0.3));
  EXPECT_FALSE(stranger->health(link).ever_connected);
}

constexpr int64_t kRowsInUse = 6000;

Program wide_model() {
  Builder builder({.seed = 3});
  const Variable ids = builder.input("id", {kBatch}, DType::kInt64);
  const Variable rows = nn::lookup(builder.table("emb", 32, {.dtype = "bfloat16"}), ids) +
                        nn::lookup(builder.table("other", 32), ids);
  optim::adagrad(0.1).minimize(nn::mean(nn::square(nn::linear(rows, 64) - 0.5)));
  return builder.program();
}

// The batch of so many trainers from that one on.
Feed batch_for(int step, int first_trainer, int trainers) {
  constexpr int64_t kEach = 700;
  Tensor ids;
  int64_t sample = ((step * 4) + first_trainer) * kEach;
  for (int64_t& id : ids.reset<int64_t>({trainers * kEach})) id = sample++ * 7 / 3 % kRowsInUse;
  return {{"id", ids}};
}

Tensor train_and_read(Trainer& trainer, int first_trainer, int trainers,
                      const std::string& folder) {
  for (int step = 0; step < 6; ++step) {
    trainer.step(batch_for(step, first_trainer, trainers));
    if (step != 2) continue;
    trainer.save(folder);
    trainer.load(folder);
  }
  Ints ids(kRowsInUse);
  std::iota(ids.begin(), ids.end(), 0);
  return trainer.read("emb", ids);
}

TEST(SharedMemory, AJobWithThreadsAndSpillingHasTheBitsOfOneProcess) {
  const std::string folder = testing::TempDir() + "/saved-" + unique_suffix();
  Trainer alone(wide_model(), {.replicas = 4}, std::make_shared<Job>(Cluster()));
  const Tensor expected = train_and_read(alone, 0, 4, folder);

  ThreadPool pool(3);
  auto listener = local_network(true);
  const std::string address = listener->address();
  const auto spill = std::make_shared<Spill>(testing::TempDir(), 1 << 20);
  PserverThread pserver(std::move(listener), {.address = address, .spill = spill, .threads = 3},
                        &pool);
  const auto train = [&](int rank) {
    const auto network = local_network(false);
    const auto job = std::make_shared<Job>(
        *network, SessionOptions{.pservers = {address}, .rank = rank, .trainers = 2});
    Trainer trainer(wide_model(), {.replicas = 2, .threads = 2}, job);
    return train_and_read(trainer, 2 * rank, 2, folder);
  };
  auto other = std::async(std::launch::async, train, 1);

  EXPECT_TRUE(std::ranges::equal(train(0).bytes(), expected.bytes()));
  other.get();
  EXPECT_EQ(pserver.wait(), "");
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace cleave
