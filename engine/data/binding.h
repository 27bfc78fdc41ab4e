#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "engine/data/schema.h"
#include "formats/layout.h"

namespace cleave::data {

// Where one source has each column that some inputs use. Threads share it.
struct Binding {
  // Throws if the source lacks one. A table has no layout.
  Binding(const Source& source, std::shared_ptr<Layout> layout, const std::vector<Input>& inputs);

  struct Place {
    int cell = -1;  // in a row, or -1 if all rows have `constant`
    Cell constant;
    int column = -1;  // in the source, for messages
  };

  const Source* source;
  std::shared_ptr<const Layout> layout;
  Names table_columns;        // those of a table that make a row
  std::vector<Place> places;  // for the inputs' columns in turn
  char decimal = '.';
  // Equal for two sources whose rows can be encoded together, as they lie after a shuffle.
  uint64_t likeness = 0;
  // For each place that is a label: bit 0 once it has been 0, and bit 1 once it has been -1.
  mutable std::vector<std::atomic<unsigned>> negatives_seen;
};

// What a schema tells of the files that these inputs are filled from.
Expected expected_of(const Schema& schema, const std::vector<Input>& inputs);

}  // namespace cleave::data
