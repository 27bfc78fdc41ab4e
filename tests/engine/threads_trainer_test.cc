// Trainers and pservers as threads, which ThreadSanitizer can watch.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "engine/executor.h"
#include "engine/predictor.h"
#include "engine/pserver.h"
#include "engine/trainer.h"
#include "engine/transpile.h"

namespace cleave {
namespace {

constexpr int kSteps = 8;
constexpr int kSamples = 12;  // in a step, over all trainers
const Ints kIds{0, 1, 2, 3, 4};

// The layer is large enough to be sliced, and for gRPC to send it without a copy.
Program make_model() {
  Builder builder({.seed = 3});
  const Variable ids = builder.input("id", {kBatch}, DType::kInt64);
  const Variable rows = nn::lookup(builder.table("emb", 32, {.init = init::normal()}), ids);
  const Variable out = nn::tanh(nn::linear(rows, 600, {.name = "layer"}));
  optim::momentum(1).minimize(nn::mean(nn::square(out - 0.5), {.name = "loss"}));
  return builder.program();
}

Feed batch_of(int64_t step, int rank, int world_size) {
  Tensor ids;
  int64_t sample = (step * kSamples) + (rank * kSamples / world_size);
  for (int64_t& id : ids.reset<int64_t>({kSamples / world_size})) id = (sample++ * 7 / 3) % 5;
  return {{"id", ids}};
}

class Batches final : public BatchSource {
 public:
  void start(const Pass& pass) override { pass_ = pass; }
  std::optional<Feed> next() override {
    if (pass_.first_batch == kSteps) return std::nullopt;
    return batch_of(pass_.first_batch++, pass_.rank, pass_.world_size);
  }

 private:
  Pass pass_;
};

void expect_equals_local(Trainer& trainer) {
  const Program program = make_model();
  Executor local{Cluster()};
  const Tensor start = local.read(program, "emb", kIds);
  for (int step = 0; step < kSteps; ++step) local.run(program, batch_of(step, 0, 1));
  const auto distance = [](const Tensor& got, const Tensor& wanted) {
    float tolerances = 0;
    for (int64_t i = 0; const float x : wanted.read<float>()) {
      const float error = std::abs(got.read<float>()[i++] - x);
      tolerances = std::max(tolerances, error / (1e-5F + (1e-4F * std::abs(x))));
    }
    return tolerances;
  };
  EXPECT_GT(distance(start, local.read(program, "emb", kIds)), 100);
  EXPECT_LE(distance(trainer.read("emb", kIds), local.read(program, "emb", kIds)), 1);
  EXPECT_LE(distance(trainer.read("layer.weight"), local.read(program, "layer.weight")), 1);
}

TEST(Replicas, EqualTheLocalRun) {
  Trainer trainer(make_model(), {.replicas = 3}, std::make_shared<Job>(Cluster(), 3));
  Batches batches;
  trainer.train(batches);
  expect_equals_local(trainer);
}

TEST(Replicas, TakeAPlanOnlyIfItIsForThem) {
  const Plan plan = transpile(make_model(), {.trainers = 2, .pservers = 3});
  const auto train = [&](int replicas, int pservers) {
    Trainer trainer(plan, {.replicas = replicas}, std::make_shared<Job>(Cluster(), pservers));
    Batches batches;
    trainer.train(batches);
    expect_equals_local(trainer);
  };
  train(2, 3);
  const auto is_refused = testing::ThrowsMessage<Error>(testing::HasSubstr("plan was made for"));
  EXPECT_THAT([&] { train(1, 3); }, is_refused);
  EXPECT_THAT([&] { train(2, 2); }, is_refused);
}

TEST(Replicas, CanBeReadAndStoppedFromOtherThreads) {
  const auto job = std::make_shared<Job>(Cluster(), 2);
  Trainer trainer(make_model(), {.mode = Mode::kAsync, .replicas = 2, .overlap = true}, job);
  Trainer neighbour(make_model(), {}, job);
  std::promise<void> started;
  std::once_flag once;
  auto training = std::async(std::launch::async, [&] {
    Batches batches;
    const auto tell = [&](const Event&) { std::call_once(once, [&] { started.set_value(); }); };
    return trainer.train(batches, {.epochs = INT64_MAX, .on_event = tell});
  });
  started.get_future().wait();
  Batches batches;
  neighbour.train(batches);
  trainer.stop();
  const int64_t samples = trainer.samples();

  EXPECT_EQ(training.get().samples, samples);
  expect_equals_local(neighbour);
}

TEST(OnePserver, ServesTheTrainersOfSeveralThreads) {
  const auto job = std::make_shared<Job>(Cluster(), 1);
  const auto train = [&](const TrainerOptions& options) {
    Trainer trainer(make_model(), options, job);
    Batches batches;
    trainer.train(batches);
    expect_equals_local(trainer);
  };
  auto other = std::async(std::launch::async, train, TrainerOptions{.replicas = 2});
  train({});
  other.get();
}

TEST(Predictor, GivesEachThreadWhatTheTrainerPredicts) {
  const std::filesystem::path folder = testing::TempDir() + fmt::format("predictor-{}", getpid());
  Trainer trainer(make_model(), {}, std::make_shared<Job>(Cluster()));
  Batches batches;
  trainer.train(batches);
  trainer.save(folder);
  const Predictor predictor(folder, {"layer"});
  std::filesystem::remove_all(folder);

  std::array<std::future<Feed>, kSteps> replies;
  for (int step = 0; step < kSteps; ++step) {
    replies.at(step) = std::async(std::launch::async, [&, step] {
      std::ignore = predictor.predict(batch_of(0, 0, 2));
      return predictor.predict(batch_of(step, 0, 1));
    });
  }

  for (int step = 0; step < kSteps; ++step) {
    const Feed expected = trainer.predict(batch_of(step, 0, 1), {"layer"});
    EXPECT_TRUE(std::ranges::equal(replies.at(step).get().at("layer").data.read<float>(),
                                   expected.at("layer").data.read<float>()));
  }
}

// Two pservers and two trainers on loopback.
class OverGrpc : public testing::Test {
 protected:
  OverGrpc() {
    const Cluster settings = cluster;
    for (std::promise<std::string>& address : addresses_) {
      const ServeOptions options{.on_listening = [&](auto& own) { address.set_value(own); }};
      pservers.push_back(std::async(std::launch::async, [=] { serve(options, settings); }));
      cluster.pservers.push_back(address.get_future().get());
    }
    cluster.trainers = 2;
  }

