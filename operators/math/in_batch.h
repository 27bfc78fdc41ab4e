#pragma once

#include <cmath>
#include <cstdint>

#include "framework/base/host_device.h"
#include "operators/math/operands.h"

// What is added to the scores of each query against the items of its batch, on any device.
namespace cleave::math {

// The operands of in_batch_offsets.
struct InBatch {
  explicit InBatch(const KernelContext& op)
      : is_joined(!op.input_var(0).type.shape.has_batch()),
        has_counts(op.inputs() == (is_joined ? 3 : 2)),
        items(op.input(0).data.size()),
        queries(is_joined ? op.input(op.inputs() - 1).data.size() : items) {
    if (has_counts) expect_shape(op, 1, {items, 1});
    if (!is_joined || queries == 0) return;
    first_query = *read<int64_t>(op, op.inputs() - 1);
    if (first_query < 0 || first_query > items - queries)
      fail("the queries are not among the items");
  }

  bool is_joined;
  bool has_counts;
  int64_t items;
  int64_t queries;
  int64_t first_query = 0;
};

struct ItemOffsets {
  float as_negative;
  float as_match;
};

// An item is drawn as often as it has been seen, so each copy stands for 1 / that of it. The other
// copies of a query's own item are hidden, and the match stands for them too.
CLEAVE_HOST_DEVICE inline ItemOffsets offsets_of(const int64_t* ids, int64_t samples, int64_t item,
                                                 const float* seen_before) {
  if (seen_before == nullptr) return {0, 0};
  int64_t copies = 0;
  for (int64_t other = 0; other < samples; ++other) copies += ids[other] == ids[item] ? 1 : 0;
  const float seen = seen_before[item] + static_cast<float>(copies);
  return {-std::log(seen), std::log(static_cast<float>(copies) / seen)};
}

CLEAVE_HOST_DEVICE inline float offset_at(const int64_t* ids, const ItemOffsets* offsets,
                                          int64_t query, int64_t item) {
  constexpr float kHidden = -1e30F;  // finite, so that its product with 0 is
  if (ids[item] != ids[query]) return offsets[item].as_negative;
  return item == query ? offsets[item].as_match : kHidden;
}

}  // namespace cleave::math
