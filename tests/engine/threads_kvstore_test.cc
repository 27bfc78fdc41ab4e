#include <gmock/gmock.h>

#include <future>
#include <vector>

#include "engine/kvstore.h"
#include "engine/pserver.h"
#include "rpc/transport/socket_network.h"

namespace cleave {
namespace {

using testing::Each;

Tensor filled(int64_t size, float value) {
  Tensor tensor;
  std::ranges::fill(tensor.reset<float>({size}), value);
  return tensor;
}

std::vector<float> elements(const Tensor& tensor) {
  return {tensor.read<float>().begin(), tensor.read<float>().end()};
}

void use(KVStore& store, const std::string& key) {
  const int workers = store.num_workers();
  for (int step = 1; step <= 20; ++step) {
    store.push(key, filled(4, 1));
    store.push("shared", filled(4, 1));
    EXPECT_THAT(elements(store.pull(key).wait()), Each(-workers * step));
    const Tensor own = filled(100, static_cast<float>(store.rank() + step));
    EXPECT_THAT(elements(store.begin_combine({.name = key}, own).wait()),
                Each((workers * step) + workers - 1));
  }
}

void work(const Cluster& cluster) {
  KVStore store(KVStore::Kind::kDistSync, std::make_shared<Job>(cluster));
  store.set_optimizer(optim::sgd(1));
  for (const char* key : {"a", "b", "shared"}) store.init(key, filled(4, 0));
  auto other = std::async(std::launch::async, [&] { use(store, "a"); });
  use(store, "b");
  other.get();
  EXPECT_THAT(elements(store.pull("shared").wait()), Each(-40 * store.num_workers()));
  store.close();
}

TEST(Stores, ThreadsShareAStore) { work({}); }

TEST(StoresOverGrpc, ThreadsOfTwoWorkersShareTheirStores) {
  Cluster cluster{.token = "a test's secret", .timeout_seconds = 60};
  std::promise<std::string> address;
  const ServeOptions options{.listen = "127.0.0.1:0",
                             .on_listening = [&](const std::string& at) { address.set_value(at); }};
  auto pserver = std::async(std::launch::async, serve, options, cluster);
  cluster.pservers = {address.get_future().get()};
  cluster.trainers = 2;
  auto first = std::async(std::launch::async, work, cluster);
  cluster.rank = 1;
  work(cluster);
  first.get();
  pserver.get();
}

void sum_in_place(const Cluster& cluster) {
  KVStore store(KVStore::Kind::kDistSync, std::make_shared<Job>(cluster));
  Tensor own = filled(3'000'000, static_cast<float>(store.rank() + 1));
  const std::span<std::byte> out = own.writable_bytes();
  store.combine({.name = "g"}, own, out);
  EXPECT_EQ(std::ranges::count(own.read<float>(), 3), own.size());
  std::ranges::fill(out, std::byte{0});
  store.close();
}

TEST(StoresOverGrpc, ColocatedPserversSumInTheirWorkersArrays) {
  Cluster cluster{.token = "a test's secret", .timeout_seconds = 60};
  cluster.rendezvous = make_socket_network({.listen = "127.0.0.1:0"})->address();  // free again
  cluster.trainers = 2;
  cluster.colocate = true;
  auto first = std::async(std::launch::async, sum_in_place, cluster);
  cluster.rank = 1;
  sum_in_place(cluster);
  first.get();
}

}  // namespace
}  // namespace cleave
