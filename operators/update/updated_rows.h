#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "framework/base/rows.h"
#include "framework/base/thread_pool.h"
#include "framework/ir/op_def.h"
#include "framework/runtime/kernel_context.h"
#include "framework/tables/id_index.h"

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
  // Some rows, or if `is_whole` some elements of a parameter that counts as one row.
  struct Run {
    const uint32_t* places;  // of their gradients
    // Row i of the weights and of each slot starts at rows[column][i] + offsets[column].
    std::array<float* const*, 1 + kMaxSlots> rows;
    std::array<int64_t, 1 + kMaxSlots> offsets;
    size_t count;
    bool is_whole = false;

    [[nodiscard]] float* at(int column, size_t i) const {
      return rows[column][i] + offsets[column];
    }
  };
  using Work = absl::FunctionRef<void(const Run& run)>;

  // Throws unless the gradient fits the parameter, and has each of its ids once.
  void check(const KernelContext& op);
  // Checks that before anything changes. Then calls `work`, on several threads at once, with runs
  // that are to be given to for_each. `listed_only` says that the rows which a sparse gradient
  // lacks can be left out.
  void share_out(KernelContext& op, const OptimizerLayout& layout, bool listed_only, Work work);

  // Calls update(gradient, w, first slot, second slot, width) for each row. Where elements are
  // independent, several rows or a part of a dense parameter may come as one.
  template <OptimizerLayout kLayout, typename Update>
  void for_each(const Run& run, Update update) const {
    constexpr int kSlots = kLayout.slots;
    if (run.is_whole) {
      update(gradient_ + run.offsets[0], run.at(0, 0), kSlots > 0 ? run.at(1, 0) : nullptr,
             kSlots > 1 ? run.at(2, 0) : nullptr, static_cast<int64_t>(run.count));
      return;
    }
    with_width(width_, [&](auto width) {
      if constexpr (!kLayout.slot_per_row &&
                    std::is_same_v<decltype(width), std::integral_constant<int64_t, 1>>) {
        for_each_joined<kSlots>(run, update);
      } else {
        for_each_of<kSlots>(run, width, update);
      }
    });
  }

 private:
  // Rows of one element are joined, since a root or a division costs as much for one as for a
  // vector.
  template <int kSlots>
  void for_each_joined(const Run run, auto update) const {
    constexpr size_t kJoined = 256;
    std::array<std::array<float, kJoined>, 2 + kMaxSlots> joined;  // NOLINT(*-member-init)
    for (size_t first = 0; first < run.count; first += kJoined) {
      const size_t count = std::min(kJoined, run.count - first);
      for (size_t i = 0; i < count; ++i) {
        joined.back()[i] = gradient_[run.places[first + i]];
        for (int column = 0; column <= kSlots; ++column)
          joined[column][i] = *run.at(column, first + i);
      }
      update(joined.back().data(), joined[0].data(), joined[1].data(), joined[2].data(),
             static_cast<int64_t>(count));
      for (size_t i = 0; i < count; ++i) {
        for (int column = 0; column <= kSlots; ++column)
          *run.at(column, first + i) = joined[column][i];
      }
    }
  }

  template <int kSlots>
  void for_each_of(const Run run, auto width, auto update) const {
    constexpr size_t kAhead = 16;
    constexpr int64_t kLineFloats = 16;
    const float* const gradient = gradient_;
    for (size_t i = 0; i < run.count; ++i) {
      if (i + kAhead < run.count) __builtin_prefetch(gradient + (run.places[i + kAhead] * width));
      for (int column = 0; column <= kSlots && i + kAhead < run.count; ++column) {
        const float* next = run.at(column, i + kAhead);
        const int64_t length = column == 0 ? int64_t{width} : slot_width_;
        for (int64_t at = 0; at < length; at += kLineFloats) __builtin_prefetch(next + at, 1);
      }
      update(gradient + (run.places[i] * width), run.at(0, i), kSlots > 0 ? run.at(1, i) : nullptr,
             kSlots > 1 ? run.at(2, i) : nullptr, width);
    }
  }

  void share_out_table(KernelContext& op, int slots, Work work) const;
  void share_out_dense(KernelContext& op, const OptimizerLayout& layout, bool listed_only,
                       Work work);
  void share_out_columns(Work work);
  void copy_from_table(KernelContext& op, int slots);
  void write_out(const Value& gradient, int64_t size);

  const float* gradient_ = nullptr;
  int64_t width_ = 0;
  int64_t slot_width_ = 0;
  std::array<std::vector<float*>, 1 + kMaxSlots>
      columns_;                   // where each row starts, if not in a table
  std::vector<uint32_t> places_;  // 0, 1, 2, ...
  RepeatFinder repeats_;
  std::vector<float> written_out_;
  std::array<std::vector<float>, 1 + kMaxSlots> copies_;  // of a table's rows, in a trial
};

}  // namespace cleave
