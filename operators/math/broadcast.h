#pragma once

#include <array>
#include <cstdint>

#include "framework/ir/type.h"

namespace cleave::math {

// NumPy's rule, for declared or actual shapes. An unknown length meets only its own kind or 1, and
// the batch axis must stay first.
Shape broadcast(const Shape& a, const Shape& b);
// The same for arrays. A ragged one meets another of its rank, or a value that fits one entry.
Type broadcast(const Type& a, const Type& b);

using Strides = std::array<int64_t, Shape::kMaxRank>;

// The steps through an operand, in elements, along each axis of the shape that it is broadcast to.
Strides broadcast_strides(const Shape& operand, const Shape& result);

// Goes through a shape in order, a run at a time, keeping a position in each of two operands.
// Axes that all three pass through evenly are joined, which makes the runs as long as can be.
class Walk {
 public:
  Walk(const Shape& shape, const Strides& a, const Strides& b);

  [[nodiscard]] int64_t run_length() const { return axes_[0].length; }
  [[nodiscard]] int64_t step_a() const { return axes_[0].step_a; }
  [[nodiscard]] int64_t step_b() const { return axes_[0].step_b; }

  // The runs that lie side by side along the next axis.
  [[nodiscard]] int64_t runs_per_plane() const { return axes_[1].length; }

  // Calls visit(position, position in a, position in b) at the start of each plane.
  template <typename Visit>
  void for_each_plane(Visit visit) const {
    std::array<int64_t, Shape::kMaxRank> counts{};
    int64_t a = 0;
    int64_t b = 0;
    for (int64_t position = 0; position < elements_; position += run_length() * runs_per_plane()) {
      visit(position, a, b);
      for (int i = 2; i < rank_; ++i) {
        const Axis& axis = axes_[i];
        a += axis.step_a;
        b += axis.step_b;
        if (++counts[i] < axis.length) break;
        counts[i] = 0;
        a -= axis.step_a * axis.length;
        b -= axis.step_b * axis.length;
      }
    }
  }

  // The same for each run.
  template <typename Visit>
  void for_each_run(Visit visit) const {
    for_each_plane([&, length = run_length(), axis = axes_[1]](int64_t at, int64_t a, int64_t b) {
      for (int64_t run = 0; run < axis.length; ++run) {
        visit(at + (run * length), a + (run * axis.step_a), b + (run * axis.step_b));
      }
    });
  }

 private:
  struct Axis {
    int64_t length = 1;
    int64_t step_a = 0;
    int64_t step_b = 0;
  };

  std::array<Axis, Shape::kMaxRank> axes_;  // innermost first
  int rank_ = 0;
  int64_t elements_;
};

}  // namespace cleave::math