  std::future<void> start(int rank, const TrainerOptions& options, void (*work)(Trainer&)) {
    cluster.rank = rank;
    return std::async(std::launch::async, [options, work, own = cluster] {
      Trainer trainer(make_model(), options, std::make_shared<Job>(own));
      work(trainer);
    });
  }

  void run_both(const TrainerOptions& options, void (*work)(Trainer&)) {
    std::array trainers{start(0, options, work), start(1, options, work)};
    for (std::future<void>& trainer : trainers) trainer.get();
    for (std::future<void>& pserver : pservers) pserver.get();
  }

  Cluster cluster{.token = "for the test", .timeout_seconds = 60};
  std::vector<std::future<void>> pservers;

 private:
  std::array<std::promise<std::string>, 2> addresses_;
};

TEST_F(OverGrpc, SyncTrainersEqualTheLocalRun) {
  run_both({.replicas = 2}, [](Trainer& trainer) {
    Batches batches;
    trainer.train(batches);
    expect_equals_local(trainer);
  });
}

TEST_F(OverGrpc, AsyncTrainersApplyEachBatchOnce) {
  run_both({.mode = Mode::kAsync, .overlap = true}, [](Trainer& trainer) {
    Batches batches;
    trainer.train(batches, {.epochs = 2});
    EXPECT_EQ(trainer.steps(), 2 * 2 * kSteps);
    EXPECT_EQ(trainer.samples(), 2 * kSteps * kSamples);
  });
}

TEST_F(OverGrpc, OneTrainersErrorReachesEveryProcess) {
  std::future<void> waiting = start(0, {}, [](Trainer& trainer) {
    Batches batches;
    trainer.train(batches);
  });
  start(1, {}, [](Trainer& trainer) { trainer.abort("its disk is gone"); }).get();

  for (std::future<void>* other : {&waiting, &pservers[0], &pservers[1]}) {
    const std::shared_future<void> ending = other->share();
    EXPECT_THAT([&] { ending.get(); }, testing::ThrowsMessage<Error>(
                                           testing::StrEq("trainer 1 failed: its disk is gone")));
  }
}

}  // namespace
}  // namespace cleave
