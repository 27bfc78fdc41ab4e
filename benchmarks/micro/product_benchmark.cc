// Cleave's matrix products beside those of Eigen, oneDNN and libxsmm, on one thread, in GFLOP/s.
// The shapes are those of a step of the zoo's models.
#include <fmt/core.h>
#include <libxsmm.h>
#include <oneapi/dnnl/dnnl.h>

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <functional>
#include <random>

#include "framework/base/error.h"
#include "framework/runtime/tensor.h"
#include "operators/math/gemm.h"
#include "operators/onednn/openmp.h"

namespace cleave {
namespace {

using math::Matrix;
using Work = std::function<void()>;

enum class Kind : uint8_t {
  kWeight,       // b is a weight, which a step packs once for all its tiles
  kPlain,        // both change
  kTransposedA,  // a weight's gradient
  kTransposedB,
};

struct Case {
  const char* name;
  int rows;
  int depth;
  int columns;
  Kind kind;
  double zeros = 0;  // in a
};

constexpr std::array kCases{
    Case{"cross layer, a tile", 64, 429, 429, Kind::kWeight},
    Case{"first layer, a tile", 64, 429, 256, Kind::kWeight},
    Case{"layer after a ReLU, a tile", 64, 256, 128, Kind::kWeight, 0.5},
    Case{"first layer, one sample", 1, 429, 256, Kind::kWeight},
    Case{"history layer, a tile", 400, 64, 32, Kind::kWeight},
    Case{"projection, a tile", 400, 16, 16, Kind::kWeight},
    Case{"cross layer's gradient", 429, 1024, 429, Kind::kTransposedA},
    Case{"gradient after a ReLU", 256, 1024, 128, Kind::kTransposedA, 0.5},
    Case{"narrow layer's gradient", 429, 1024, 64, Kind::kTransposedA},
    Case{"history layer's gradient", 64, 400, 32, Kind::kTransposedA},
    Case{"attention's scores", 50, 16, 50, Kind::kTransposedB},
    Case{"attention's values", 50, 50, 16, Kind::kPlain},
    Case{"pairs of fields", 27, 16, 27, Kind::kTransposedB},
};

Tensor random_floats(int64_t count, double zeros) {
  std::mt19937 bits(count);
  Tensor tensor;
  for (float& x : tensor.reset<float>({count})) {
    x = std::bernoulli_distribution(zeros)(bits) ? 0 : std::normal_distribution<float>()(bits);
  }
  return tensor;
}

template <int kOrder>
auto as_eigen(const Matrix& m) {
  return Eigen::Map<const Eigen::Matrix<float, -1, -1, kOrder>>(m.data, m.rows, m.columns);
}

Work by_eigen(const Matrix& a, const Matrix& b, float* out) {
  return [=] {
    Eigen::Map<Eigen::Matrix<float, -1, -1, Eigen::RowMajor>> to(out, a.rows, b.columns);
    if (a.column_step != 1) {
      to.noalias() = as_eigen<Eigen::ColMajor>(a) * as_eigen<Eigen::RowMajor>(b);
    } else if (b.column_step != 1) {
      to.noalias() = as_eigen<Eigen::RowMajor>(a) * as_eigen<Eigen::ColMajor>(b);
    } else {
      to.noalias() = as_eigen<Eigen::RowMajor>(a) * as_eigen<Eigen::RowMajor>(b);
    }
  };
}

Work by_onednn(const Matrix& a, const Matrix& b, float* out) {
  return [=] {
    dnnl_sgemm(a.column_step == 1 ? 'N' : 'T', b.column_step == 1 ? 'N' : 'T', a.rows, b.columns,
               a.columns, 1, a.data, std::max(a.row_step, a.column_step), b.data,
               std::max(b.row_step, b.column_step), 0, out, b.columns);
  };
}

// It is column-major, and so takes b first, which it cannot transpose within the product.
Work by_libxsmm(const Case& c, const Matrix& a, const Matrix& b, float* out, float* room) {
  const float beta = 0;
  const int flags = c.kind == Kind::kTransposedA ? LIBXSMM_GEMM_FLAG_TRANS_B : 0;
  const auto a_step = static_cast<int>(std::max(a.row_step, a.column_step));
  const libxsmm_smmfunction kernel = libxsmm_smmdispatch(
      c.columns, c.rows, c.depth, nullptr, &a_step, nullptr, nullptr, &beta, &flags, nullptr);
  if (kernel == nullptr) fail("libxsmm has no kernel for {}", c.name);
  return [=] {
    const bool turns = c.kind == Kind::kTransposedB;
    if (turns) libxsmm_otrans(room, b.data, sizeof(float), c.depth, c.columns, c.depth, c.columns);
    kernel(turns ? room : b.data, a.data, out);
  };
}

// The best of some rounds, taken in turn.
template <size_t N>
std::array<double, N> calls_per_second(const std::array<Work, N>& works, int calls) {
  std::array<double, N> best{};
  for (int round = 0; round < 15; ++round) {
    for (size_t i = 0; i < N; ++i) {
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < calls; ++call) works[i]();
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      best[i] = std::max(best[i], calls / took.count());
    }
  }
  return best;
}

void measure(const Case& c) {
  const Tensor left = random_floats(int64_t{c.rows} * c.depth, c.zeros);
  const Tensor right = random_floats(int64_t{c.depth} * c.columns, 0);
  const auto view = [](const Tensor& x, int rows, int columns, bool transposed) {
    const float* data = x.read<float>().data();
    return transposed ? Matrix{data, columns, rows}.transposed() : Matrix{data, rows, columns};
  };
  const Matrix a = view(left, c.rows, c.depth, c.kind == Kind::kTransposedA);
  const Matrix b = view(right, c.depth, c.columns, c.kind == Kind::kTransposedB);
  Tensor result;
  Tensor scratch;
  const std::span<float> out = result.reset<float>({c.rows, c.columns});
  float* room = scratch.reset<float>({math::Panels::size_of(c.depth, c.columns)}).data();
  Work ours = [=] { math::multiply(a, b, {out.data(), c.columns}); };
  if (c.kind == Kind::kWeight) {
    ours = [=, packed = math::Panels::pack(b, room)] {
      math::multiply(a, packed, {out.data(), c.columns});
    };
  }
  const std::array works{ours, by_eigen(a, b, out.data()), by_onednn(a, b, out.data()),
                         by_libxsmm(c, a, b, out.data(), room)};
  ours();
  const float expected = out.back();
  for (const Work& work : works) {
    out.back() = NAN;
    work();
    if (!(std::abs(out.back() - expected) < 1e-3)) fail("the results for {} differ", c.name);
  }

  const double flops = 2.0 * c.rows * c.depth * c.columns;
  const auto rates = calls_per_second(works, static_cast<int>(std::ceil(4e8 / flops)));
  fmt::print("| {} | {} x {} x {} |", c.name, c.rows, c.depth, c.columns);
  for (const double rate : rates) fmt::print(" {:.0f} |", rate * flops / 1e9);
  fmt::print(" {:.2f} |\n", rates[0] / *std::max_element(rates.begin() + 1, rates.end()));
}

}  // namespace
}  // namespace cleave

int main() try {
  omp_set_num_threads(1);
  fmt::print("| Product | Shape | Cleave | Eigen | oneDNN | libxsmm | Over the best |\n");
  fmt::print("| --- | --- | --- | --- | --- | --- | --- |\n");
  for (const cleave::Case& c : cleave::kCases) cleave::measure(c);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
