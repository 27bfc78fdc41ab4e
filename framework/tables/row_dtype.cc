#include "framework/tables/row_dtype.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "framework/base/bfloat16.h"
#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/base/magnitude.h"
#include "framework/base/simd.h"

namespace cleave {
namespace {

using Half [[gnu::may_alias]] = uint16_t;
using Byte [[gnu::may_alias]] = int8_t;

constexpr float kLargestByte = 127;
constexpr uint32_t kSignBit = 0x80000000U;

// `extend` gives a magnitude's 16-bit code, followed by the kDropped bits that do not fit. Neither
// form branches, so that loops over them are vectorized.
struct Bfloat16 {
  static constexpr uint32_t kDropped = 16;
  static constexpr float kLargest = 0x1.FEp127F;

  static uint32_t extend(uint32_t magnitude) { return magnitude; }
  static float widen(uint16_t half) { return from_bfloat16(half); }
};

struct Float16 {
  static constexpr uint32_t kDropped = 13;
  static constexpr float kLargest = 65504;
  static constexpr uint32_t kBias = 112U << 23U;
  static constexpr int32_t kLeastNormal = std::bit_cast<int32_t>(0x1p-14F);

  static uint32_t extend(uint32_t magnitude) {
    const auto bits = static_cast<int32_t>(magnitude);
    const float scaled = std::bit_cast<float>(std::min(bits, kLeastNormal)) * 0x1p37F;
    const auto whole = static_cast<int32_t>(scaled);
    const auto is_cut = static_cast<uint32_t>(std::bit_cast<int32_t>(static_cast<float>(whole)) !=
                                              std::bit_cast<int32_t>(scaled));
    return (whole | is_cut) + std::max(bits, kLeastNormal) - kLeastNormal;
  }
  static float widen(uint16_t half) {
    const int32_t code = half & 0x7FFF;
    const auto small = std::bit_cast<uint32_t>(static_cast<float>(code) * 0x1p-24F);
    const uint32_t normal = (static_cast<uint32_t>(code) << kDropped) + kBias;
    const uint32_t is_small = -static_cast<uint32_t>(code < 0x400);
    return std::bit_cast<float>((small & is_small) | (normal & ~is_small) |
                                ((uint32_t{half} << 16U) & kSignBit));
  }
};

// `increment` gives what to add to the extended code before it is cut.
template <typename Form>
uint16_t narrow(float value, auto increment) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t code = Form::extend(
      std::min(static_cast<int32_t>(bits & ~kSignBit), std::bit_cast<int32_t>(Form::kLargest)));
  return ((code + increment(code)) >> Form::kDropped) | ((bits & kSignBit) >> 16U);
}

template <typename Form>
uint16_t nearest(float value) {
  return narrow<Form>(value, [](uint32_t code) {
    return (1U << (Form::kDropped - 1)) - 1 + ((code >> Form::kDropped) & 1U);
  });
}

// Multiplications of 32 bits fill twice the lanes that mix_bits would.
uint32_t mix_word(uint32_t x) {
  x = (x ^ (x >> 16U)) * 0x7FEB352DU;
  return (x ^ (x >> 15U)) * 0x846CA68BU;
}

void with_form(RowDtype dtype, auto loop) {
  vectorized([=] { dtype == RowDtype::kBfloat16 ? loop(Bfloat16()) : loop(Float16()); });
}

}  // namespace

RowDtype dtype_of_rows(const Var& var) {
  const auto name = var.attrs.get_or<std::string>("dtype", "float32");
  return static_cast<RowDtype>(std::ranges::find(kTableDtypes, name) - kTableDtypes.begin());
}

float largest_of(RowDtype dtype) {
  if (dtype == RowDtype::kFloat32) return std::numeric_limits<float>::max();
  return dtype == RowDtype::kBfloat16 ? Bfloat16::kLargest : Float16::kLargest;
}

void check_range(const std::string& table, RowDtype dtype, std::span<const float> values) {
  if (dtype != RowDtype::kFloat16 || largest_magnitude(values) <= Float16::kLargest) return;
  fail("'{}' is stored as float16, which has no number beyond {}", table, Float16::kLargest);
}

void unpack_rows(RowDtype dtype, std::span<const float* const> rows, size_t width, float* out) {
  if (dtype == RowDtype::kByte) {
    return vectorized([=] {
      for (size_t row = 0; row < rows.size(); ++row) {
        const auto* __restrict from = reinterpret_cast<const Byte*>(rows[row] + 1);
        const float unit = *rows[row] / kLargestByte;
        for (size_t i = 0; i < width; ++i)
          out[(row * width) + i] = static_cast<float>(from[i]) * unit;
      }
    });
  }
  with_form(dtype, [=]<typename Form>(Form) {
    for (size_t row = 0; row < rows.size(); ++row) {
      const Half* __restrict from = reinterpret_cast<const Half*>(rows[row]);
      float* __restrict to = out + (row * width);
      for (size_t i = 0; i < width; ++i) to[i] = Form::widen(from[i]);
    }
  });
}

void pack_nearest(RowDtype dtype, std::span<const float> values, float* row) {
  if (dtype == RowDtype::kByte) {
    const float largest = *row = largest_magnitude(values);
    std::ranges::transform(values, reinterpret_cast<Byte*>(row + 1), [=](float value) {
      return static_cast<Byte>(largest == 0 ? 0 : std::rint(value / largest * kLargestByte));
    });
    return;
  }
  with_form(dtype, [=]<typename Form>(Form) {
    std::ranges::transform(values, reinterpret_cast<Half*>(row), nearest<Form>);
  });
}

void round_to_nearest(RowDtype dtype, std::span<float> values) {
  with_form(dtype, [=]<typename Form>(Form) {
    for (float& value : values) value = Form::widen(nearest<Form>(value));
  });
}

void pack_at_random(RowDtype dtype, const float* values, size_t width, uint64_t key,
                    std::span<const int64_t> ids, float* const* rows) {
  with_form(dtype, [=]<typename Form>(Form) {
    for (size_t row = 0; row < ids.size(); ++row) {
      const auto stream = static_cast<uint32_t>(mix_bits(key + mix_bits(ids[row])));
      const float* __restrict from = values + (row * width);
      Half* __restrict to = reinterpret_cast<Half*>(rows[row]);
      for (size_t i = 0; i < width; ++i) {
        const uint32_t draw = mix_word(stream + (static_cast<uint32_t>(i) * 0x9E3779B9U));
        to[i] = narrow<Form>(from[i], [=](uint32_t) { return draw >> (32 - Form::kDropped); });
      }
    }
  });
}

}  // namespace cleave
