#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "framework/runtime/kernel_context.h"

namespace cleave::math {

// One column of a gathered part's positions, or a whole part that is not gathered.
struct Field {
  int input = 0;  // that holds the rows
  int64_t width = 0;
  int64_t weight_row = 0;  // where it starts among the joined parts
  std::span<const int64_t>
      positions;                    // each once, if the field is shared; else one for each sample
  const int32_t* places = nullptr;  // of a shared field: where each sample's is in `positions`
  // Of a shared field: the distinct rows of those before it, and their floats.
  int64_t first = 0;
  int64_t first_float = 0;
};

// An op's joined parts, sorted by whether this batch repeats enough of a field's rows for the
// samples to share the work on them.
class Fields {
 public:
  // The parts are the first `inputs`. Throws if they disagree on the batch or a position is wrong.
  void find(const KernelContext& op, int inputs);

  [[nodiscard]] int64_t samples() const { return samples_; }
  [[nodiscard]] std::span<const Field> shared() const { return shared_; }
  [[nodiscard]] std::span<const Field> unshared() const { return unshared_; }
  [[nodiscard]] std::span<const Field> whole() const { return whole_; }

 private:
  void add_column(Field field, const int64_t* positions, int64_t step);

  int64_t samples_ = 0;
  std::vector<Field> shared_;
  std::vector<Field> unshared_;
  std::vector<Field> whole_;

  // Each gathered field has `samples_` entries in both.
  std::vector<int64_t> positions_;
  std::vector<int32_t> places_;
  // For each position, the number of its latest distinct row. Those are counted across fields, so
  // that this need not be cleared for each.
  std::vector<int32_t> numbers_;
  int32_t next_number_ = 0;
};

}  // namespace cleave::math
