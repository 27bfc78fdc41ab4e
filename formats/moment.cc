#include "formats/moment.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>

namespace cleave::data {
namespace {

namespace chrono = std::chrono;

constexpr size_t kLongestMoment = 48;

// Takes the parts of a date or a time from the front of some text.
class Scanner {
 public:
  struct Number {
    int64_t value = 0;
    int digits = 0;  // 0 if there was none
  };

  explicit Scanner(std::string_view text) : rest_(text) {}

  [[nodiscard]] bool at_end() const { return rest_.empty(); }
  // One of these characters, or else 0.
  char take_any(std::string_view characters) {
    if (rest_.empty() || characters.find(rest_[0]) == kNone) return 0;
    return std::exchange(rest_, rest_.substr(1))[0];
  }
  void skip(std::string_view characters) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(characters), rest_.size()));
  }
  bool take_word(std::string_view word) {
    const bool found =
        std::ranges::equal(rest_.substr(0, word.size()), word, {}, [](char c) { return c | ' '; });
    if (found) rest_.remove_prefix(word.size());
    return found;
  }
  Number take_number(int most_digits = 9) {
    Number number;
    for (; number.digits < most_digits && !rest_.empty() && is_digit(rest_[0]); ++number.digits) {
      number.value = (10 * number.value) + (rest_[0] - '0');
      rest_.remove_prefix(1);
    }
    return number;
  }
  // After a point, in nanoseconds.
  int64_t take_fraction() {
    if (take_any(".,") == 0) return 0;
    auto [value, digits] = take_number();
    for (; digits < 9; ++digits) value *= 10;
    return value;
  }
  // The place from 1 of the name that is next, in full or by its first three letters; or else 0.
  int take_name(std::span<const std::string_view> names) {
    for (size_t i = 0; i < names.size() && !rest_.empty() && !is_digit(rest_[0]); ++i) {
      if (take_word(names[i]) || take_word(names[i].substr(0, 3))) return static_cast<int>(i) + 1;
    }
    return 0;
  }

 private:
  std::string_view rest_;
};

constexpr std::array<std::string_view, 12> kMonths{"january",   "february", "march",    "april",
                                                   "may",       "june",     "july",     "august",
                                                   "september", "october",  "november", "december"};
constexpr std::array<std::string_view, 7> kWeekdays{"monday", "tuesday",  "wednesday", "thursday",
                                                    "friday", "saturday", "sunday"};

std::optional<int64_t> seconds_of_date(int64_t year, int64_t month, int64_t day) {
  if (year > 9999 || month > 12 || day > 31) return std::nullopt;
  const chrono::year_month_day date =
      chrono::year(static_cast<int>(year)) / static_cast<int>(month) / static_cast<int>(day);
  if (!date.ok()) return std::nullopt;
  return chrono::sys_days(date).time_since_epoch().count() * kSecondsInADay;
}

std::optional<int64_t> take_date(Scanner& in, TimeFormat format) {
  if (in.take_name(kWeekdays) != 0) in.skip(", ");
  std::array<Scanner::Number, 3> parts;
  int named = -1;
  char divider = 0;
  for (int i = 0; i < 3; ++i) {
    if (i > 0) {
      const char found = in.take_any("-/., ");
      if (found == 0 || (named < 0 && i == 2 && found != divider)) return std::nullopt;
      divider = found;
      if (named >= 0) in.skip(" ");
    }
    const int month = i < 2 && named < 0 ? in.take_name(kMonths) : 0;
    if (month != 0) named = i;
    parts[i] = month != 0 ? Scanner::Number{month, 1} : in.take_number(4);
    if (parts[i].digits == 0) return std::nullopt;
  }
  const auto [first, second, last] = parts;
  if (named < 0 && (divider == ' ' || divider == ',')) return std::nullopt;
  if (first.digits == 4) return seconds_of_date(first.value, second.value, last.value);
  // Where points divide it, the year is in full: 10.2.13 is a version.
  const bool is_short = last.digits == 2 && (named >= 0 || divider == '/');
  if (last.digits != 4 && !is_short) return std::nullopt;
  const int64_t year = last.value + (!is_short ? 0 : last.value < 69 ? 2000 : 1900);
  const auto by_day = seconds_of_date(year, second.value, first.value);
  const auto by_month = seconds_of_date(year, first.value, second.value);
  if (named >= 0 || divider == '.') return named == 0 ? by_month : by_day;
  if (format == TimeFormat::kDayFirst) return by_day;
  if (format == TimeFormat::kMonthFirst) return by_month;
  return !by_day || !by_month || by_day == by_month ? std::max(by_day, by_month) : std::nullopt;
}

