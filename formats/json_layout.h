#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "formats/open_layout.h"

namespace simdjson::dom {
class element;  // NOLINT(readability-identifier-naming)
class object;   // NOLINT(readability-identifier-naming)
}  // namespace simdjson::dom

// What JSON lines mean, for objects that do not come from a file.
namespace cleave::data {

inline constexpr size_t kMostJsonLevels = 1023;

// It lasts until this thread parses the next. Throws BadLine.
simdjson::dom::object parse_json_object(std::string_view text,
                                        size_t most_levels = kMostJsonLevels);
// Of a value that is no array and no object.
Cell json_cell(const simdjson::dom::element& value, Arena& arena);

class JsonLayout : public OpenLayout {
 public:
  using OpenLayout::place_of;

  // Set the cells that the object names, and leave the row's others as they are.
  virtual void read_into(const simdjson::dom::object& object, Row& row) const = 0;
  virtual void read_into(std::string_view text, Row& row) const = 0;
};

// For a stranger's objects, when all columns are known. It does not look into the value of any
// other key, and a row's `new_columns` get only the first of those that holds something.
std::unique_ptr<JsonLayout> json_layout_of(const Names& columns, const Names& lists);

}  // namespace cleave::data
