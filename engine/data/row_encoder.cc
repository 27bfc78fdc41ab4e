#include "engine/data/row_encoder.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "engine/data/cell_values.h"
#include "formats/category.h"
#include "formats/list.h"
#include "formats/version_1.h"

namespace cleave::data {
namespace {

constexpr size_t kSmallCounts = 1000;
constexpr size_t kMissingCount = kSmallCounts;

// Most numbers in logs are a few digits, or missing. Which of those they are cannot be predicted,
// so this has no branch for it. Any other cell gives more than kMissingCount.
inline size_t small_count_in(const Cell& cell) {
  if (cell.kind() != Cell::kText) {
    const auto is_missing = static_cast<size_t>(cell.kind() == Cell::kMissing);
    const auto count = static_cast<size_t>(cell.bits()) * (1 - is_missing);
    const bool is_small = cell.kind() <= Cell::kInteger && count < kSmallCounts;
    return is_small ? count + (is_missing * kMissingCount) : SIZE_MAX;
  }
  const size_t size = cell.text().size();
  const char* text =
      std::array{"0", std::to_address(cell.text().begin())}[static_cast<size_t>(size > 0)];
  const auto digit = [&](size_t from_end) -> size_t {
    return text[size - std::min(size, from_end)] - '0';
  };
  if (size > 3 || std::max({digit(1), digit(2), digit(3)}) > 9) return SIZE_MAX;
  return digit(1) + (10 * digit(2) * static_cast<size_t>(size > 1)) +
         (100 * digit(3) * static_cast<size_t>(size > 2)) +
         (kMissingCount * static_cast<size_t>(size == 0));
}

std::vector<float> scaled_counts_of(const Column& column) {
  std::vector<float> scaled(kSmallCounts + 1);
  try {
    for (size_t i = 0; i < kSmallCounts; ++i) {
      scaled[i] = scaled_number_in(Cell::of_unsigned(i), '.', column);
    }
  } catch (const BadLine&) {
    return {};
  }
  if (column.is_required) scaled.pop_back();
  return scaled;
}

std::map<std::string, int, std::less<>> places_of(const Names& classes) {
  std::map<std::string, int, std::less<>> places;
  for (int i = 0; i < std::ssize(classes); ++i) {
    if (!places.emplace(class_key(classes[i]), i).second) {
      fail("the class {} is listed twice", shown(classes[i]));
    }
  }
  return places;
}

std::string place_of_fault(const Binding& binding, const Binding::Place& place,
                           const Column& column) {
  const Layout* layout = binding.layout.get();
  if (place.column < 0) return "column " + column.name;
  const std::string& name =
      (layout != nullptr ? layout->columns : binding.source->table_columns)[place.column];
  if (layout != nullptr && layout->is_open()) {
    return (layout->format == "slot" ? "slot " : "column ") + name;
  }
  const std::string number = std::to_string(place.column + 1);
  return name == number ? "column " + number : fmt::format("column {} ({})", number, name);
}

}  // namespace

// One chunk that is being packed.
class RowEncoder::Work {
 public:
  Work(const RowEncoder& encoder, Chunk& chunk)
      : encoder_(encoder),
        chunk_(chunk),
        rows_(chunk.tags.size()),
        stride_(encoder.fixed_bytes_),
        decimal_(chunk.tags[0].binding->decimal),
        fixed_(rows_ * stride_, '\0'),
        gaps_(rows_),
        ids_(rows_) {}

  void take(size_t number) {
    const Field& field = encoder_.fields_[number];
    if (field.is_plain_category && chunk_.find_ids(number, ids_)) {
      store_ids(field);
      return;
    }
    const CellColumn cells = column_of(number);
    if (field.is_ragged) {
      for (size_t row = 0; row < rows_; ++row) ragged_.emplace_back(number, cells[row]);
    } else if (field.is_plain_category && category_ids(cells, field.seed, decimal_, ids_)) {
      store_ids(field);
    } else {
      const std::span<const float> counts = field.scaled_counts;
      for (size_t row = 0; row < rows_; ++row) {
        const size_t count = small_count_in(cells[row]);
        if (count < counts.size()) {
          store(at(row, field), counts[count]);
          gaps_[row] |= field.gap * static_cast<size_t>(count == kMissingCount);
        } else {
          guarded(row, number, [&] { take_dense(number, cells[row], row); });
        }
      }
    }
  }

  void finish(Parcel& parcel) {
    for (size_t row = 0; row < rows_; ++row) {
      store(&fixed_[row * stride_], gaps_[row]);
      parcel.append({&fixed_[row * stride_], stride_});
      for (size_t i = row; i < ragged_.size(); i += rows_) {
        const auto& [number, cell] = ragged_[i];
        guarded(row, number, [&] { append_ragged(encoder_.fields_[number], cell, parcel); });
      }
      const SampleTag tag = chunk_.tags[row];
      const auto fault = faults_.find(row);
      if (fault != faults_.end()) {
        parcel.drop_sample();
        parcel.append(fault->second);
      }
      const auto form = fault == faults_.end() ? SampleTag::kPacked : SampleTag::kFault;
      parcel.end_sample({tag.binding, tag.line, form, tag.ends_batch});
    }
  }

