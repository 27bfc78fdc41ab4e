#include "engine/data/packing.h"

#include <algorithm>
#include <array>

namespace cleave::data {
namespace {

// As many as keep their cells in the nearest cache.
constexpr size_t kLinesAtOnce = 32;
constexpr size_t kRowsAtOnce = 128;
constexpr size_t kMostNewColumns = 100;

class TextChunk final : public Chunk {
 public:
  // False if it is a bad line, whose message is then in `fault`.
  bool add(const SampleView& sample, bool is_checked, std::string& fault) {
    Row& row = rows_[tags.size()];
    try {
      if (!is_checked) check_text(sample.bytes);
      sample.tag.binding->layout->split(sample.bytes, row);
    } catch (const BadLine& error) {
      fault = error.what();
      return false;
    }
    cells_[tags.size()] = row.cells.data();
    tags.push_back(sample.tag);
    for (std::string& name : row.new_columns) {
      const bool is_known = std::ranges::find(new_columns, name) != new_columns.end();
      if (!is_known && new_columns.size() < kMostNewColumns) new_columns.push_back(std::move(name));
    }
    return true;
  }

  CellColumn column(int place, Arena& /*arena*/) override { return {cells_.data(), place}; }

  Names new_columns;

 private:
  std::vector<Row> rows_ = std::vector<Row>(kLinesAtOnce);
  std::array<const Cell*, kLinesAtOnce> cells_{};
};

}  // namespace

Parcel pack_text(const Parcel& samples, const RowEncoder& encoder) {
  Parcel packed;
  TextChunk lines;
  const auto encode = [&] {
    if (!lines.tags.empty()) encoder.encode(lines, packed);
    lines.tags.clear();
  };
  const bool is_all_text = is_utf8(samples.all_bytes());
  std::string fault;
  for (size_t place = 0; place < samples.size(); ++place) {
    SampleView sample = samples.at(place);
    if (sample.tag.form == SampleTag::kText) {
      if (lines.tags.size() == kLinesAtOnce ||
          (!lines.tags.empty() &&
           lines.tags[0].binding->likeness != sample.tag.binding->likeness)) {
        encode();
      }
      // Unless it starts with the rest of a letter that the line before it began.
      const auto starts_well = [&](size_t i) {
        return i == samples.size() || samples.at(i).bytes.empty() ||
               (samples.at(i).bytes[0] & 0xC0) != 0x80;
      };
      if (lines.add(sample, is_all_text && starts_well(place) && starts_well(place + 1), fault))
        continue;
      sample.bytes = fault;
      sample.tag.form = SampleTag::kFault;
    }
    encode();
    packed.add(sample);
  }
  encode();
  packed.new_columns = std::move(lines.new_columns);
  return packed;
}

class TableBatch::Rows final : public Chunk {
 public:
  explicit Rows(const TableBatch& batch) : batch_(batch) {
    for (size_t i = 0; i < kRowsAtOnce; ++i) rows_[i] = &cells_[i];
  }

  void move_to(int64_t first, int64_t count) {
    first_ = first;
    tags.clear();
    for (int64_t i = 0; i < count; ++i)
      tags.push_back({&batch_.binding_, batch_.number_ + first + i});
  }

  CellColumn column(int place, Arena& arena) override {
    batch_.cells_.read(place, first_, std::span(cells_).first(tags.size()), arena);
    return {rows_.data(), 0};
  }

  bool find_ids(size_t field, std::span<int64_t> ids) override {
    const std::vector<int64_t>& known = batch_.ids_[field];
    if (known.empty()) return false;
    batch_.cells_.look_up(batch_.binding_.places[field].cell, first_, known, ids);
    return true;
  }

 private:
  const TableBatch& batch_;
  int64_t first_ = 0;
  std::array<Cell, kRowsAtOnce> cells_;
  std::array<const Cell*, kRowsAtOnce> rows_{};
};

TableBatch::TableBatch(ArrowBatch batch, int64_t number, const Binding& binding,
                       const RowEncoder& encoder)
    : cells_(std::move(batch), binding.table_columns),
      number_(number),
      binding_(binding),
      encoder_(encoder),
      ids_(binding.places.size()) {
  Arena arena;
  for (size_t field = 0; field < ids_.size(); ++field) {
    const int place = binding.places[field].cell;
    if (place < 0 || !encoder.is_plain_category(field)) continue;
    arena.clear();
    ids_[field] = encoder.ids_of(field, cells_.dictionary(place, arena));
  }
}

Parcel TableBatch::pack(int64_t first, int64_t count) const {
  Parcel packed;
  Rows rows(*this);
  for (int64_t done = 0; done < count; done += kRowsAtOnce) {
    rows.move_to(first + done, std::min<int64_t>(kRowsAtOnce, count - done));
    encoder_.encode(rows, packed);
  }
  return packed;
}

}  // namespace cleave::data
