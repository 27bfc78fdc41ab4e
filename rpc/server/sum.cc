#include "rpc/server/sum.h"

#include <array>
#include <cstring>
#include <functional>

#include "framework/base/simd.h"
#include "rpc/wire/scattered_bytes.h"

namespace cleave {
namespace {

template <typename T>
void add_run(const std::byte* a, const std::byte* b, T divisor, std::byte* out, size_t bytes) {
  vectorized([=] {
    const auto for_each_sum = [=](auto finish) {
      for (size_t at = 0; at < bytes; at += sizeof(T)) {
        T left;
        T right;
        std::memcpy(&left, a + at, sizeof(T));
        std::memcpy(&right, b + at, sizeof(T));
        const T result = finish(left + right);
        std::memcpy(out + at, &result, sizeof(T));
      }
    };
    divisor == 1 ? for_each_sum(std::identity())
                 : for_each_sum([=](T sum) { return sum / divisor; });
  });
}

template <typename T>
void add(const Tensor& a, const Tensor& b, T divisor, std::span<std::byte> out) {
  for (size_t at = 0; at < out.size();) {
    const std::span<const std::byte> left = run_from(a, at);
    const std::span<const std::byte> right = run_from(b, at);
    const size_t bytes =
        std::min({left.size(), right.size(), out.size() - at}) / sizeof(T) * sizeof(T);
    if (bytes > 0) {
      add_run(left.data(), right.data(), divisor, &out[at], bytes);
      at += bytes;
      continue;
    }
    // A run ends within this number.
    std::array<std::array<std::byte, sizeof(T)>, 2> numbers;
    copy_bytes(a, at, numbers[0]);
    copy_bytes(b, at, numbers[1]);
    add_run(numbers[0].data(), numbers[1].data(), divisor, &out[at], sizeof(T));
    at += sizeof(T);
  }
}

template <typename T>
void add_up(std::span<const Tensor* const> terms, bool mean, std::span<std::byte> out) {
  // Only the last addition writes `out`, which a later term may be.
  Tensor so_far = *terms[0];
  if (terms.size() > 2) {
    so_far = Tensor(DType::kByte, {std::ssize(out)});
    for (size_t term = 1; term + 1 < terms.size(); ++term) {
      add<T>(term == 1 ? *terms[0] : so_far, *terms[term], 1, so_far.writable_bytes());
    }
  }
  add(so_far, *terms.back(), mean ? static_cast<T>(terms.size()) : 1, out);
}

}  // namespace

void add_up(std::span<const Tensor* const> terms, DType dtype, bool mean,
            std::span<std::byte> out) {
  if (dtype == DType::kInt64) {
    add_up<uint64_t>(terms, mean, out);  // which wraps around, as NumPy's do
  } else if (dtype == DType::kFloat64) {
    add_up<double>(terms, mean, out);
  } else {
    add_up<float>(terms, mean, out);
  }
}

}  // namespace cleave