 private:
  char* at(size_t row, const Field& field) { return &fixed_[(row * stride_) + field.offset]; }

  CellColumn column_of(size_t number) {
    const int place = chunk_.tags[0].binding->places[number].cell;
    if (place >= 0) return chunk_.column(place, arena_);
    constants_.clear();
    for (const SampleTag& tag : chunk_.tags)
      constants_.push_back(&tag.binding->places[number].constant);
    return {constants_.data(), 0};
  }

  void store_ids(const Field& field) {
    char* place = at(0, field);
    for (const size_t stride = stride_; const int64_t id : ids_)
      store(std::exchange(place, place + stride), id);
  }

  // A row's first fault is the one that is told.
  template <typename Call>
  void guarded(size_t row, size_t number, const Call& call) {
    try {
      call();
    } catch (const BadLine& error) {
      const Binding& binding = *chunk_.tags[row].binding;
      const Column& column = *encoder_.fields_[number].column;
      faults_.try_emplace(
          row, fmt::format("{}: {}", place_of_fault(binding, binding.places[number], column),
                           error.what()));
    }
  }

  void take_dense(size_t number, const Cell& cell, size_t row) {
    const Field& field = encoder_.fields_[number];
    const Column& column = *field.column;
    if (column.role == ColumnRole::kNumeric) {
      take_numbers(field, cell, row);
    } else if (column.role == ColumnRole::kCategorical) {
      store(at(row, field), id_in(cell, decimal_, column, field.seed));
    } else if (column.role == ColumnRole::kWeight) {
      if (cell.is_missing() && !column.weighs.empty() && lacks_label_before(number, row)) return;
      const double weight = required_number_in(cell, decimal_, "weight");
      if (weight < 0) reject("the weight {} is negative", shown(cell));
      store(at(row, field), static_cast<float>(weight));
    } else if (column.part == Part::kKnown) {
      store(at(row, field), cell.is_missing() ? 0.F : 1.F);
    } else if (column.label_number == 0 || !cell.is_missing()) {
      const double label = encoder_.label_of(number, cell, *chunk_.tags[row].binding);
      if (!field.is_integer) {
        store(at(row, field), static_cast<float>(label));
      } else if (label == std::trunc(label) && std::abs(label) < 1e15) {
        store(at(row, field), static_cast<int64_t>(label));
      } else {
        reject("expected a whole number, got {}", shown(cell));
      }
    }
  }

  // A label's own weight comes after the field that tells whether the label is known.
  bool lacks_label_before(size_t weight, size_t row) {
    if (weight == 0) return false;
    const Field& known = encoder_.fields_[weight - 1];
    return known.column->part == Part::kKnown && load<float>(at(row, known)) == 0;
  }

  void take_numbers(const Field& field, const Cell& cell, size_t row) {
    const Column& column = *field.column;
    const bool is_list = column.width > 1 || cell.has_entries() ||
                         (cell.kind() == Cell::kText && cell.text().starts_with('['));
    const char decimal = is_list ? decimal_within(cell, decimal_) : decimal_;
    const std::span<const Cell> entries =
        is_list ? list_in(cell, decimal, column, arena_).entries() : std::span(&cell, 1);
    if (!entries.empty() && std::ssize(entries) != column.width) {
      reject("expected {} numbers, got {}", column.width, entries.size());
    }
    for (int i = 0; i < column.width; ++i) {
      const float number = entries.empty() ? NAN : scaled_number_in(entries[i], decimal, column);
      if (!std::isnan(number)) {
        store(at(row, field) + (i * sizeof(float)), number);
      } else if (column.is_required) {
        reject("it is a label or a weight, and is missing");
      } else {
        gaps_[row] |= field.gap;
      }
    }
  }

  void append_ragged(const Field& field, const Cell& cell, Parcel& parcel) {
    const size_t before = parcel.all_bytes().size();
    if (field.column->role == ColumnRole::kText) {
      parcel.append(text_of(cell));
    } else {
      append_list(field, cell, parcel);
    }
    char* size = parcel.sample_start() + field.offset;
    store<uint64_t>(size, load<uint64_t>(size) + parcel.all_bytes().size() - before);
  }

