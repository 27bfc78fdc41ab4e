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
  // Throws unless the gradient fits the parameter, and has each of its ids once.
  void check(const KernelContext& op);
  // Checks that before anything changes. `listed_only` says that the rows which a sparse
  // gradient lacks can be left out.
  void find(KernelContext& op, const OptimizerLayout& layout, bool listed_only);

  // Calls work(first, end) for ranges that are to be given to for_each, on several threads at once.
  void share_out(absl::FunctionRef<void(int64_t first, int64_t end)> work) const;

  // Calls update(gradient, w, first slot, second slot, width) for each row. Where elements are
  // independent, several rows or a part of a dense parameter may come as one.
  template <OptimizerLayout kLayout, typename Update>
  void for_each(size_t first, size_t end, Update update) const {
    constexpr int kSlots = kLayout.slots;
    if (is_whole_) {
      update(gradient_ + first, columns_[0][0] + first,
             kSlots > 0 ? columns_[1][0] + first : nullptr,
             kSlots > 1 ? columns_[2][0] + first : nullptr, static_cast<int64_t>(end - first));
      return;
    }
    with_width(width_, [&](auto width) {
      if constexpr (!kLayout.slot_per_row &&
                    std::is_same_v<decltype(width), std::integral_constant<int64_t, 1>>) {
        for_each_joined<kSlots>(first, end, update);
      } else {
        for_each_of<kSlots>(first, end, width, update);
      }
    });
  }

 private:
  // Rows of one element are joined, since a root or a division costs as much for one as for a
  // vector.
  template <int kSlots>
  void for_each_joined(size_t first, size_t end, auto update) const {
    constexpr size_t kJoined = 256;
    std::array<std::array<float, kJoined>, 1 + kMaxSlots> joined;  // NOLINT(*-member-init)
    for (; first < end; first += kJoined) {
      const size_t count = std::min(kJoined, end - first);
      for (size_t i = 0; i < count; ++i) {
        for (int column = 0; column <= kSlots; ++column)
          joined[column][i] = *columns_[column][first + i];
      }
      update(gradient_ + first, joined[0].data(), joined[1].data(), joined[2].data(),
             static_cast<int64_t>(count));
      for (size_t i = 0; i < count; ++i) {
        for (int column = 0; column <= kSlots; ++column)
          *columns_[column][first + i] = joined[column][i];
      }
    }
  }

  template <int kSlots>
  void for_each_of(size_t first, size_t end, auto width, auto update) const {
    constexpr size_t kAhead = 16;
    constexpr int64_t kLineFloats = 16;
    const float* gradient = gradient_ + (first * width);
    for (size_t i = first; i < end; ++i, gradient += width) {
      for (int column = 0; column <= kSlots && i + kAhead < end; ++column) {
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
  // Makes room for copies of that column of so many rows, and points to them.
  void use_copies(int column, size_t rows, size_t width);
  void write_out(const Value& gradient, int64_t size);

  const float* gradient_ = nullptr;
  int64_t width_ = 0;
  int64_t slot_width_ = 0;
  bool is_whole_ = false;  // a dense parameter is one row, and ranges are of its elements
  std::array<std::vector<float*>, 1 + kMaxSlots> columns_;  // where each row starts
  RepeatFinder repeats_;
  std::vector<float> written_out_;
  std::array<std::vector<float>, 1 + kMaxSlots> copies_;  // of a table's rows, in a trial
  // A table in 16 bits has its values updated in copies_[0], and rounded back.
  struct Packed {
    const Table* table = nullptr;
    uint64_t key = 0;
    std::span<const int64_t> ids;
    std::vector<float*> rows;
  } packed_;
};

}  // namespace cleave
