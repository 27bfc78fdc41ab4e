#include <gtest/gtest.h>

#include <random>

#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "engine/trainer.h"

namespace cleave {
namespace {

// Wide enough that tiles, products, factored layers, rows and updates all go to the helpers, so
// that a sanitizer sees each.
TEST(TrainerThreads, ShareEveryKindOfWorkAndChangeNoBit) {
  constexpr int64_t kSamples = 600;
  Builder builder;
  const Variable table = builder.table("emb", 16);
  const Variable ids = builder.input("ids", {kBatch, 9}, DType::kInt64);
  const Variable pooled = nn::lookup(table, ids, {.pool = nn::Pool::kSum});
  const Variable x = nn::concat({nn::flatten(nn::lookup(table, ids)), pooled});
  const Variable hidden = nn::layer_norm(nn::linear(nn::relu(nn::linear(x, 200)), 130));
  optim::adam(0.01).minimize(nn::mean(nn::square(nn::linear(hidden, 1))));
  Feed feed{{"ids", Tensor(DType::kInt64, {kSamples, 9})}};
  std::mt19937 bits(1);
  for (int at = 0; int64_t& id : feed["ids"].data.write<int64_t>()) {
    id = static_cast<int64_t>(bits() % (at++ % 9 < 5 ? 40 : 100'000));
  }
  const auto hash_after_steps = [&](int threads) {
    Trainer trainer(builder.program(), {.threads = threads});
    for (int step = 0; step < 3; ++step) trainer.step(feed);
    const Tensor rows = trainer.read("emb", feed["ids"].data.read<int64_t>());
    return hash_of(rows, hash_of(trainer.read("linear_0.weight")));
  };

  EXPECT_EQ(hash_after_steps(1), hash_after_steps(3));
}

}  // namespace
}  // namespace cleave
