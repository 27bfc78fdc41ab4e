#include "engine/data/raw_rows.h"

#include <algorithm>
#include <array>

#include "engine/data/packing.h"

namespace cleave::data {
namespace {

// Stands for a cell that was not given, which differs from one that was given as missing.
const Cell kNotGiven = Cell::unknown();

bool is_given(const Cell& cell) { return cell.kind() != kNotGiven.kind(); }

Names column_names_of(const Schema& schema) {
  Names names;
  for (const Column& column : schema.columns) names.push_back(column.name);
  return names;
}

// Whoever sends rows to a trained model cannot change the options that it was trained with.
std::string without_options(std::string_view fault) {
  constexpr std::string_view kOrElse = "or else ";
  const size_t option = fault.rfind(" --");
  const size_t advice = fault.rfind("; ", option);
  if (option == kNone || advice == kNone) return std::string(fault);
  const std::string_view rest = fault.substr(advice + 2);
  if (!rest.starts_with("name it in --") && !rest.starts_with("pass --") &&
      !rest.starts_with("if it is meant, pass --")) {
    return std::string(fault);
  }
  const size_t other = rest.find(kOrElse);
  if (other == kNone) return std::string(fault.substr(0, advice));
  return fmt::format("{}; {}", fault.substr(0, advice), rest.substr(other + kOrElse.size()));
}

void add_to_batch(const Parcel& samples, BatchBuilder& builder) {
  for (size_t i = 0; i < samples.size(); ++i) {
    const auto [bytes, tag] = samples.at(i);
    if (tag.form == SampleTag::kFault)
      reject("row {}, {}", int64_t{tag.line}, without_options(bytes));
    builder.add(bytes);
  }
}

int64_t size_of_cell(const Cell& cell) {
  if (cell.kind() == Cell::kText || cell.kind() == Cell::kBinary) return std::ssize(cell.text());
  if (!cell.has_entries()) return 0;
  int64_t size = 0;
  for (const Cell& entry : cell.entries()) size += 1 + size_of_cell(entry);
  return size;
}

bool holds_lists(const Column& column) {
  return column.role == ColumnRole::kList || column.role == ColumnRole::kNumberList;
}

int64_t entries_in(const Cell& cell, const Column& column) {
  if (cell.has_entries()) return std::ssize(cell.entries());
  if (cell.kind() != Cell::kText) return 0;
  const std::string_view separators = column.list_separators;
  // A list in brackets has commas or spaces, whatever its column has.
  const bool has_brackets = cell.text().find_first_of("[({") == 0;
  int64_t count = 1;
  char before = ',';
  for (const char c : cell.text()) {
    const bool is_mark = separators.find(c) != kNone || (has_brackets && (c == ',' || c == ' '));
    if (is_mark && (c != ' ' || before != ',')) ++count;
    before = c;
  }
  return count;
}

// So that a number with a point still reads as one where the decimal mark is a comma.
Cell with_decimal_comma(const Cell& cell, Arena& arena) {
  if (cell.has_entries()) {
    Cells entries;
    for (const Cell& entry : cell.entries()) entries.push_back(with_decimal_comma(entry, arena));
    return cell.kind() == Cell::kMap ? arena.map(entries) : arena.list(entries);
  }
  if (cell.kind() != Cell::kText || cell.text().find('.') == kNone || !parse_number(cell.text()))
    return cell;
  std::string text(cell.text());
  std::ranges::replace(text, '.', ',');
  return Cell::of_text(arena.keep(text));
}

}  // namespace

RowFormat::RowFormat(Schema schema, const Program& program)
    : schema_(std::move(schema)),
      inputs_(fit_to(program, schema_.inputs(false))),
      encoder_(inputs_),
      layout_(json_layout_of(column_names_of(schema_), expected_of(schema_, inputs_).lists)),
      binding_(source_, layout_, inputs_),
      numbers_(layout_->columns.size(), -1) {
  binding_.decimal = schema_.dialect.decimal;
  auto place = binding_.places.begin();
  for (const Input& input : inputs_) {
    for (const Column& column : input.columns) {
      const int cell = (place++)->cell;
      if (numbers_.at(cell) >= 0) continue;
      numbers_[cell] = std::ssize(columns_);
      columns_.push_back(&column);
      places_.push_back(cell);
    }
  }
}

Feed RowFormat::batch_of(const Source& table) const {
  const Binding binding(table, nullptr, inputs_);
  const auto batches = table.open_table(binding.table_columns, {.is_pass = true});
  BatchBuilder builder(inputs_);
  for (int64_t rows = 0; std::optional<ArrowBatch> next = batches->next();) {
    const TableBatch batch(std::move(*next), rows + 1, binding, encoder_);
    add_to_batch(batch.pack(0, batch.rows()), builder);
    rows += batch.rows();
  }
  return builder.finish();
}

// As many rows as keep their cells in the nearest cache.
class RawRows::Piece final : public Chunk {
 public:
  static constexpr int64_t kMostRows = 32;

