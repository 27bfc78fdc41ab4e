// Tables and deduplication, in the sizes of a click model: rows of 16 floats with Adagrad's slot.
#include <benchmark/benchmark.h>

#include <chrono>
#include <cmath>
#include <numeric>
#include <random>

#include "framework/ir/text.h"
#include "framework/tables/id_index.h"
#include "framework/tables/table.h"

namespace cleave {
namespace {

constexpr int64_t kWidth = 16;
constexpr int64_t kIdsPerStep = 8192;

Table make_table(const std::string& options = "") {
  const Program program = parse_text(
      "cleave 1\n"
      R"(state sum: table float32[?, 16] {init = "constant", init_args = [0.1]})"
      "\n"
      R"(parameter emb: table float32[?, 16] {init = "normal", init_args = [0.0, 0.01], )" +
      options + "}");
  return Table(std::array{&program.var("emb"), &program.var("sum")}, 0);
}

// Makes the rows of ids 0 to count - 1, and returns the seconds of the slowest step.
double fill(Table& table, int64_t count) {
  Ints ids(kIdsPerStep);
  std::chrono::duration<double> slowest{};
  for (int64_t first = 0; first < count; first += kIdsPerStep) {
    std::iota(ids.begin(), ids.end(), first);
    const auto start = std::chrono::steady_clock::now();
    table.update(ids, [](const Table::Part&) {});
    slowest = std::max<decltype(slowest)>(slowest, std::chrono::steady_clock::now() - start);
  }
  return slowest.count();
}

// Uniform ids, of so many steps that no cache holds their rows.
class Steps {
 public:
  explicit Steps(int64_t rows) : ids_(512 * kIdsPerStep) {
    std::mt19937_64 random(0);
    for (int64_t& id : ids_) id = static_cast<int64_t>(random() % rows);
  }

  std::span<const int64_t> next() {
    first_ = (first_ + kIdsPerStep) % ids_.size();
    return std::span(ids_).subspan(first_, kIdsPerStep);
  }

 private:
  Ints ids_;
  size_t first_ = 0;
};

void table_read(benchmark::State& state) {
  Table table = make_table();
  fill(table, state.range(0));
  Steps steps(state.range(0));
  std::vector<float> out(kIdsPerStep * kWidth);
  while (state.KeepRunningBatch(kIdsPerStep)) {
    table.read(steps.next(), 0, Table::Missing::kInitialValue, out);
  }
}
BENCHMARK(table_read)->Arg(100'000)->Arg(5'000'000)->Arg(50'000'000)->Iterations(1 << 24);

void table_update(benchmark::State& state, const char* options) {
  Table table = make_table(options);
  fill(table, state.range(0));
  Steps steps(state.range(0));
  while (state.KeepRunningBatch(kIdsPerStep)) table.update(steps.next(), [](const Table::Part&) {});
}
BENCHMARK_CAPTURE(table_update, plain, "")->Arg(5'000'000)->Iterations(1 << 24);
BENCHMARK_CAPTURE(table_update, expiring, "expire_after = 100000")
    ->Arg(5'000'000)
    ->Iterations(1 << 24);
BENCHMARK_CAPTURE(table_update, waiting, "admit_after = 100")->Arg(20'000'000)->Iterations(1 << 22);

void table_growth(benchmark::State& state) {
  Table table = make_table();
  while (state.KeepRunningBatch(state.max_iterations)) {
    state.counters["slowest_step_ms"] = 1000 * fill(table, state.max_iterations);
  }
  state.counters["bytes_per_row"] =
      static_cast<double>(table.bytes()) / static_cast<double>(table.size());
}
BENCHMARK(table_growth)->Iterations(10'000'000);
BENCHMARK(table_growth)->Iterations(50'000'000);

// 26 slots, each drawn from about Zipf's law.
void deduplicate(benchmark::State& state) {
  std::mt19937_64 random(0);
  std::uniform_real_distribution<double> exponent(0, 5);
  std::vector<Ints> batches(16, Ints(state.range(0) * 26));
  for (Ints& ids : batches) {
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      ids[i] = ((i % 26) << 32) + static_cast<int64_t>(std::pow(10, exponent(random)));
    }
  }
  Ints numbers(batches[0].size());
  IdIndex index;
  for (size_t batch = 0; state.KeepRunningBatch(std::ssize(numbers)); ++batch) {
    index.reset(std::ssize(numbers));
    index.insert(batches[batch % batches.size()], numbers);
  }
}
BENCHMARK(deduplicate)->Arg(1024)->Arg(10'240);

}  // namespace
}  // namespace cleave
