#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "framework/runtime/value.h"
#include "framework/tables/id_index.h"

namespace cleave {

// Merges the trainers' gradients in pairs, then pairs of pairs, and so on. So 2^k trainers whose
// first number is a multiple of that can be merged ahead, and stand in as the first of them with
// their weights' sum, and no bit changes. It keeps its memory between calls.
class Merger {
 public:
  // `terms` has one value for each trainer, or null. They are dense and of one shape, or all sparse
  // rows of one width, and there is at least one. With `weights`, the result is their weighted
  // mean, and otherwise their sum. The order of a sparse result's rows depends on the threads.
  void merge(std::span<const Value* const> terms, std::span<const float> weights, Value& out);

  // In the same order.
  static float sum_of(std::span<const float> weights);

 private:
  // One trainer's part of a row, or of some consecutive elements.
  struct Entry {
    const float* values;
    uint32_t trainer;
  };
  // The ids of some logical shards.
  struct alignas(64) Part {
    IdIndex index;
    std::vector<uint32_t> places;
    std::vector<int64_t> ids;
    std::vector<int64_t> positions;
    std::vector<Entry> unsorted;
    std::vector<Entry> entries;   // by id, then by trainer
    std::vector<int32_t> firsts;  // of each distinct id, and one past the last
    int64_t first_row = 0;
  };
  struct Tree;

  void weigh(std::span<const float> weights, size_t leaves);
  static void merge_dense(const Tree& tree, std::span<const Value* const> terms, Tensor& out);
  void merge_rows(const Tree& tree, std::span<const Value* const> terms, const Shape& shape,
                  Value& out);
  static void collect(std::span<const Value* const> terms, int part, int parts, Part& into);

  std::vector<float> factors_;  // of each node's value in its parent's; node n's parent is n / 2
  std::vector<Part> parts_;
};

}  // namespace cleave
