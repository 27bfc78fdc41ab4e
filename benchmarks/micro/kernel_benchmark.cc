// One case for each op in a fused step of a click model with the layers 429, 400, 400 and 1.
#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <random>

#include "engine/build/all_ops.h"
#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "framework/runtime/compiled_program.h"
#include "transpiler/optimize/passes.h"

namespace cleave {
namespace {

constexpr int64_t kSamples = 1024;
constexpr int64_t kSlots = 26;
constexpr int64_t kFeatures = 13;

// Each op gets a block of its own, so that it can run alone.
Program make_program() {
  Builder model;
  const Variable ids = model.input("ids", {kBatch, kSlots}, DType::kInt64);
  const Variable rows = nn::flatten(nn::lookup(model.table("emb", 16), ids));
  Variable x = nn::concat({rows, model.input("dense", {kBatch, kFeatures})});
  for (int layer = 0; layer < 2; ++layer) x = nn::relu(nn::linear(x, 400));
  const Variable label = model.input("label", {kBatch, 1});
  optim::adagrad(0.01).minimize(nn::mean(nn::sigmoid_cross_entropy(nn::linear(x, 1), label)));

  Program program = optimize_passes::fuse(model.program(), {}, all_ops());
  for (const Block& block : std::exchange(program.blocks, {})) {
    for (const Op& op : block.ops) {
      program.blocks.push_back({fmt::format("kernel/{}/{}", op.type, op.outputs.at(0)), {op}});
    }
  }
  return program;
}

Feed make_feed() {
  std::mt19937_64 random(0);
  Tensor ids;
  Tensor dense;
  Tensor label;
  for (int64_t& id : ids.reset<int64_t>({kSamples, kSlots})) {
    id = static_cast<int64_t>(random() % 9000);
  }
  for (float& x : dense.reset<float>({kSamples, kFeatures})) {
    x = std::uniform_real_distribution<float>()(random);
  }
  for (float& y : label.reset<float>({kSamples, 1})) y = static_cast<float>(random() % 2);
  return {{"ids", ids}, {"dense", dense}, {"label", label}};
}

void kernel(benchmark::State& state, const Program& program, int block) {
  Names all;
  for (const Var& var : program.vars()) all.push_back(var.name);
  const CompiledProgram compiled(program, all_ops(), all);
  Scope scope(compiled.program());
  compiled.bind(make_feed(), scope);
  for (int earlier = 0; earlier < std::ssize(program.blocks); ++earlier) {
    compiled.run(earlier, scope);
  }
  while (state.KeepRunning()) compiled.run(block, scope);
}

}  // namespace
}  // namespace cleave

// The cases are known only once the program is built, so they cannot be declared.
int main(int argc, char** argv) {
  const cleave::Program program = cleave::make_program();
  for (int block = 0; block < std::ssize(program.blocks); ++block) {
    benchmark::RegisterBenchmark(program.blocks[block].name.c_str(), cleave::kernel, program, block)
        ->Unit(benchmark::kMicrosecond);
  }
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RunSpecifiedBenchmarks();
}
