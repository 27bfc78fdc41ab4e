#include "engine/data/batch_builder.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "engine/data/profile.h"
#include "engine/data/record_reader.h"

namespace cleave::data {
namespace {

// Most numbers in logs are a few digits, and need no more than this. Otherwise -1.
int64_t count_in(std::string_view cell) {
  if (cell.empty() || cell.size() > 15) return -1;
  int64_t count = 0;
  for (const char c : cell) {
    if (c < '0' || c > '9') return -1;
    count = (10 * count) + (c - '0');
  }
  return count;
}

double log_of_count(int64_t count) {
  static const auto logs = [] {
    std::array<double, 1024> table{};
    for (size_t i = 0; i < table.size(); ++i) table[i] = signed_log(i);
    return table;
  }();
  return count < std::ssize(logs) ? logs[count] : signed_log(count);
}

// Nothing if the cell is missing.
std::optional<double> number_in(std::string_view cell, char decimal) {
  if (cell.empty()) return std::nullopt;
  if (const auto number = parse_number(cell, decimal)) {
    if (std::abs(*number) > std::numeric_limits<float>::max()) {
      reject("{} is beyond the range of float32", shown(cell));
    }
    return number;
  }
  if (is_missing(cell)) return std::nullopt;
  if (const auto truth = parse_bool(cell)) return *truth;
  const char other = decimal == '.' ? ',' : '.';
  if (parse_number(cell, other)) {
    reject(
        "expected a number, got {}; pass --decimal {} if that is its decimal mark, or else write "
        "it without the '{}'",
        shown(cell), other, other);
  }
  reject("expected a number, got {}", shown(cell));
}

double required_number_in(std::string_view cell, char decimal, std::string_view what) {
  const std::optional<double> number = number_in(cell, decimal);
  if (!number) reject("the {} is missing", what);
  return *number;
}

float scaled_number_in(std::string_view cell, char decimal, const Column& column) {
  double value = 0;
  if (const int64_t count = count_in(cell); count >= 0) {
    value = column.log ? log_of_count(count) : count;
  } else if (const std::optional<double> number = number_in(cell, decimal)) {
    value = column.log ? signed_log(*number) : *number;
  } else {
    return 0;
  }
  value = (value - column.center) / column.spread;
  if (std::abs(value) > std::numeric_limits<float>::max()) {
    reject("{} is beyond the range of float32 once it is scaled", shown(cell));
  }
  return static_cast<float>(value);
}

int64_t id_in(std::string_view cell, char decimal, const Column& column, uint64_t seed) {
  std::string pointed;
  if (decimal != '.' && cell.find(decimal) != std::string_view::npos &&
      parse_number(cell, decimal)) {
    pointed = cell;
    std::ranges::replace(pointed, decimal, '.');
    cell = pointed;  // so that 260,0 is 260 too
  }
  if (!column.hashed_as.empty()) return category_id(cell, seed);
  const std::optional<int64_t> id = parse_id(cell);
  if (!id) reject("expected an id, a whole number of at most 64 bits, got {}", shown(cell));
  return *id;
}

template <typename T>
Tensor take(std::vector<T>& values, const Shape& shape) {
  Tensor tensor = Tensor::of<T>(shape, values);
  values.clear();
  return tensor;
}

}  // namespace

BatchBuilder::BatchBuilder(const Schema& schema, const std::vector<Input>& inputs)
    : schema_(schema),
      inputs_(inputs),
      values_(inputs.size()),
      zero_or_one_(schema.classes == Names{"0", "1"}) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (const Column& column : inputs[i].columns) {
      fields_.push_back({&column, &values_[i], column_seed(column.hashed_as),
                         inputs[i].type.dtype == DType::kInt64});
    }
  }
  for (int i = 0; i < std::ssize(schema.classes); ++i) {
    if (!classes_.emplace(class_key(schema.classes[i]), i).second) {
      fail("the class {} is listed twice", shown(schema.classes[i]));
    }
  }
}

Binding BatchBuilder::bind(const Source& source, std::shared_ptr<Layout> layout) const {
  Binding binding{.source = &source, .layout = std::move(layout)};
  const Names& columns = binding.layout->columns;
  for (const Field& field : fields_) {
    const Column& column = *field.column;
    std::optional<int> place;
    try {
      place = binding.layout->find(column.name);
      if (!place && column.role == ColumnRole::kText) {
        place = find_column_or_place(columns, column.name);
      }
    } catch (const Error& error) {
      fail("{}: {}", source.name, error.what());
    }
    if (!place) {
      fail("{} has no column {}. Its columns are {}; if those names are wrong, pass --columns",
           source.name, shown(column.name), listed(columns));
    }
    binding.places.push_back(*place);
  }
  return binding;
}

