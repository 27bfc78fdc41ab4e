#include <algorithm>
#include <array>

#include "framework/base/error.h"
#include "framework/ir/type.h"
#include "operators/update/update.h"

namespace cleave {
namespace {

using Name = std::string_view;

constexpr std::array<Name, 3> kBelowOne{"alpha", "beta1", "beta2"};
constexpr std::array<Name, 3> kAboveZero{"clip_norm", "clip_value", "factor"};

void check_real(Name name, double value) {
  const bool fits = value >= 0 && fits_float32(value);
  if (std::ranges::count(kBelowOne, name) > 0 && (!fits || value >= 1)) {
    fail("{} must be at least 0 and below 1, got {}", name, value);
  }
  if (std::ranges::count(kAboveZero, name) > 0 && (!fits || value == 0)) {
    fail("{} must be a finite number above 0, got {}", name, value);
  }
  if (!fits) fail("{} must be a finite number of 0 or more, got {}", name, value);
}

void check_pieces(const Ints& boundaries, const Reals& factors) {
  if (boundaries.size() != factors.size()) {
    fail("there must be a factor for each boundary, got {} for {}", factors.size(),
         boundaries.size());
  }
  int64_t previous = 0;
  for (const int64_t boundary : boundaries) {
    if (boundary <= previous) {
      fail("the boundaries must be above 0 and rise, got {} after {}", boundary, previous);
    }
    previous = boundary;
  }
  for (const double factor : factors) check_real("each of the factors", factor);
}

}  // namespace

void check_update_settings(const Attrs& settings) {
  for (const auto& [name, value] : settings) {
    if (name == "steps") {
      const int64_t steps = settings.get<int64_t>(name);
      if (steps < 1) fail("steps must be at least 1, got {}", steps);
    } else if (name == "boundaries" || name == "factors") {
      check_pieces(settings.get<Ints>("boundaries"), settings.get<Reals>("factors"));
    } else if (name == "nesterov" || name == "staircase" || name == "lazy") {
      std::ignore = settings.flag(name);
    } else {
      check_real(name, settings.get<double>(name));
    }
  }
}

}  // namespace cleave