  void append_list(const Field& field, const Cell& cell, Parcel& parcel) {
    const Column& column = *field.column;
    const char decimal = decimal_within(cell, decimal_);
    const Cell list = list_in(cell, decimal, column, arena_);
    const auto append = [&](auto value) {
      parcel.append({reinterpret_cast<const char*>(&value), sizeof(value)});
    };
    const bool is_map = list.kind() == Cell::kMap;
    const std::span<const Cell> entries = list.entries();
    const bool keeps_missing =
        column.is_of_version_1 ||
        (!is_map && (column.keeps_missing_entries || column.role == ColumnRole::kNumberList));
    for (size_t i = 0; i < entries.size(); i += is_map ? 2 : 1) {
      const bool is_blank = entries[i].kind() == Cell::kText && entries[i].text().empty();
      if (is_blank || (!keeps_missing && entries[i].is_missing())) continue;
      if (column.role == ColumnRole::kList) {
        append(id_in(entries[i], decimal, column, field.seed));
        continue;
      }
      if (column.role == ColumnRole::kTextList) {
        parcel.append(text_of(entries[i]) + '\0');
        continue;
      }
      // A key with no weight counts once.
      const Cell value = !is_map                       ? entries[i]
                         : entries[i + 1].is_missing() ? Cell::of_integer(1)
                                                       : entries[i + 1];
      const float number = scaled_number_in(value, decimal, column);
      if (std::isnan(number)) reject("the value is missing");
      append(number);
    }
  }

  const RowEncoder& encoder_;
  Chunk& chunk_;
  size_t rows_;
  size_t stride_;
  char decimal_;
  std::string fixed_;  // that part of each row
  std::vector<Packing::Gaps> gaps_;
  std::vector<int64_t> ids_;
  std::vector<std::pair<size_t, Cell>> ragged_;  // each ragged field's cells in turn
  std::vector<const Cell*> constants_;
  std::map<size_t, std::string> faults_;
  Arena arena_;
};

RowEncoder::RowEncoder(const std::vector<Input>& inputs) {
  const Packing packing(inputs);
  fixed_bytes_ = packing.offsets.back();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Type& type = inputs[i].type;
    const bool is_ragged = type.kind == VarKind::kRagged;
    size_t offset = packing.offsets[i];
    for (const Column& column : inputs[i].columns) {
      const bool is_numeric = column.role == ColumnRole::kNumeric;
      fields_.push_back({.column = &column,
                         .offset = offset,
                         .seed = (column.is_of_version_1 ? version_1::column_seed
                                                         : column_seed)(column.hashed_as),
                         .gap = Packing::gap_in(i),
                         .is_integer = type.dtype == DType::kInt64,
                         .is_ragged = is_ragged,
                         .is_plain_category =
                             column.role == ColumnRole::kCategorical && !column.hashed_as.empty() &&
                             column.part == Part::kWhole && !column.is_of_version_1,
                         .classes = places_of(column.classes),
                         .is_zero_or_one = column.classes == Names{"0", "1"}});
      if (is_numeric && column.width == 1) fields_.back().scaled_counts = scaled_counts_of(column);
      if (!is_ragged) offset += size_of(type.dtype) * (is_numeric ? column.width : 1);
    }
    if (!is_ragged && offset != packing.offsets[i + 1]) {
      fail("input '{}' is {}, which its columns do not fill", inputs[i].name, to_string(type));
    }
  }
}

void RowEncoder::encode(Chunk& chunk, Parcel& parcel) const {
  Work work(*this, chunk);
  for (size_t field = 0; field < fields_.size(); ++field) work.take(field);
  work.finish(parcel);
}

std::vector<int64_t> RowEncoder::ids_of(size_t field, std::span<const Cell> values) const {
  std::vector<const Cell*> rows;
  rows.reserve(values.size());
  for (const Cell& value : values) rows.push_back(&value);
  std::vector<int64_t> ids(values.size());
  if (!category_ids({rows.data(), 0}, fields_[field].seed, '.', ids)) ids.clear();
  return ids;
}

double RowEncoder::label_of(size_t field_number, const Cell& cell, const Binding& binding) const {
  const Field& field = fields_[field_number];
  const Column& column = *field.column;
  if (column.task == Task::kRegression) {
    const double label = required_number_in(cell, binding.decimal, "label");
    if (std::abs(label - column.center) > column.limit * column.spread) {
      reject(
          "the label {} lies more than {:.0f} deviations from the mean, and would undo what the "
          "model has learnt; if it is meant, pass --scaling {}=standard",
          shown(cell), column.limit, column.name);
    }
    return label;
  }
  if (field.is_zero_or_one) {
    const size_t count = small_count_in(cell);
    const std::optional<double> number =
        count < kSmallCounts ? count : number_of(cell, binding.decimal);
    if (number == 1) return 1;
    if (number == 0 || number == -1) {
      // Beside 0, -1 more likely means "unknown" than "no". Neither line is the bad one, to skip.
      std::atomic<unsigned>& seen = binding.negatives_seen[field_number];
      const unsigned bit = number == 0 ? 1 : 2;
      if ((seen & bit) == 0) seen |= bit;
      if (seen == 3) {
        fail("the labels of {} mix 0 and -1; write all negatives alike", binding.source->name);
      }
      return 0;
    }
  }
  const std::string key = class_key(cell, binding.decimal);
  if (key.empty()) reject("the label is missing");
  const auto found = field.classes.find(key);
  if (found == field.classes.end()) {
    reject("expected a label among {}, got {}; other labels need --classes or --task",
           listed(column.classes), shown(cell));
  }
  return found->second;
}

}  // namespace cleave::data
