#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/text.h"

namespace cleave::data {

// One value of a column, which every format yields. It points into what it was read from.
//
// A format with no types yields text, which means what it spells: the text 2.50 and the double 2.5
// are the same number and the same category.
class Cell {
 public:
  enum Kind : uint8_t {
    kMissing,
    kInteger,
    kText,
    kBinary,    // bytes that are not text
    kUnsigned,  // 2^63 or more
    kFloat,
    kDouble,  // a duration too, in seconds
    kMoment,
    kList,
    kMap,      // keys and their weights, in turn
    kUnknown,  // of a type that has no meaning as a feature
  };

  Cell() = default;

  static Cell of_text(std::string_view text) { return {kText, text.data(), text.size()}; }
  static Cell of_bytes(std::string_view bytes) {
    return is_utf8(bytes) ? of_text(trim(bytes)) : Cell(kBinary, bytes.data(), bytes.size());
  }
  static Cell of_bool(bool truth) { return of_text(truth ? "true" : "false"); }
  static Cell of_integer(int64_t value) { return {kInteger, value}; }
  static Cell of_unsigned(uint64_t value) {
    return {value > INT64_MAX ? kUnsigned : kInteger, static_cast<int64_t>(value)};
  }
  static Cell of_float(float value) { return {kFloat, static_cast<double>(value)}; }
  static Cell of_double(double value) { return {kDouble, value}; }
  // Since 1970, in UTC.
  static Cell of_moment(int64_t seconds, uint32_t nanoseconds) {
    Cell cell(kMoment, seconds);
    cell.size_ = nanoseconds;
    return cell;
  }
  static Cell of_entries(Kind kind, std::span<const Cell> entries) {
    return {kind, entries.data(), entries.size()};
  }
  // Without a branch, since nulls cannot be predicted.
  [[nodiscard]] Cell or_missing(bool is_present) const {
    Cell cell = *this;
    cell.kind_ = static_cast<Kind>(kind_ * static_cast<int>(is_present));
    return cell;
  }
  static Cell unknown() { return {kUnknown, int64_t{0}}; }

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool has_entries() const { return kind_ == kList || kind_ == kMap; }
  [[nodiscard]] bool is_missing() const {
    return kind_ == kMissing || (kind_ == kText && size_ <= 4 && spells_missing(text()));
  }
  [[nodiscard]] bool is_empty() const { return has_entries() ? size_ == 0 : is_missing(); }

  // Each of these is for its own kinds.
  [[nodiscard]] std::string_view text() const {
    return {static_cast<const char*>(value_.data), size_};
  }
  [[nodiscard]] std::span<const Cell> entries() const {
    return {static_cast<const Cell*>(value_.data), size_};
  }
  [[nodiscard]] int64_t integer() const { return value_.integer; }
  [[nodiscard]] uint64_t bits() const { return std::bit_cast<uint64_t>(value_); }  // of any kind
  [[nodiscard]] double real() const { return value_.real; }
  [[nodiscard]] uint32_t nanoseconds() const { return size_; }

 private:
  Cell(Kind kind, const void* data, size_t size)
      : value_{.data = data}, size_(static_cast<uint32_t>(size)), kind_(kind) {}
  Cell(Kind kind, int64_t value) : value_{.integer = value}, kind_(kind) {}
  Cell(Kind kind, double value) : value_{.real = value}, kind_(value == value ? kind : kMissing) {}

  union {
    int64_t integer;
    const void* data;
    double real;
  } value_{};
  uint32_t size_ = 0;
  Kind kind_ = kMissing;
};

using Cells = std::vector<Cell>;

// One place of some rows.
struct CellColumn {
  const Cell* const* rows = nullptr;
  int place = 0;

  const Cell& operator[](size_t row) const { return rows[row][place]; }
};

// Holds the text and the entries of cells that have no other place, until it is cleared.
class Arena {
 public:
  std::string_view keep(std::string_view text);
  // A copy that points only into this arena.
  Cell keep(const Cell& cell);
  // Lists among the entries are flattened into it.
  Cell list(std::span<const Cell> entries);
  // From keys and values in turn. If the values are words, it is a list of key:value.
  Cell map(std::span<const Cell> pairs);
  std::span<Cell> allocate(size_t cells);

  [[nodiscard]] size_t bytes() const { return bytes_; }
  void clear() {
    if (bytes_ > 0) memory_.release();
    bytes_ = 0;
  }

 private:
  std::array<std::byte, 2048> first_;
  std::pmr::monotonic_buffer_resource memory_{first_.data(), first_.size()};
  size_t bytes_ = 0;
};

// Nothing if it is missing or no number. True is 1, and a duration is its seconds.
std::optional<double> number_of(const Cell& cell, char decimal = '.');
// As a person would write it. Text stays as it is.
std::string text_of(const Cell& cell);
inline std::string shown(const Cell& cell) { return shown(text_of(cell)); }

}  // namespace cleave::data
