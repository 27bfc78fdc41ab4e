#pragma once

#include <span>
#include <vector>

#include "framework/runtime/tensor.h"
#include "transpiler/key_plan.h"

namespace cleave {

// Where each of a list of ids lies among a key's slices. An id travels once, however often it is
// listed, and a table's padding id does not travel.
class RowRoutes {
 public:
  // Throws if an id is out of range.
  RowRoutes(const KeyPlan& plan, std::span<const int64_t> ids);

  // The distinct ids of a slice, counted from its first row.
  [[nodiscard]] const Tensor& ids_of(size_t slice) const { return ids_[slice]; }
  // From a row for each listed id to, for each slice, the sum of each of its ids' rows.
  [[nodiscard]] std::vector<Tensor> scatter(const float* rows) const;
  // The reverse, with copies for sums. Throws if a part has the wrong size.
  void gather(std::span<const Tensor> parts, float* rows) const;

 private:
  struct Place {
    int32_t slice = -1;  // for the padding
    int64_t row = 0;
  };

  Shape whole_;
  std::vector<Tensor> ids_;
  std::vector<Place> places_;     // of each distinct id
  std::vector<int64_t> numbers_;  // of each listed id, among the distinct ones
};

}  // namespace cleave
