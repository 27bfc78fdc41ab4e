#include "operators/math/gemm_bfloat16.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>

#include "framework/base/bfloat16.h"
#include "framework/base/error.h"
#include "framework/base/thread_pool.h"
#include "framework/runtime/tensor.h"
#include "operators/math/gemm_panels.h"

namespace cleave::math {
namespace {

// oneDNN makes code for each shape. So lengths that follow the batch are cut into powers of two.
int64_t next_length(int64_t left, int64_t most) {
  return std::min(static_cast<int64_t>(std::bit_floor<uint64_t>(left)), most);
}

// Null unless this CPU gains by it. It is loaded on request, since it is large and brings OpenMP.
const OneDnnLibrary* onednn() {
  static const OneDnnLibrary* const library = []() -> const OneDnnLibrary* {
    if (cpu_isa() != Isa::kAvx512) return nullptr;
    void* handle = dlopen("libcleave_onednn.so", RTLD_NOW);
    const auto* found = static_cast<const OneDnnLibrary*>(
        handle == nullptr ? nullptr : dlsym(handle, "cleave_onednn"));
    if (found == nullptr) {
      fail("precision 'bfloat16' needs oneDNN on this CPU ({})", dlerror());  // NOLINT(*-mt-unsafe)
    }
    return found->cpu_multiplies_bfloat16() ? found : nullptr;
  }();
  return library;
}

Matrix widened(const Halves& halves, Tensor& room) {
  const std::span<float> floats = room.reset<float>({halves.rows, halves.columns});
  vectorized([=] {
    std::transform(halves.data, halves.data + floats.size(), floats.begin(),
                   [](uint16_t half) { return from_bfloat16(half); });
  });
  return halves.is_transposed ? Matrix{floats.data(), halves.columns, halves.rows}.transposed()
                              : Matrix{floats.data(), halves.rows, halves.columns};
}

Halves rounded(const Matrix& matrix, Tensor& room) {
  return Halves::of(matrix, room.reset<float>({ceil_div(matrix.rows * matrix.columns, 2)}).data());
}

void multiply_block(const Matrix& a, const Halves& b, const Result& out) {
  Tensor room;
  if (const char* error = onednn()->multiply(rounded(a, room), b, out)) fail("oneDNN: {}", error);
  if (out.epilogue.bias == nullptr && !out.epilogue.relu && out.epilogue.gate == nullptr) return;
  vectorized([=] {
    for (int64_t row = 0; row < a.rows; ++row) finish_row(out.at(row, 0), b.columns);
  });
}

}  // namespace

Halves Halves::of(const Matrix& matrix, void* room) {
  constexpr int64_t kLeastShare = 1 << 15;
  const bool transposed = matrix.column_step != 1;
  const Matrix stored = matrix.transposed(transposed);
  auto* halves = static_cast<uint16_t*>(room);
  parallel_ranges(stored.rows, kLeastShare / stored.columns, [&](int64_t first, int64_t end) {
    vectorized([=] {
      for (int64_t row = first; row < end; ++row) {
        for_each_element<32>(stored.columns,
                             [to = halves + (row * stored.columns), from = stored.at(row, 0)](
                                 int64_t i) { to[i] = to_bfloat16(from[i]); });
      }
    });
  });
  return {halves, matrix.rows, matrix.columns, transposed};
}

void multiply(const Matrix& a, const Halves& b, const Result& out) {
  constexpr int64_t kBlock = 128;
  if (a.rows == 0) return;
  if (onednn() == nullptr) {
    std::array<Tensor, 3> rooms;
    return multiply(widened(rounded(a, rooms[0]), rooms[1]), widened(b, rooms[2]), out);
  }
  parallel_for(ceil_div(a.rows, kBlock), [&](int64_t block, int /*slot*/) {
    const int64_t end = std::min((block + 1) * kBlock, a.rows);
    for (int64_t row = block * kBlock, rows = 0; row < end; row += rows) {
      // A transposed matrix has as many rows as a weight.
      rows = a.column_step == 1 ? next_length(end - row, kBlock) : end - row;
      multiply_block(a.part(row, 0, rows, a.columns), b, out.at(row, 0));
    }
  });
}

void multiply_rounded(const Matrix& a, const Matrix& b, const Result& out) {
  if (b.rows == 0) return multiply(a, b, out);
  Tensor room;
  for (int64_t top = 0, depth = 0; top < b.rows; top += depth) {
    depth = next_length(b.rows - top, 1024);
    multiply(a.part(0, top, a.rows, depth), rounded(b.part(top, 0, depth, b.columns), room),
             for_terms(out, top, top + depth, b.rows));
  }
}

}  // namespace cleave::math
