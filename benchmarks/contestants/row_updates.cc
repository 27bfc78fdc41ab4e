// usage: row_updates IDS WARM_STEPS sync|async THREADS
// Prints the rows a second that a pserver merges, updates and reads for two trainers. Their
// requests are made beforehand, so that it has the cores to itself.
#include "benchmarks/contestants/steps.h"
#include "benchmarks/contestants/table_plan.h"
#include "engine/build/all_ops.h"
#include "framework/base/thread_pool.h"
#include "rpc/server/pserver.h"

namespace cleave::benchmarks {
namespace {

constexpr int kTrainers = 2;
constexpr int kPasses = 20;

class NoNetwork final : public Network {
 public:
  Link connect(const std::string& /*address*/) override { return 0; }
  void send(Link /*link*/, Message message) override {
    const wire::Header& header = message.header;
    if (header.has_failure() || header.reply().status() != wire::OK) {
      fail("{}{}", header.failure(), header.reply().error());
    }
  }
  void close(Link /*link*/) override {}
  LinkHealth health(Link /*link*/) override { return {.connected = true}; }
  std::optional<LinkEvent> next(Seconds /*patience*/) override { return std::nullopt; }
  Seconds now() override { return 0; }
  void report(const std::string& /*line*/) override {}
};

double measure(const std::vector<Tensor>& steps, Mode mode, int threads) {
  const TablePlan plan(kTrainers, mode, kDim);
  std::vector<LinkEvent> requests;
  int64_t rows = 0;
  for (size_t i = 0; i + kTrainers < steps.size() / kTrainers * kTrainers; ++i) {
    const auto rank = static_cast<int>(i % kTrainers);
    requests.push_back({Link{1} + rank, plan.step(rank, steps[i], steps[i + kTrainers])});
    rows += steps[i].size();
  }
  ThreadPool pool(threads);
  const ThreadPool::Use use(&pool);
  NoNetwork network;
  Pserver pserver(network, {.threads = threads}, all_ops());
  for (int rank = 0; rank < kTrainers; ++rank) {
    pserver.handle({Link{1} + rank, plan.hello(rank)});
    pserver.handle({Link{1} + rank, plan.join()});
  }
  const auto pass = [&] {
    for (const LinkEvent& request : requests) pserver.handle(request);
  };
  pass();
  const double seconds = seconds_of([&] {
    for (int i = 0; i < kPasses; ++i) pass();
  });
  if (!pserver.failure().empty()) throw Error(pserver.failure());
  return static_cast<double>(kPasses * rows) / seconds;
}

}  // namespace
}  // namespace cleave::benchmarks

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  fmt::print("{}\n",
             cleave::benchmarks::measure(cleave::benchmarks::read_steps(words.at(1)),
                                         cleave::parse_mode(words.at(3)), std::stoi(words.at(4))));
}
