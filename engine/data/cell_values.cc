#include "engine/data/cell_values.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/data/scaling.h"
#include "formats/category.h"
#include "formats/list.h"
#include "formats/version_1.h"

namespace cleave::data {
namespace {

constexpr double kLargest = std::numeric_limits<float>::max();

// Nothing if the cell is missing.
std::optional<double> number_in(const Cell& cell, char decimal, bool may_be_infinite = false) {
  if (const auto number = number_of(cell, decimal)) {
    if (std::isinf(*number) && may_be_infinite) return number;
    if (std::abs(*number) > kLargest) reject("{} is beyond the range of float32", shown(cell));
    return number;
  }
  if (cell.is_missing()) return std::nullopt;
  const char other = decimal == '.' ? ',' : '.';
  if (number_of(cell, other)) {
    reject(
        "expected a number, got {}; pass --decimal {} if that is its decimal mark, or else write "
        "it without the '{}'",
        shown(cell), other, other);
  }
  reject("expected a number, got {}", shown(cell));
}

Moment moment_in(const Cell& cell, char decimal, const Column& column) {
  const std::optional<Moment> moment = moment_of(cell, column.time_format, decimal);
  if (!moment) {
    const bool is_a_date =
        moment_of(cell, TimeFormat::kDayFirst) || moment_of(cell, TimeFormat::kMonthFirst);
    reject("{} {}", shown(cell),
           is_a_date ? "may not have its day and month in the order of the first dates; write "
                       "dates as in 2024-05-31"
                     : "is not a date or a time");
  }
  return *moment;
}

Cell part_of_time(const Cell& cell, char decimal, const Column& column) {
  if (is_missing_moment(cell)) return {};
  const Moment moment = moment_in(cell, decimal, column);
  return Cell::of_integer(column.part == Part::kHour ? moment.hour() : moment.weekday());
}

int64_t order_in(const Cell& cell, char decimal, const Column& column) {
  if (cell.is_missing()) reject("the time is missing");
  std::optional<double> time = number_of(cell, decimal);
  if (!time) {
    const Moment moment = moment_in(cell, decimal, column);
    time = seconds_of(moment.seconds, moment.nanoseconds);
  }
  const auto magnitude = std::bit_cast<int64_t>(std::abs(*time));
  return *time < 0 ? -magnitude : magnitude;
}

}  // namespace

double required_number_in(const Cell& cell, char decimal, std::string_view what) {
  const std::optional<double> number = number_in(cell, decimal);
  if (!number) reject("the {} is missing", what);
  return *number;
}

float scaled_number_in(const Cell& cell, char decimal, const Column& column) {
  const bool is_unscaled = !column.log && column.center == 0 && column.spread == 1;
  const bool is_ready = is_unscaled && cell.kind() == Cell::kFloat && std::isfinite(cell.real());
  const std::optional<double> number =
      is_ready ? cell.real() : number_in(cell, decimal, std::isfinite(column.limit));
  if (!number) return NAN;
  const double scaled =
      ((column.log ? signed_log(*number) : *number) - column.center) / column.spread;
  const double value = std::clamp(scaled, -column.limit, column.limit);
  if (std::abs(value) > kLargest) {
    reject("{} is beyond the range of float32 once it is scaled", shown(cell));
  }
  return static_cast<float>(value);
}

int64_t id_in(const Cell& cell, char decimal, const Column& column, uint64_t seed) {
  if (column.part == Part::kHour || column.part == Part::kWeekday) {
    return category_id(part_of_time(cell, decimal, column), seed);
  }
  if (column.part == Part::kOrder) return order_in(cell, decimal, column);
  if (cell.has_entries()) reject("expected one value, got a list; name it in --lists");
  if (cell.kind() == Cell::kUnknown) reject("its type cannot be read; name it in --ignore");
  if (column.hashed_as.empty()) {
    const std::optional<int64_t> id = integer_of(cell, decimal);
    if (!id) reject("expected an id, a whole number of at most 64 bits, got {}", shown(cell));
    return *id;
  }
  return (column.is_of_version_1 ? version_1::category_id : category_id)(cell, seed, decimal);
}

Cell list_in(const Cell& cell, char decimal, const Column& column, Arena& arena) {
  if (column.is_of_version_1) return version_1::as_list(cell, column.list_separators[0], arena);
  const Cell list = as_list(cell, column.list_separators, arena);
  if (column.part != Part::kWhole || list.kind() == Cell::kMap) return as_map(list, decimal, arena);
  if (column.padding.empty()) return list;
  return Cell::of_entries(Cell::kList, Padding(column.padding, decimal).strip(list.entries()));
}

}  // namespace cleave::data
