#include <gtest/gtest.h>

#include <numeric>

#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "engine/trainer.h"

namespace cleave {
namespace {

// A few can still come, when threads hold more buffers at one time than they ever have.
TEST(Trainer, WarmStepsReuseTheirBuffers) {
  Builder builder;
  const Variable ids = builder.input("ids", {kBatch, 4}, DType::kInt64);
  const Variable rows = nn::flatten(nn::lookup(builder.table("emb", 8), ids));
  optim::adam(0.01).minimize(nn::mean(nn::square(nn::linear(nn::relu(nn::linear(rows, 16)), 1))));
  Feed feed{{"ids", Tensor(DType::kInt64, {64, 4})}};
  const std::span<int64_t> numbers = feed["ids"].data.write<int64_t>();
  std::iota(numbers.begin(), numbers.end(), 0);
  constexpr int kSteps = 500;

  for (const Mode mode : {Mode::kSync, Mode::kAsync}) {
    Trainer trainer(builder.program(), {.mode = mode, .replicas = 2});
    const auto allocations_of_steps = [&] {
      const int64_t before = Buffer::system_allocations();
      for (int step = 0; step < kSteps; ++step) trainer.step(feed);
      return Buffer::system_allocations() - before;
    };
    allocations_of_steps();

    EXPECT_LT(allocations_of_steps(), kSteps / 20);
    EXPECT_EQ(trainer.row_count("emb"), 64 * 4);
  }
}

}  // namespace
}  // namespace cleave
