#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "formats/cell.h"

// Dates, times and durations.
namespace cleave::data {

inline constexpr int64_t kSecondsInADay = 86'400;
inline constexpr int64_t kNanosecondsInASecond = 1'000'000'000;

// In UTC if it came with a time zone, and otherwise as the clock showed it.
struct Moment {
  int64_t seconds = 0;  // since 1970 or, with no date, since midnight
  uint32_t nanoseconds = 0;
  bool has_date = true;

  // So many parts of a second.
  static Moment of_ticks(int64_t ticks, int64_t in_a_second);

  [[nodiscard]] int64_t second_of_day() const {
    return ((seconds % kSecondsInADay) + kSecondsInADay) % kSecondsInADay;
  }
  [[nodiscard]] int64_t day() const { return (seconds - second_of_day()) / kSecondsInADay; }
  [[nodiscard]] int hour() const { return static_cast<int>(second_of_day() / 3600); }
  // Monday is 0.
  [[nodiscard]] int weekday() const { return static_cast<int>((((day() + 3) % 7) + 7) % 7); }
};

// How a column writes what one cell leaves open.
enum class TimeFormat : uint8_t {
  kUsual,        // a number is Unix time, in seconds down to nanoseconds, and 5/1/2024 is refused
  kMonthFirst,   // 5/1/2024 is in May
  kDayFirst,     // 5/1/2024 is in January
  kDigits,       // 20240501, perhaps with hours, minutes and seconds
  kShortDigits,  // 24050113, with the hour
  kDays,         // as spreadsheets count them
};

std::optional<Moment> parse_moment(std::string_view text, TimeFormat format = TimeFormat::kUsual);
std::optional<Moment> moment_of(const Cell& cell, TimeFormat format, char decimal = '.');
// What databases write for a time that is not known: 0, or 0000-00-00.
bool is_missing_moment(const Cell& cell);
// As in 2024-05-01 13:00:02.5, without the parts at its end that are 0.
std::string to_string(const Moment& moment);

inline double seconds_of(int64_t seconds, int64_t nanoseconds) {
  return ((static_cast<double>(seconds) * 1e9) + static_cast<double>(nanoseconds)) / 1e9;
}
// The seconds of "0 days 00:00:05.5", as pandas writes it, or of ISO 8601's "PT5.5S".
std::optional<double> parse_duration(std::string_view text);

}  // namespace cleave::data
