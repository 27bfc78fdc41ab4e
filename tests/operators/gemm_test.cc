#include "operators/math/gemm.h"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "framework/base/simd.h"
#include "framework/base/thread_pool.h"
#include "operators/math/gemm_panels.h"

namespace cleave::math {
namespace {

// A matrix that owns its elements, of which a given share are not zero.
struct RandomMatrix {
  RandomMatrix(int64_t rows, int64_t columns, double density, bool transposed = false)
      : elements(rows * columns),
        view(transposed ? Matrix{elements.data(), columns, rows}.transposed()
                        : Matrix{elements.data(), rows, columns}) {
    std::mt19937 bits(elements.size());
    for (float& element : elements) {
      if (std::bernoulli_distribution(density)(bits))
        element = std::normal_distribution<float>()(bits);
    }
  }

  std::vector<float> elements;
  Matrix view;
};

std::vector<float> product(const Matrix& a, const Matrix& b, const Epilogue& epilogue = {}) {
  std::vector<float> out(a.rows * b.columns, std::numeric_limits<float>::quiet_NaN());
  multiply(a, b, {out.data(), b.columns, epilogue});
  return out;
}

// Calls check(a, b, epilogue) for each layout and epilogue.
void for_each_form(int64_t rows, int64_t depth, int64_t columns, double density, auto check) {
  const RandomMatrix bias(1, columns, 1);
  const RandomMatrix gate(rows, columns, 1);
  for (const Epilogue& epilogue : {Epilogue{}, Epilogue{.bias = bias.view.data, .relu = true},
                                   Epilogue{.gate = gate.view.data}}) {
    for (const int transposed : {0, 1, 2}) {
      SCOPED_TRACE(testing::Message()
                   << rows << " x " << depth << " x " << columns << ", form " << transposed);
      check(RandomMatrix(rows, depth, density, transposed == 1).view,
            RandomMatrix(depth, columns, 1, transposed == 2).view, epilogue);
    }
  }
}

TEST(Product, EqualsAPlainSumAtEveryEdge) {
  const auto check = [](const Matrix& a, const Matrix& b, const Epilogue& epilogue) {
    const std::vector<float> out = product(a, b, epilogue);
    for (int64_t at = 0; at < std::ssize(out); ++at) {
      const int64_t column = at % b.columns;
      double sum = epilogue.bias == nullptr ? 0 : epilogue.bias[column];
      for (int64_t k = 0; k < b.rows; ++k)
        sum += double{*a.at(at / b.columns, k)} * *b.at(k, column);
      if ((epilogue.relu && sum < 0) || (epilogue.gate != nullptr && epilogue.gate[at] <= 0))
        sum = 0;
      ASSERT_NEAR(out[at], sum, 2e-4) << "element " << at;
    }
  };
  for (const int64_t rows : {1, 3, 7, 23}) {
    for (const int64_t depth : {0, 1, 9, 20}) {
      for (const int64_t columns : {1, 2, 16, 27, 48, 67})
        for_each_form(rows, depth, columns, 1, check);
    }
  }
  for_each_form(101, 261, 70, 1, check);
  for_each_form(1, 70, 133, 1, check);
  for (const int64_t wide : {1025, 1030}) for_each_form(20, 5, wide, 1, check);
}

TEST(Product, NeitherThreadsNorOtherRowsChangeABit) {
  ThreadPool pool(3);
  for_each_form(149, 270, 270, 0.3,
                [&](const Matrix& a, const Matrix& b, const Epilogue& epilogue) {
                  const std::vector<float> alone = product(a, b, epilogue);
                  const ThreadPool::Use use(&pool);
                  EXPECT_EQ(product(a, b, epilogue), alone);
                  EXPECT_THAT(product(a.part(0, 0, 1, a.columns), b, epilogue),
                              testing::ElementsAreArray(alone.data(), b.columns));
                });
}

TEST(Product, SkippingZerosChangesNoValue) {
  if (cpu_isa() == Isa::kBaseline) GTEST_SKIP() << "zeros are skipped only with AVX2 or AVX-512";
  const auto check = [](const Matrix& a, const Matrix& b, const Epilogue& epilogue) {
    std::vector<float> room(Panels::size_of(b.rows, b.columns));
    const Panels panels = Panels::pack(b, room.data());
    std::vector<float> skipped(a.rows * b.columns);
    std::vector<float> dense(skipped.size());

    ASSERT_TRUE(panels.is_finite && gains_by_skipping(a, b.columns));
    ASSERT_EQ(multiply_skipping_zeros(a, panels, {skipped.data(), b.columns, epilogue}), b.columns);

    multiply_dense(a, panels, {dense.data(), b.columns, epilogue});
    EXPECT_EQ(skipped, dense);
  };
  for_each_form(64, 64, 128, 0.2, check);
  for_each_form(133, 531, 256, 0.2, check);
}

TEST(Product, ZeroTimesAnInfiniteWeightIsStillNotANumber) {
  RandomMatrix a(64, 600, 0.1);
  RandomMatrix b(600, 128, 1);
  a.elements[599] = 0;
  const float neighbour = product(a.view, b.view)[126];
  b.elements.back() = std::numeric_limits<float>::infinity();

  const std::vector<float> out = product(a.view, b.view);

  EXPECT_TRUE(std::isnan(out[127]));
  EXPECT_EQ(out[126], neighbour);
}

}  // namespace
}  // namespace cleave::math
