#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "framework/ir/program.h"
#include "framework/tables/row_dtype.h"

namespace cleave {

// Initial values are a function of the seed, the whole variable's name, and the element's index in
// the whole or the row's id. They are the same on every machine and under every placement.

class InitialValues {
 public:
  // For a variable that is constant, normal or uniform, or a table of listed values.
  InitialValues(const Var& var, uint64_t seed);

  struct Row {
    int64_t id;
    float* start;
  };

  // Fills `width` floats of each row from `offset` on, with numbers that the table can store. Many
  // rows at once are much quicker.
  void fill_rows(std::span<const Row> rows, size_t offset, size_t width) const;
  // Consecutive elements of a dense variable.
  void fill_elements(int64_t first, std::span<float> elements) const;

 private:
  enum class Kind : uint8_t { kConstant, kNormal, kUniform };

  class Drawer;

  Kind kind_ = Kind::kConstant;
  RowDtype dtype_;
  uint64_t key_;
  std::shared_ptr<const std::vector<float>> listed_;
  // A value is offset + scale * a standard normal, or a uniform between -1 and 1.
  float offset_ = 0;
  float scale_ = 0;
};

}  // namespace cleave
