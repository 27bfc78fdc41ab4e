// Builds a click model, transpiles it, and runs two trainers and two pservers over gRPC, each with
// an Executor. They are threads here; on a cluster each would be a process. At the end it compares
// the weights with those of the untranspiled program, trained on the same samples.
#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmath>
#include <future>
#include <numeric>
#include <random>
#include <vector>

#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "engine/executor.h"
#include "engine/transpile.h"
#include "framework/base/error.h"

namespace {

namespace nn = cleave::nn;
using cleave::Tensor;

constexpr int kTrainers = 2;
constexpr int kPservers = 2;
constexpr int kSteps = 20;
constexpr int64_t kBatchSize = 32;  // of each trainer
constexpr int64_t kSlots = 3;
constexpr int64_t kIds = 20;

cleave::Program build_model() {
  cleave::Builder builder({.seed = 7});
  const auto ids = builder.input("ids", {cleave::kBatch, kSlots}, cleave::DType::kInt64);
  const auto label = builder.input("label", {cleave::kBatch, 1});
  const auto rows = nn::flatten(nn::lookup(builder.table("emb", 8), ids));
  const auto logit = nn::linear(nn::tanh(nn::linear(rows, 16)), 1, {.name = "out"});
  const auto loss = nn::mean(nn::sigmoid_cross_entropy(logit, label), {.name = "loss"});
  cleave::optim::adagrad(0.5, {.initial_accumulator_value = 0.1}).minimize(loss);
  return builder.program();
}

// One step's samples, for all trainers. A sample is a click if its first id is even.
cleave::Feed draw_samples(int step) {
  std::mt19937 random(step);
  std::vector<int64_t> ids;
  std::vector<float> labels;
  for (int64_t sample = 0; sample < kTrainers * kBatchSize; ++sample) {
    for (int64_t slot = 0; slot < kSlots; ++slot) ids.push_back(random() % kIds + slot * kIds);
    labels.push_back(ids[sample * kSlots] % 2 == 0 ? 1 : 0);
  }
  return {{"ids", Tensor::of<int64_t>({std::ssize(labels), kSlots}, ids)},
          {"label", Tensor::of<float>({std::ssize(labels), 1}, labels)}};
}

std::vector<float> read_weights(cleave::Executor& executor, const cleave::Program& program) {
  std::vector<int64_t> ids(kSlots * kIds);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<float> weights;
  for (const Tensor& tensor :
       {executor.read(program, "emb", ids), executor.read(program, "out.weight")}) {
    std::ranges::copy(tensor.read<float>(), std::back_inserter(weights));
  }
  return weights;
}

std::vector<float> train(const cleave::Cluster& cluster, const cleave::Plan& plan, int trainer) {
  const cleave::Program program = plan.trainer_program(trainer);
  cleave::Executor executor(cluster);
  for (int step = 1; step <= kSteps; ++step) {
    cleave::Feed feed = draw_samples(step);
    for (auto& [name, value] : feed) value = slice_samples(value, trainer * kBatchSize, kBatchSize);
    const auto loss = executor.run(program, feed, {"loss"}).at("loss").data.item<float>();
    if (trainer == 0 && step % 5 == 0) fmt::print("step {:2}: loss {:.4f}\n", step, loss);
  }
  std::vector<float> weights = read_weights(executor, program);
  executor.close();
  return weights;
}

std::vector<float> train_locally(const cleave::Program& program) {
  cleave::Executor executor;
  for (int step = 1; step <= kSteps; ++step) executor.run(program, draw_samples(step));
  return read_weights(executor, program);
}

// A real job would list its hosts instead.
cleave::Names free_addresses(int count) {
  std::vector<int> sockets;
  cleave::Names addresses;
  while (std::ssize(addresses) < count) {
    const int held = sockets.emplace_back(socket(AF_INET, SOCK_STREAM, 0));
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof(address);
    if (bind(held, generic, size) != 0 || getsockname(held, generic, &size) != 0) {
      cleave::fail("no port is free");
    }
    addresses.push_back(fmt::format("127.0.0.1:{}", ntohs(address.sin_port)));
  }
  for (const int held : sockets) close(held);
  return addresses;
}

}  // namespace

int main() try {
  const cleave::Program program = build_model();
  const cleave::Plan plan =
      cleave::transpile(program, {.trainers = kTrainers, .pservers = kPservers});
  const cleave::Cluster cluster{.pservers = free_addresses(kPservers),
                                .trainers = kTrainers,
                                .token = std::to_string(std::random_device()()),
                                .timeout_seconds = 60};

  std::array<std::future<void>, kPservers> pservers;
  for (int p = 0; p < kPservers; ++p) {
    pservers.at(p) = std::async(std::launch::async,
                                [&, p] { cleave::Executor(cluster).run(plan.pserver_program(p)); });
  }
  auto second_trainer = std::async(std::launch::async, [&] { return train(cluster, plan, 1); });
  const std::vector<float> weights = train(cluster, plan, 0);
  second_trainer.get();
  for (std::future<void>& pserver : pservers) pserver.get();

  const std::vector<float> expected = train_locally(program);
  const bool equal = std::ranges::equal(weights, expected, [](float got, float wanted) {
    return std::abs(got - wanted) <= 1e-5 + (1e-4 * std::abs(wanted));
  });
  fmt::print("{} weights {} those of the local run\n", weights.size(),
             equal ? "equal" : "differ from");
  return equal ? 0 : 1;
} catch (const cleave::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