void BatchBuilder::add(Record& record, Binding& binding) {
  check(record);
  binding.layout->split(record.text, cells_);
  size_t i = 0;
  try {
    for (; i < fields_.size(); ++i) {
      const Field& field = fields_[i];
      const Column& column = *field.column;
      const std::string_view cell = cells_[binding.places[i]];
      // The two commonest kinds of cell are spared the general function.
      const bool single = !has_marked_entries(cell);
      if (single && column.role == ColumnRole::kCategorical && !column.hashed_as.empty() &&
          binding.layout->decimal == '.') {
        field.values->ids.push_back(category_id(cell, field.seed));
      } else if (single && column.role == ColumnRole::kNumeric && column.width == 1) {
        field.values->floats.push_back(scaled_number_in(cell, binding.layout->decimal, column));
      } else {
        add_cell(field, cell, binding);
      }
    }
  } catch (const BadLine& error) {
    for (Values& values : values_) {
      const auto kept = static_cast<size_t>(values.offsets.back());
      values.floats.resize(std::min(values.floats.size(), kept));
      values.ids.resize(std::min(values.ids.size(), kept));
      values.bytes.resize(std::min(values.bytes.size(), kept));
    }
    const std::string& name = binding.layout->columns[binding.places[i]];
    const std::string place = std::to_string(binding.places[i] + 1);
    if (binding.layout->format == "slot") reject("slot {}: {}", name, error.what());
    if (name == place) reject("column {}: {}", place, error.what());
    reject("column {} ({}): {}", place, name, error.what());
  }
  for (Values& values : values_) {
    values.offsets.push_back(values.floats.size() + values.ids.size() + values.bytes.size());
  }
  ++rows_;
}

void BatchBuilder::add_cell(const Field& field, std::string_view cell, Binding& binding) {
  const Column& column = *field.column;
  Values& values = *field.values;
  const char decimal = binding.layout->decimal;
  switch (column.role) {
    case ColumnRole::kCategorical:
      if (has_marked_entries(cell)) reject("expected one value, got a list; name it in --lists");
      values.ids.push_back(id_in(cell, decimal, column, field.seed));
      break;
    case ColumnRole::kNumeric:
      add_numbers(field, cell, decimal);
      break;
    case ColumnRole::kList:
      split_list(cell, column.list_separator, entries_);
      for (const auto entry : entries_) {
        values.ids.push_back(id_in(entry, decimal, column, field.seed));
      }
      break;
    case ColumnRole::kNumberList:
      split_list(cell, column.list_separator, entries_);
      for (const auto entry : entries_) {
        values.floats.push_back(required_number_in(entry, decimal, "value"));
      }
      break;
    case ColumnRole::kLabel: {
      const double label = label_of(cell, binding);
      if (!field.integer) {
        values.floats.push_back(label);
      } else if (label == std::trunc(label) && std::abs(label) < 1e15) {
        values.ids.push_back(label);
      } else {
        reject("expected a whole number, got {}", shown(cell));
      }
      break;
    }
    case ColumnRole::kWeight:
      values.floats.push_back(required_number_in(cell, decimal, "weight"));
      if (values.floats.back() < 0) reject("the weight {} is negative", shown(cell));
      break;
    case ColumnRole::kText:
      values.bytes.insert(values.bytes.end(), cell.begin(), cell.end());
      break;
    case ColumnRole::kIgnored:
      break;
  }
}

void BatchBuilder::add_numbers(const Field& field, std::string_view cell, char decimal) {
  const Column& column = *field.column;
  split_list(cell, column.list_separator, entries_);
  if (entries_.empty()) entries_.resize(column.width);
  if (std::ssize(entries_) != column.width) {
    reject("expected {} numbers, got {}", column.width, entries_.size());
  }
  for (const auto entry : entries_) {
    field.values->floats.push_back(scaled_number_in(entry, decimal, column));
  }
}

double BatchBuilder::label_of(std::string_view cell, Binding& binding) const {
  const char decimal = binding.layout->decimal;
  if (schema_.task == Task::kRegression) return required_number_in(cell, decimal, "label");
  if (cell.empty()) reject("the label is missing");
  const std::optional<double> number = parse_number(cell, decimal);
  if (zero_or_one_) {
    if (number == 1) return 1;
    if (number == 0 || number == -1) {
      // Beside 0, -1 more likely means "unknown" than "no". Neither line is the bad one, to skip.
      if (number == 0 ? binding.saw_minus_one_label : binding.saw_zero_label) {
        fail("the labels of {} mix 0 and -1; write all negatives alike", binding.source->name);
      }
      (number == 0 ? binding.saw_zero_label : binding.saw_minus_one_label) = true;
      return 0;
    }
    if (const auto truth = parse_bool(cell)) return *truth;
  }
  const auto found = classes_.find(number ? fmt::format("{}", *number + 0.0) : class_key(cell));
  if (found == classes_.end()) {
    reject("expected a label among {}, got {}; other labels need --classes or --task",
           listed(schema_.classes), shown(cell));
  }
  return found->second;
}

Feed BatchBuilder::finish() {
  Feed feed;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Type& type = inputs_[i].type;
    Values& values = values_[i];
    const bool ragged = type.kind == VarKind::kRagged;
    const Shape shape = ragged ? Shape{values.offsets.back()} : type.shape.with_rows(rows_);
    Tensor data = type.dtype == DType::kFloat32 ? take(values.floats, shape)
                  : type.dtype == DType::kInt64 ? take(values.ids, shape)
                                                : take(values.bytes, shape);
    feed[inputs_[i].name] =
        ragged ? Value::ragged(std::move(data), take(values.offsets, {rows_ + 1})) : Value(data);
    values.offsets.assign(1, 0);
  }
  rows_ = 0;
  return feed;
}

}  // namespace cleave::data