// In nanoseconds. After a date, the hour may stand alone.
std::optional<int64_t> take_time(Scanner& in, int least_parts) {
  std::array<int64_t, 3> clock{};
  int parts = 0;
  do {
    const Scanner::Number number = in.take_number(2);
    if (number.digits < (parts == 0 ? 1 : 2)) return std::nullopt;
    clock[parts++] = number.value;
  } while (parts < 3 && in.take_any(":") != 0);
  const int64_t fraction = parts == 3 ? in.take_fraction() : 0;
  in.skip(" ");
  if (const bool late = in.take_word("pm"); late || in.take_word("am")) {
    clock[0] = (clock[0] % 12) + (late ? 12 : 0);
  }
  if (parts < least_parts || clock[0] > 24 || clock[1] > 59 || clock[2] > 60) return std::nullopt;
  return (((clock[0] * 3600) + (clock[1] * 60) + clock[2]) * kNanosecondsInASecond) + fraction;
}

// The seconds by which it is ahead of UTC.
int64_t take_zone(Scanner& in) {
  in.skip(" ");
  if (!in.take_word("utc") && !in.take_word("gmt")) in.take_any("Zz");
  const char sign = in.take_any("+-");
  if (sign == 0) return 0;
  const int64_t hours = in.take_number(2).value;
  in.take_any(":");
  const int64_t seconds = (hours * 3600) + (in.take_number(2).value * 60);
  if (in.take_any(" ") != 0) in.take_word("utc");
  return sign == '-' ? -seconds : seconds;
}

