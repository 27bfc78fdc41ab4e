#include "framework/tables/initializer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/base/simd.h"

namespace cleave {
namespace {

// Checkpoints leave out the rows that were never updated, so none of these results may ever change.
// They use only the operations that IEEE 754 rounds exactly, and nothing from libm.

constexpr size_t kWords = 4;
constexpr size_t kGroup = 2 * kWords;  // this many values come from one seed

// Groups are drawn side by side, each in its own lane of a vector.
constexpr size_t kLanes = 16;
template <typename T>
using Groups = std::array<std::array<T, kLanes>, kGroup>;

void draw_bits(const std::array<uint64_t, kLanes>& seeds, Groups<uint32_t>& bits) {
  for (size_t i = 0; i < kWords; ++i) {
#pragma GCC unroll 1  // keeps the loop for the vectorizer
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const uint64_t word = mix_bits(seeds[lane] + (i * kGoldenRatio));
      bits[2 * i][lane] = static_cast<uint32_t>(word);
      bits[(2 * i) + 1][lane] = static_cast<uint32_t>(word >> 32U);
    }
  }
}

// Evenly spaced between -1 and 1, from the top 24 bits.
float centered(uint32_t bits) {
  return (static_cast<float>(static_cast<int32_t>(bits) >> 8) + 0.5F) * 0x1p-23F;
}

// Splits off the exponent so that the rest is near 1, where the series for atanh is short.
float logarithm(float x) {
  constexpr auto kSqrtHalf = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  const int32_t exponent = (std::bit_cast<int32_t>(x) - kSqrtHalf) >> 23;
  const auto rest = std::bit_cast<float>(std::bit_cast<int32_t>(x) - (exponent * (1 << 23)));
  const float s = (rest - 1) / (rest + 1);
  const float s2 = s * s;
  const float series = 2 + (s2 * ((2.0F / 3) + (s2 * ((2.0F / 5) + (s2 * (2.0F / 7))))));
  return (static_cast<float>(exponent) * std::numbers::ln2_v<float>)+(s * series);
}

// Box-Muller. The angle is drawn as its half, for which Taylor's series are short.
void make_normal(const Groups<uint32_t>& bits, Groups<float>& values) {
  for (size_t i = 0; i < kWords; ++i) {
#pragma GCC unroll 1
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const float uniform =
          (static_cast<float>(static_cast<int32_t>(bits[i][lane] >> 1U)) + 1) * 0x1p-31F;
      const float radius = std::sqrt(-2 * logarithm(uniform));
      const uint32_t turn = bits[kWords + i][lane];
      const float x = centered(turn) * (std::numbers::pi_v<float> / 4);
      const float x2 = x * x;
      const float sine =
          x * (1 - (x2 * ((1.0F / 6) - (x2 * ((1.0F / 120) - (x2 * (1.0F / 5040)))))));
      const float cosine = 1 - (x2 * (0.5F - (x2 * ((1.0F / 24) - (x2 * (1.0F / 720))))));
      // That covers the right half of the circle. A spare bit mirrors it.
      const auto mirrored = std::bit_cast<float>(std::bit_cast<uint32_t>(radius) ^ (turn << 31U));
      values[i][lane] = mirrored * (1 - (2 * sine * sine));
      values[kWords + i][lane] = radius * (2 * sine * cosine);
    }
  }
}

void make_uniform(const Groups<uint32_t>& bits, Groups<float>& values) {
  for (size_t i = 0; i < kGroup; ++i) std::ranges::transform(bits[i], values[i].begin(), centered);
}

}  // namespace

