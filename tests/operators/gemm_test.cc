#include "operators/math/gemm.h"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "framework/base/simd.h"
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

// One row is too few for its zeros to be skipped.
std::vector<float> row_by_row(const Matrix& a, const Matrix& b, Epilogue epilogue) {
  std::vector<float> out(a.rows * b.columns);
  Tensor scratch;
  for (int64_t row = 0; row < a.rows; ++row) {
    multiply(a.part(row, 0, 1, a.columns), b, &out[row * b.columns], scratch, epilogue);
    if (epilogue.gate != nullptr) epilogue.gate += b.columns;
  }
  return out;
}

TEST(Product, SkippingZerosChangesNoValue) {
  if (cpu_isa() == Isa::kBaseline) GTEST_SKIP() << "zeros are skipped only with AVX2 or AVX-512";
  for (const auto& [rows, depth, columns] : {std::tuple{64, 64, 112}, {133, 531, 125}}) {
    const RandomMatrix bias(1, columns, 1);
    const RandomMatrix gate(rows, columns, 1);
    for (const Epilogue& epilogue : {Epilogue{}, Epilogue{.bias = bias.view.data, .relu = true},
                                     Epilogue{.gate = gate.view.data}}) {
      for (const int transposed : {0, 1, 2}) {
        const RandomMatrix a(rows, depth, 0.3, transposed == 1);
        const RandomMatrix b(depth, columns, 1, transposed == 2);
        std::vector<float> out(gate.elements.size());
        Tensor scratch;

        ASSERT_TRUE(multiply_skipping_zeros(a.view, b.view, out.data(), scratch, epilogue));

        EXPECT_EQ(out, row_by_row(a.view, b.view, epilogue)) << depth << " deep, " << transposed;
      }
    }
  }
}

TEST(Product, ZeroTimesAnInfiniteWeightIsStillNotANumber) {
  RandomMatrix a(64, 600, 0.1);
  RandomMatrix b(600, 128, 1);
  a.elements[599] = 0;
  b.elements.back() = std::numeric_limits<float>::infinity();
  std::vector<float> out(size_t{64} * 128);
  Tensor scratch;

  multiply(a.view, b.view, out.data(), scratch);

  EXPECT_TRUE(std::isnan(out[127]));
  EXPECT_EQ(out[126], row_by_row(a.view, b.view, {})[126]);
}

}  // namespace
}  // namespace cleave::math
