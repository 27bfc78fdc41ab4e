// Copies that move while threads step, save and send rows, where ThreadSanitizer can watch.
#include <absl/strings/match.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <list>
#include <numeric>

#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "engine/data/array_dataset.h"
#include "engine/job/pserver_thread.h"
#include "engine/trainer.h"
#include "framework/base/thread_pool.h"
#include "rpc/client/inquiry.h"
#include "rpc/client/session.h"
#include "rpc/transport/socket_network.h"

namespace cleave {
namespace {

constexpr int64_t kRowsToMove = 20'000;

std::unique_ptr<RealNetwork> open_local_network(bool listens) {
  return make_socket_network({.listen = listens ? "127.0.0.1:0" : "",
                              .token = "a token that is long enough to be a key",
                              .grpc = false});
}

// Each row counts the times that it was trained on.
Program make_counting_model() {
  Builder builder;
  const Variable ids = builder.input("id", {kBatch}, DType::kInt64);
  optim::sgd(1).minimize(-nn::sum(nn::lookup(builder.table("uses", 16, {.init = 0.0}), ids)));
  return builder.program();
}

class MovingCopies : public testing::Test {
 protected:
  MovingCopies() {
    std::iota(ids.begin(), ids.end(), 0);
    addresses = {add_pserver({}), add_pserver({})};
  }
  void TearDown() override { std::filesystem::remove_all(folder); }

  std::string add_pserver(PserverOptions options) {
    std::unique_ptr<RealNetwork> network = open_local_network(true);
    std::string address = options.address = network->address();
    options.threads = 2;
    options.small_save_bytes = 0;
    pservers.emplace_back(std::move(network), std::move(options), &pools.emplace_back(2));
    return address;
  }

  // Gives the passes that it has made, and the table.
  std::pair<int64_t, Tensor> train(int rank, const std::function<void(Trainer&)>& after_step) {
    const std::unique_ptr<RealNetwork> network = open_local_network(false);
    const SessionOptions options{.pservers = addresses,
                                 .rank = rank,
                                 .trainers = 2,
                                 .views = folder,
                                 .copies = 2,
                                 .incarnation = static_cast<uint64_t>(2 + (2 * rank))};
    Trainer trainer(make_counting_model(), {.checkpoint_dir = folder, .checkpoint_every = 7},
                    std::make_shared<Job>(*network, options));
    data::ArrayDataset dataset({{"id", Tensor::of<int64_t>({kRowsToMove}, ids)}},
                               {.batch_size = 1000});
    const auto on_event = [&](const Event&) { after_step(trainer); };
    trainer.train(dataset, {.epochs = INT64_MAX, .on_event = on_event, .report_seconds = 0});
    const int64_t passes = trainer.epoch() + 1;
    trainer.train(dataset, {.until_epoch = passes});
    return {passes, trainer.read("uses", ids)};
  }

  std::filesystem::path folder = testing::TempDir() + fmt::format("moving-copies-{}", getpid());
  Ints ids = Ints(kRowsToMove);
  Names addresses;
  std::list<ThreadPool> pools;
  std::list<PserverThread> pservers;
};

TEST_F(MovingCopies, LoseNoUpdate) {
  std::promise<void> has_rows;
  std::once_flag once;
  std::atomic<bool> has_moved = false;
  const auto after_step = [&](Trainer& trainer) {
    if (trainer.samples() >= kRowsToMove) std::call_once(once, [&] { has_rows.set_value(); });
    if (has_moved) trainer.stop();
  };
  std::array trainers{std::async(std::launch::async, [&] { return train(0, after_step); }),
                      std::async(std::launch::async, [&] { return train(1, after_step); })};
  has_rows.get_future().wait();
  add_pserver({.index = 1, .pservers = 2, .rendezvous = addresses[1]});
  const std::unique_ptr<RealNetwork> asker = open_local_network(false);
  while (!absl::StrContains(ask_status(*asker, addresses[1], 30), "has 3 pserver processes")) {
  }
  pservers.front().stop();
  EXPECT_EQ(pservers.front().wait(), "");
  has_moved = true;

  for (auto& trainer : trainers) {
    const auto [passes, uses] = trainer.get();
    EXPECT_EQ(std::ranges::count(uses.read<float>(), static_cast<float>(passes)), uses.size());
  }
  EXPECT_EQ(std::next(pservers.begin())->wait(), "");
}

}  // namespace
}  // namespace cleave