  explicit Piece(const RawRows& all) : all_(all) {}

  void move_to(int64_t first) {
    tags.clear();
    for (int64_t row = first; row < std::min(first + kMostRows, all_.size_); ++row) {
      rows_[row - first] = all_.cells_.data() + (row * all_.format_.places_.size());
      tags.push_back({&all_.format_.binding_, row + 1});
    }
  }

  CellColumn column(int place, Arena& /*arena*/) override {
    return {rows_.data(), all_.format_.numbers_[place]};
  }

 private:
  const RawRows& all_;
  std::array<const Cell*, kMostRows> rows_{};
};

RawRows::RawRows(const RowFormat& format) : format_(format) {
  open_.cells.assign(format.numbers_.size(), kNotGiven);
}

int RawRows::place_of(std::string_view column) {
  const int place = format_.layout_->place_of(column, previous_, open_);
  if (place >= 0) previous_ = place;
  return place;
}

void RawRows::set(std::string_view column, const Cell& cell) {
  const int place = place_of(column);
  set(place, cell);
  if (place < 0 && cell.kind() == Cell::kMissing) open_.new_columns.pop_back();
}

void RawRows::set_json(const simdjson::dom::object& object) {
  format_.layout_->read_into(object, open_);
}

void RawRows::set_json(std::string_view text) { format_.layout_->read_into(text, open_); }

void RawRows::end_row() {
  ++size_;
  take_open_row(cells_);
}

void RawRows::end_shared() {
  shared_.clear();
  take_open_row(shared_);
}

void RawRows::take_open_row(Cells& cells) {
  const size_t first = cells.size();
  cells.resize(first + format_.places_.size());
  for (size_t i = 0; i < format_.places_.size(); ++i)
    cells[first + i] = std::exchange(open_.cells[format_.places_[i]], kNotGiven);
  for (size_t i = 0; format_.binding_.decimal == ',' && i < format_.places_.size(); ++i) {
    Cell& cell = cells[first + i];
    // A list that is given as text finds its own decimal mark.
    if (cell.has_entries() || !holds_lists(*format_.columns_[i]))
      cell = with_decimal_comma(cell, open_.arena);
  }
  if (stranger_.empty() && !open_.new_columns.empty()) {
    const std::string row = &cells == &shared_ ? "every row" : fmt::format("row {}", size_);
    stranger_ = fmt::format("{} has the unknown column {}", row, shown(open_.new_columns[0]));
  }
  open_.new_columns.clear();
  previous_ = -1;
}

int64_t RawRows::shared_size() const {
  int64_t size = 0;
  for (const Cell& cell : shared_) size += size_of_cell(cell);
  return size;
}

int64_t RawRows::list_entries() const {
  const size_t width = format_.places_.size();
  int64_t count = 0;
  for (size_t number = 0; number < width; ++number) {
    const Column& column = *format_.columns_[number];
    if (!holds_lists(column)) continue;
    const int64_t shared = shared_.empty() ? 0 : entries_in(shared_[number], column);
    for (size_t i = number; i < cells_.size(); i += width)
      count += is_given(cells_[i]) ? entries_in(cells_[i], column) : shared;
  }
  return count;
}

// A column too many, or one too few, is harmless. Both at once are likely a misspelling.
void RawRows::fill_gaps() {
  const size_t width = format_.places_.size();
  for (size_t number = 0; number < width; ++number) {
    const bool is_shared = !shared_.empty() && is_given(shared_[number]);
    bool is_anywhere = is_shared;
    for (size_t i = number; i < cells_.size(); i += width) {
      if (is_given(cells_[i])) {
        is_anywhere = true;
      } else {
        cells_[i] = is_shared ? shared_[number] : Cell();
      }
    }
    const Column& column = *format_.columns_[number];
    if (!is_anywhere && !stranger_.empty() && !column.is_optional && size_ > 0) {
      reject("{}, and no row has the column {}; if that is missing, give it as null", stranger_,
             shown(column.name));
    }
  }
}

Feed RawRows::batch() {
  fill_gaps();
  Piece piece(*this);
  Parcel samples;
  for (int64_t first = 0; first < size_; first += Piece::kMostRows) {
    piece.move_to(first);
    format_.encoder_.encode(piece, samples);
  }
  BatchBuilder builder(format_.inputs_);
  add_to_batch(samples, builder);
  return builder.finish();
}

}  // namespace cleave::data
