#pragma once

#include <cstdint>
#include <optional>

#include "operators/cuda/queue.h"

// Deduplication and its reverse, by sorting. No result depends on the order in which threads run.
namespace cleave::cuda {

struct Numbered {
  Tensor distinct;   // in order of first appearance, without the padding id
  Tensor positions;  // of each id in that list, or -1 for padding
};

// Waits for the GPU, to learn how many ids are distinct.
Numbered number_ids(Queue& queue, const int64_t* ids, int64_t count,
                    std::optional<int64_t> padding);

// Each of the `rows` rows of `out` becomes the sum of the rows of `from` that have its position.
// A position is one of those rows, or -1.
void sum_by_position(Queue& queue, float* out, int64_t rows, int64_t width,
                     const int64_t* positions, int64_t count, const float* from);

}  // namespace cleave::cuda
