#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/data/layout.h"
#include "engine/data/schema.h"
#include "framework/runtime/value.h"

namespace cleave::data {

// One file's layout, with the place in it of every column that the inputs use.
struct Binding {
  const Source* source = nullptr;
  std::shared_ptr<Layout> layout;
  std::vector<int> places;
  bool saw_zero_label = false;
  bool saw_minus_one_label = false;
};

// Turns records into batches.
class BatchBuilder {
 public:
  // Both must outlive the builder.
  BatchBuilder(const Schema& schema, const std::vector<Input>& inputs);

  // Throws if the file lacks a column.
  [[nodiscard]] Binding bind(const Source& source, std::shared_ptr<Layout> layout) const;
  // Adds one sample or, if it throws BadLine, nothing.
  void add(Record& record, Binding& binding);
  // The samples since the last call.
  Feed finish();

 private:
  // An input's values so far, in the one of these that has its dtype.
  struct Values {
    std::vector<float> floats;
    std::vector<int64_t> ids;
    std::vector<char> bytes;
    std::vector<int64_t> offsets{0};
  };
  struct Field {
    const Column* column;
    Values* values;
    uint64_t seed;
    bool integer;
  };

  void add_cell(const Field& field, std::string_view cell, Binding& binding);
  void add_numbers(const Field& field, std::string_view cell, char decimal);
  double label_of(std::string_view cell, Binding& binding) const;

  const Schema& schema_;
  const std::vector<Input>& inputs_;
  std::vector<Values> values_;
  std::vector<Field> fields_;
  std::map<std::string, int, std::less<>> classes_;
  bool zero_or_one_;
  int64_t rows_ = 0;
  Cells cells_;
  Cells entries_;
};

}  // namespace cleave::data
