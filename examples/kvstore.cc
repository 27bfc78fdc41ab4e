// Two workers fit a line through a KVStore. Here they and their pserver are threads.

#include "engine/kvstore.h"

#include <fmt/core.h>

#include <cmath>
#include <future>

#include "engine/pserver.h"

namespace {

using cleave::Tensor;

// Worker 0 knows that the line passes through (0, 1), and worker 1 that it passes through (1, 3).
float fit(const cleave::Cluster& cluster) {
  cleave::KVStore store(cleave::KVStore::Kind::kDistSync, std::make_shared<cleave::Job>(cluster));
  store.init("line", Tensor::of<float>({2}, {0, 0}));
  store.set_optimizer(cleave::optim::sgd(0.5));
  const auto x = static_cast<float>(store.rank());
  float error = 0;
  for (int step = 0; step < 100; ++step) {
    const Tensor line = store.pull("line").wait();
    error = (line.read<float>()[0] * x) + line.read<float>()[1] - ((2 * x) + 1);
    store.push("line", Tensor::of<float>({2}, {error * x, error}));
  }
  const Tensor own = Tensor::scalar(std::abs(error));
  const auto total = store.begin_combine({.name = "error"}, own).wait().item<float>();
  store.close();
  return total;
}

}  // namespace

int main() {
  cleave::Cluster cluster{.token = "an example's secret", .timeout_seconds = 60};
  std::promise<std::string> address;
  const cleave::ServeOptions options{
      .listen = "127.0.0.1:0",
      .on_listening = [&](const std::string& at) { address.set_value(at); }};
  auto pserver = std::async(std::launch::async, cleave::serve, options, cluster);
  cluster.pservers = {address.get_future().get()};
  cluster.trainers = 2;
  auto first = std::async(std::launch::async, fit, cluster);
  cluster.rank = 1;
  const float error = fit(cluster);
  fmt::print("the line misses the points by {}\n", error);
  pserver.get();
  return error == first.get() && error < 1e-4 ? 0 : 1;
}