InitialValues::InitialValues(const Var& var, uint64_t seed)
    : dtype_(dtype_of_rows(var)), key_(hash_bytes(var.whole_name(), seed)) {
  const auto& init = var.attrs.get<std::string>("init");
  const auto& args = var.attrs.get<Reals>("init_args");
  if (init == "constant" && args.size() == 1) {
    offset_ = static_cast<float>(args[0]);
  } else if (init == "normal" && args.size() == 2) {
    kind_ = Kind::kNormal;
    offset_ = static_cast<float>(args[0]);
    scale_ = static_cast<float>(args[1]);
  } else if (init == "uniform" && args.size() == 2) {
    kind_ = Kind::kUniform;
    offset_ = static_cast<float>((args[0] + args[1]) / 2);
    scale_ = static_cast<float>((args[1] - args[0]) / 2);
  } else if (init == "values" && var.is_table()) {
    listed_ = std::make_shared<std::vector<float>>(args.begin(), args.end());
    check_range(var.name, dtype_, *listed_);
  } else {
    fail("'{}' cannot start as '{}' with {} arguments", var.name, init, args.size());
  }
  if (dtype_ == RowDtype::kFloat16 && std::abs(offset_) + std::abs(scale_) > largest_of(dtype_)) {
    fail("the initial values of '{}' are beyond the range of float16", var.name);
  }
}

// Collects groups until it has one for each lane.
class InitialValues::Drawer {
 public:
  explicit Drawer(const InitialValues& values) : values_(&values) {}

  // `out` gets the stream's values from number `first` on, at the latest in draw().
  void add(uint64_t stream, uint64_t first, std::span<float> out) {
    if (values_->kind_ == Kind::kConstant) {
      std::ranges::fill(out, values_->offset_);
      return;
    }
    size_t skipped = first % kGroup;
    for (uint64_t group = first / kGroup; !out.empty(); ++group) {
      const size_t count = std::min(kGroup - skipped, out.size());
      seeds_[lanes_] = stream + (group * kWords * kGoldenRatio);
      places_[lanes_] = {out.first(count), std::exchange(skipped, 0)};
      out = out.subspan(count);
      if (++lanes_ == kLanes) draw();
    }
  }

  void draw() {
    if (lanes_ == 0) return;
    Groups<float> drawn;
    vectorized([&drawn, seeds = seeds_, kind = values_->kind_, offset = values_->offset_,
                scale = values_->scale_] {
      Groups<uint32_t> bits;
      draw_bits(seeds, bits);
      kind == Kind::kNormal ? make_normal(bits, drawn) : make_uniform(bits, drawn);
      for (auto& lanes : drawn) {
        for (float& value : lanes) value = offset + (scale * value);
      }
    });
    for (size_t lane = 0; lane < lanes_; ++lane) {
      const auto [out, skipped] = places_[lane];
      if (out.size() == kGroup) {  // the same, as straight code
        for (size_t i = 0; i < kGroup; ++i) out[i] = drawn[i][lane];
      } else {
        for (size_t i = 0; i < out.size(); ++i) out[i] = drawn[skipped + i][lane];
      }
    }
    lanes_ = 0;
  }

 private:
  struct Place {
    std::span<float> out;
    size_t skipped = 0;
  };

  const InitialValues* values_;
  std::array<uint64_t, kLanes> seeds_{};
  std::array<Place, kLanes> places_;
  size_t lanes_ = 0;
};

void InitialValues::fill_rows(std::span<const Row> rows, size_t offset, size_t width) const {
  Drawer drawer(*this);
  for (const auto& [id, start] : rows) {
    if (listed_ && id >= 0 && std::cmp_less(id, listed_->size() / width)) {
      std::copy_n(&(*listed_)[id * width], width, start + offset);
      continue;
    }
    drawer.add(mix_bits(key_ + mix_bits(static_cast<uint64_t>(id))), 0, {start + offset, width});
  }
  drawer.draw();
  if (dtype_ == RowDtype::kFloat32) return;
  for (const Row& row : rows) round_to_nearest(dtype_, {row.start + offset, width});
}

void InitialValues::fill_elements(int64_t first, std::span<float> elements) const {
  Drawer drawer(*this);
  drawer.add(key_, first, elements);
  drawer.draw();
}

}  // namespace cleave