std::optional<Moment> moment_of_digits(int64_t digits) {
  if (digits < 10'000'000 || digits >= 100'000'000'000'000) return std::nullopt;
  while (digits < 1'000'000'000'000) digits *= 100;
  const auto pair = [&](int64_t place) { return digits / place % 100; };
  const auto date = seconds_of_date(digits / 10'000'000'000, pair(100'000'000), pair(1'000'000));
  if (!date || pair(10'000) > 23 || pair(100) > 59 || pair(1) > 60) return std::nullopt;
  return Moment{*date + (pair(10'000) * 3600) + (pair(100) * 60) + pair(1)};
}

std::optional<Moment> moment_of_number(double number, TimeFormat format) {
  constexpr double kSpreadsheetDaysTo1970 = 25'569;
  if (std::abs(number) > 9e18) return std::nullopt;
  const auto whole = static_cast<int64_t>(number);
  if (format == TimeFormat::kDigits || format == TimeFormat::kShortDigits) {
    const int64_t century = format == TimeFormat::kShortDigits ? 2'000'000'000 : 0;
    if (const auto moment = moment_of_digits(whole + century)) return moment;
  } else if (format == TimeFormat::kDays && std::abs(number) < 1e6) {
    return Moment{std::llround((number - kSpreadsheetDaysTo1970) * kSecondsInADay)};
  }
  if (format > TimeFormat::kDayFirst && number < 1e8) return std::nullopt;
  int64_t in_a_second = 1;
  while (std::abs(number) >= 1e11 * static_cast<double>(in_a_second)) in_a_second *= 1000;
  return Moment::of_ticks(whole, in_a_second);
}

std::optional<double> parse_iso_duration(Scanner& in) {
  double nanoseconds = 0;
  bool has_time = false;
  bool has_part = false;
  while (!in.at_end()) {
    has_time |= in.take_any("T") != 0;
    const Scanner::Number count = in.take_number(12);
    const int64_t fraction = in.take_fraction();
    const char unit = in.take_any(has_time ? "HMS" : "D");
    if (count.digits == 0 || unit == 0) return std::nullopt;
    const int64_t seconds = unit == 'D'   ? kSecondsInADay
                            : unit == 'H' ? 3600
                            : unit == 'M' ? 60
                                          : 1;
    nanoseconds += ((static_cast<double>(count.value) * 1e9) + static_cast<double>(fraction)) *
                   static_cast<double>(seconds);
    has_part = true;
  }
  return has_part && has_time ? std::optional(nanoseconds / 1e9) : std::nullopt;
}

}  // namespace

Moment Moment::of_ticks(int64_t ticks, int64_t in_a_second) {
  const int64_t rest = ticks % in_a_second;
  const int64_t borrowed = rest < 0 ? 1 : 0;
  return {(ticks / in_a_second) - borrowed,
          static_cast<uint32_t>((rest + (borrowed * in_a_second)) *
                                (kNanosecondsInASecond / in_a_second))};
}

std::optional<Moment> parse_moment(std::string_view text, TimeFormat format) {
  if (text.size() > kLongestMoment) return std::nullopt;
  Scanner in(text);
  const std::optional<int64_t> date = take_date(in, format);
  if (date && in.at_end()) return Moment{*date};
  if (date) {
    in.skip(" T,_:");
  } else {
    in = Scanner(text);
  }
  const std::optional<int64_t> time = take_time(in, date ? 1 : 3);
  const int64_t zone = date ? take_zone(in) : 0;
  if (!time || !in.at_end()) return std::nullopt;
  Moment moment = Moment::of_ticks(*time, kNanosecondsInASecond);
  moment.seconds += date.value_or(0) - zone;
  moment.has_date = date.has_value();
  return moment;
}

std::optional<Moment> moment_of(const Cell& cell, TimeFormat format, char decimal) {
  if (cell.kind() == Cell::kMoment) return Moment{cell.integer(), cell.nanoseconds()};
  const bool is_text = cell.kind() == Cell::kText;
  if (const auto number = is_text ? parse_number(cell.text(), decimal) : number_of(cell)) {
    return moment_of_number(*number, format);
  }
  return is_text ? parse_moment(cell.text(), format) : std::nullopt;
}

bool is_missing_moment(const Cell& cell) {
  if (cell.kind() != Cell::kText) return cell.is_missing() || number_of(cell) == 0;
  return cell.is_missing() || cell.text() == "0" || cell.text() == "0.0" ||
         cell.text().starts_with("0000-00-00");
}

std::string to_string(const Moment& moment) {
  std::string text;
  if (moment.has_date) {
    constexpr int64_t kFurthestDay = 10'000'000;  // within the years that the calendar has
    if (std::abs(moment.day()) > kFurthestDay) return fmt::to_string(moment.seconds);
    const chrono::year_month_day date{chrono::sys_days(chrono::days(moment.day()))};
    text = fmt::format("{:04}-{:02}-{:02}", static_cast<int>(date.year()),
                       static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()));
    if (moment.second_of_day() == 0 && moment.nanoseconds == 0) return text;
    text += ' ';
  }
  const int64_t second = moment.second_of_day();
  text += fmt::format("{:02}:{:02}:{:02}", moment.hour(), second / 60 % 60, second % 60);
  if (moment.nanoseconds == 0) return text;
  text += fmt::format(".{:09}", moment.nanoseconds);
  return text.erase(text.find_last_not_of('0') + 1);
}

std::optional<double> parse_duration(std::string_view text) {
  Scanner in(text);
  const double sign = in.take_any("-") != 0 ? -1 : 1;
  if (in.take_any("P") != 0) {
    const std::optional<double> seconds = parse_iso_duration(in);
    return seconds ? std::optional(sign * *seconds) : std::nullopt;
  }
  const Scanner::Number days = in.take_number();
  if (days.digits == 0 || !in.take_word(" days")) return std::nullopt;
  in.skip(" +");
  const std::optional<int64_t> time = in.at_end() ? 0 : take_time(in, 3);
  if (!time || !in.at_end()) return std::nullopt;
  const Moment rest = Moment::of_ticks(*time, kNanosecondsInASecond);
  const int64_t whole_days = (sign < 0 ? -days.value : days.value) * kSecondsInADay;
  return seconds_of(whole_days + rest.seconds, rest.nanoseconds);
}

}  // namespace cleave::data
