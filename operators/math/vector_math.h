#pragma once

#include <cstdint>
#include <tuple>

#include "operators/math/unary.h"

// The functions of unary.h on arrays, with Eigen's vector maths. An element's result does not
// depend on its place in the array.
namespace cleave::math {

// out[i] = f(a[i], b[i]). A function of one element takes `a` twice, and `out` may be `a`.
using Map = void (*)(const float* a, const float* b, float* out, int64_t count);

template <typename F>
struct MapsOf {
  Map value;
  Map gradient;
};

template <typename... F>
std::tuple<MapsOf<F>...> maps_of(std::tuple<F...>);

struct Maps {
  decltype(maps_of(Functions())) functions;
  Map sigmoid_cross_entropy;

  template <typename F>
  [[nodiscard]] const MapsOf<F>& of() const {
    return std::get<MapsOf<F>>(functions);
  }
};

// Each is in a file that is compiled for its instruction set.
extern const Maps kBaselineMaps;
extern const Maps kAvx2Maps;
extern const Maps kAvx512Maps;

// Those for this CPU.
const Maps& maps();

}  // namespace cleave::math
