#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "framework/ir/op_def.h"
#include "framework/runtime/kernel_context.h"
#include "framework/storage/id_index.h"
#include "operators/rows.h"

// What all optimizers share: the form (w, gradient, rate, slots..., step) and the search for rows.
namespace cleave {

struct OptimizerLayout {
  int slots = 0;              // of floats, at most kMaxSlots
  bool slot_per_row = false;  // a slot has one number for each row, not for each element
  bool counts_steps = false;  // the last input is the number of updates so far
};

inline constexpr int kMaxSlots = 2;

void infer_optimizer(ShapeContext& op, const OptimizerLayout& layout);

// The rows that one run of an optimizer changes, whether of a table or of a dense parameter.
// A sparse gradient changes only its own rows of a table. To a dense parameter it does just what
// the same gradient, written out with zeros, would do, unless the op is {lazy}.
class UpdatedRows {
 public:
  // Throws unless the gradient fits the parameter, and has each of its ids once.
  void check(const KernelContext& op);
  // Checks that before anything changes. `listed_only` says that the rows which a sparse
  // gradient lacks can be left out.
  void find(KernelContext& op, const OptimizerLayout& layout, bool listed_only);

  // Calls update(gradient, w, first slot, second slot, width) for each row. Where elements are
  // independent, a whole dense parameter may come as one row.
  template <int kSlots, typename Update>
  void for_each(Update update) const {
    with_width(width_, [&](auto width) { for_each_of<kSlots>(width, update); });
  }

 private:
  template <int kSlots>
  void for_each_of(auto width, auto update) const {
    constexpr size_t kAhead = 16;
    constexpr int64_t kLineFloats = 16;
    const size_t count = columns_[0].size();
    const float* gradient = gradient_;
    for (size_t i = 0; i < count; ++i, gradient += width) {
      for (int column = 0; column <= kSlots && i + kAhead < count; ++column) {
        const float* next = columns_[column][i + kAhead];
        const int64_t length = column == 0 ? int64_t{width} : slot_width_;
        for (int64_t at = 0; at < length; at += kLineFloats) __builtin_prefetch(next + at, 1);
      }
      update(gradient, columns_[0][i], kSlots > 0 ? columns_[1][i] : nullptr,
             kSlots > 1 ? columns_[2][i] : nullptr, width);
    }
  }

  void find_in_table(KernelContext& op, int slots);
  void copy_from_table(KernelContext& op, int slots);
  void write_out(const Value& gradient, int64_t size);

  const float* gradient_ = nullptr;
  int64_t width_ = 0;
  int64_t slot_width_ = 0;
  std::array<std::vector<float*>, 1 + kMaxSlots> columns_;  // where each row starts
  IdIndex seen_;
  std::vector<int64_t> numbers_;
  std::vector<float> written_out_;
  std::array<std::vector<float>, 1 + kMaxSlots> copies_;  // of a table's rows, in a trial
};

}  // namespace cleave
