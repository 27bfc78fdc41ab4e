#include "engine/data/column_uses.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "engine/data/name_hints.h"
#include "engine/data/scaling.h"
#include "formats/text.h"

namespace cleave::data {
namespace {

// Fewer show nothing of how values repeat, or of how they lie.
constexpr int64_t kRowsThatTell = 100;
constexpr size_t kValuesThatShowAmounts = 30;

// From 1995 to 2040.
bool is_recent(const std::optional<Moment>& moment) {
  return moment && moment->seconds > 788'000'000 && moment->seconds < 2'210'000'000;
}

bool is_an_index(const Profile& profile) {
  return column_key(profile.name()).starts_with("unnamed") && !profile.repeats;
}

// As 7, 8, 9 and e7, e8, e9 do. The count may fall back where another file or partition begins.
bool counts_up(const Profile& profile) {
  int64_t rises = 0;
  std::optional<int64_t> before;
  for (const Cell& cell : profile.column->cells) {
    if (cell.is_empty()) continue;
    const std::string text(text_of(cell));
    const size_t first = text.find_first_not_of('0', text.find_last_not_of(kDigits) + 1);
    const std::optional<int64_t> number = parse_integer(text.substr(std::min(first, text.size())));
    rises += static_cast<int>(number && before && *number > *before);
    before = number;
  }
  return 10 * rises >= 9 * profile.cells;
}

// Logs are mostly in the order of time, and a coarse time is a whole number of minutes.
bool are_spaced_as_times(const std::vector<double>& values) {
  int64_t rises = 0;
  int64_t falls = 0;
  for (size_t i = 1; i < values.size(); ++i) {
    rises += static_cast<int>(values[i] > values[i - 1]);
    falls += static_cast<int>(values[i] < values[i - 1]);
  }
  const auto is_round = [](double x) { return x == 0 || std::fmod(x, 60) == 0; };
  return 10 * std::min(rises, falls) < rises + falls || std::ranges::all_of(values, is_round);
}

// Where no day beyond 12 shows which comes first, the dates more likely lie close together.
TimeFormat order_of_dates(const Profile& profile) {
  // None unless all are dates in that format.
  const auto seconds_in = [&](TimeFormat format) -> Ints {
    Ints seconds;
    for (const Cell& cell : profile.column->cells) {
      if (cell.kind() != Cell::kText || is_missing_moment(cell)) continue;
      const std::optional<Moment> moment = parse_moment(cell.text(), format);
      if (!moment) return {};
      seconds.push_back(moment->seconds);
    }
    return seconds;
  };
  const auto span_of = [](const Ints& seconds) {
    return seconds.empty() ? INT64_MAX : std::ranges::max(seconds) - std::ranges::min(seconds);
  };
  const Ints by_month = seconds_in(TimeFormat::kMonthFirst);
  const Ints by_day = seconds_in(TimeFormat::kDayFirst);
  // Dates in both orders could pass one by one, so they are held to one order, and fail.
  const bool are_mixed =
      by_day.empty() && by_month.empty() && !seconds_in(TimeFormat::kUsual).empty();
  if (by_day == by_month && !are_mixed) return TimeFormat::kUsual;
  return span_of(by_day) < span_of(by_month) ? TimeFormat::kDayFirst : TimeFormat::kMonthFirst;
}

}  // namespace

ColumnUses::ColumnUses(const Profile& profile, Options options)
    : profile_(profile), sample_(*profile.sample), options_(std::move(options)) {
  if (sample_.is_criteo && options_.scaling == "auto") options_.scaling = "log";
}

Column ColumnUses::as(ColumnRole role) const {
  const std::string bare(name_and_type(profile_.name()).first);
  Column column{.name = profile_.name(),
                .role = role,
                .is_optional = profile_.column->is_optional,
                .has_gaps = profile_.cells < sample_.rows() || !sample_.has_all_rows,
                .hashed_as = options_.hashed_as.value_or(bare)};
  for (const char separator : {';', ',', '|'}) {
    if (profile_.with(separator) > 0) column.list_separators = {separator};
  }
  if (!options_.list_separator.empty()) column.list_separators = options_.list_separator;
  return column;
}

Uses ColumnUses::ignored(std::string reason) const {
  return {{.name = profile_.name(), .reason = std::move(reason)}};
}

Column ColumnUses::whole(ColumnRole role) const {
  Column column = as(role);
  if (role == ColumnRole::kCategorical) return column;
  std::vector<double> numbers = profile_.present_values();
  const bool is_list = role == ColumnRole::kList || role == ColumnRole::kNumberList;
  const bool may_be_vector = role == ColumnRole::kNumeric &&
                             2 * profile_.numbers < profile_.cells &&
                             (profile_.lists > 0 || !options_.list_separator.empty());
  if (is_list || may_be_vector) {
    const ListProfile& list = list_profile();
    column.list_separators = list.separators;
    column.keeps_missing_entries = role == ColumnRole::kList;
    if (may_be_vector)
      column.width =
          static_cast<int>(std::max<size_t>(list.length > 0 ? list.length : list.longest, 1));
    if (list.has_weights && is_list)
      column.part = role == ColumnRole::kList ? Part::kKeys : Part::kWeights;
    numbers = list.numbers;
  }
  if (role != ColumnRole::kList) choose_scaling(column, std::move(numbers), options_.scaling);
  return column;
}

Column ColumnUses::as_order() const {
  return {.name = profile_.name(),
          .role = ColumnRole::kCategorical,
          .part = Part::kOrder,
          .time_format = profile_.dates > 0 ? order_of_dates(profile_) : TimeFormat::kUsual};
}

Uses ColumnUses::given(ColumnRole role) const {
  if (role == ColumnRole::kIgnored) return ignored("");
  return role == ColumnRole::kList ? of_lists(true) : Uses{whole(role)};
}

const ListProfile& ColumnUses::list_profile() const {
  if (!list_profile_) list_profile_ = list_profile_of(profile_, options_.list_separator);
  return *list_profile_;
}

bool ColumnUses::holds_lists() const {
  const auto is_typed = [](const Cell& cell) { return cell.has_entries(); };
  const int64_t parted =
      profile_.lists + profile_.with('|') + profile_.with('^') + profile_.with('\2');
  // As ids, "12 345" is two of them.
  const bool has_spaced_ids = profile_.dressed_numbers > 0 && profile_.with(' ') > 0;
  if (options_.hashed_as) return parted > 0 || has_spaced_ids;
  if (parted > 0 &&
      (10 * parted >= profile_.cells ||
       profile_.numbers + profile_.dressed_numbers + profile_.lists == profile_.cells))
    return true;
  if (std::ranges::any_of(profile_.column->cells, is_typed)) return true;
  // Such as tag:0.25, alone or between any separators.
  const auto has_colon = [](const Cell& cell) {
    return cell.kind() == Cell::kText && cell.text().find(':') != kNone;
  };
  return 2 * std::ranges::count_if(profile_.column->cells, has_colon) > profile_.cells &&
         profile_.dates == 0 && list_profile().has_weights;
}

Uses ColumnUses::of_lists(bool are_ids) const {
  const ListProfile& list = list_profile();
  const std::string& name = profile_.name();
  const bool is_weights =
      name.ends_with(kWeightsSuffix) &&
      sample_.index.contains(name.substr(0, name.size() - kWeightsSuffix.size()));
  if (!are_ids && is_weights && list.is_of_numbers) return {whole(ColumnRole::kNumberList)};
  const bool has_weights_beside = sample_.index.contains(name + std::string(kWeightsSuffix));
  if (!are_ids && !has_weights_beside && list.is_of_numbers) {
    if (list.is_vector) return {whole(ColumnRole::kNumeric)};
    if (list.has_fractions) return ignored("lists of numbers whose length varies");
  }
  Column ids = as(ColumnRole::kList);
  ids.list_separators = list.separators;
  ids.keeps_missing_entries = has_weights_beside;
  if (!has_weights_beside) ids.padding = list.padding;
  if (!list.has_weights) return {ids};
  Column weights = ids;
  ids.part = Part::kKeys;
  weights.part = Part::kWeights;
  weights.role = ColumnRole::kNumberList;
  choose_scaling(weights, list.numbers, options_.scaling);
  return {ids, weights};
}

// A time itself would only mislead, since new data lies past all that training saw.
Uses ColumnUses::of_times(TimeFormat format) const {
  std::set<int> hours;
  std::set<int> weekdays;
  bool has_time = false;
  for (size_t row = 0; row < profile_.column->cells.size(); ++row) {
    const Cell& cell = profile_.column->cells[row];
    if (is_missing_moment(cell)) continue;
    const std::optional<Moment> moment = moment_of(cell, format, sample_.decimals[row]);
    if (!moment) return ignored(fmt::format("times, but also {}", shown(cell)));
    has_time |= moment->second_of_day() != 0;
    hours.insert(moment->hour());
    if (moment->has_date) weekdays.insert(moment->weekday());
  }
  Uses uses;
  const auto add = [&](Part part, size_t values) {
    // One that never changes would act as a bias, and be gone on the next day.
    if (values < (sample_.has_all_rows ? 2 : 1)) return;
    Column& column = uses.emplace_back(as(ColumnRole::kCategorical));
    column.part = part;
    column.is_context = true;
    column.time_format = format;
    column.hashed_as = column.title();
  };
  add(Part::kHour, has_time ? hours.size() : 0);
  add(Part::kWeekday, weekdays.size());
  return uses.empty() ? ignored("times within one hour") : uses;
}

std::optional<TimeFormat> ColumnUses::time_format_of_numbers() const {
  const NameHint hint = hint_of(profile_.name());
  // Numbered slots hold hashes, of which a few look like times by chance.
  if (hint == NameHint::kId || hint == NameHint::kAmount ||
      (sample_.format == "slot" && parse_integer(profile_.name()))) {
    return std::nullopt;
  }
  std::vector<double> values = profile_.present_values();
  std::erase(values, 0);
  const auto are_all = [&](TimeFormat format) {
    return !values.empty() && std::ranges::all_of(values, [&](double x) {
      return (format == TimeFormat::kDays) == (x < 1e5) &&
             (format != TimeFormat::kShortDigits || x < 1e8) &&
             is_recent(moment_of(Cell::of_double(x), format));
    });
  };
  if (are_all(TimeFormat::kUsual)) return TimeFormat::kUsual;
  const bool may_be_digits = hint == NameHint::kTime || profile_.cells >= kRowsThatTell;
  if (may_be_digits && are_all(TimeFormat::kDigits)) return TimeFormat::kDigits;
  if (hint != NameHint::kTime) return std::nullopt;
  if (are_all(TimeFormat::kShortDigits)) return TimeFormat::kShortDigits;
  const std::string key = column_key(name_and_type(profile_.name()).first);
  const bool names_a_day = key.ends_with("date") || key.ends_with("timestamp");
  return names_a_day && are_all(TimeFormat::kDays) ? std::optional(TimeFormat::kDays)
                                                   : std::nullopt;
}

Uses ColumnUses::of_integers() const {
  const NameHint hint = hint_of(profile_.name());
  const std::optional<TimeFormat> time = time_format_of_numbers();
  if (time && (hint == NameHint::kTime || time != TimeFormat::kUsual ||
               profile_.cells < kRowsThatTell || are_spaced_as_times(profile_.present_values()))) {
    return of_times(*time);
  }
  if (!time && (profile_.codes > 0 || sample_.format == "slot" || is_an_index(profile_)))
    return of_text();
  const IntegerEvidence seen = weigh_integers(profile_.values, options_.labels);
  const auto as_amounts = [&] {
    return time ? of_times(*time) : Uses{whole(ColumnRole::kNumeric)};
  };
  const auto as_both = [&] {
    Uses uses = as_amounts();
    std::erase_if(uses, [](const Column& use) { return use.role == ColumnRole::kIgnored; });
    uses.push_back(as(ColumnRole::kCategorical));
    uses.back().is_context = hint != NameHint::kId && uses.size() > 1;
    return uses;
  };
  if (hint == NameHint::kId) {
    // Ids that seldom recur could not learn a trend by themselves.
    const bool are_rare = 20 * seen.distinct > seen.count && profile_.repeats;
    return seen.has_trend && !seen.is_rough && are_rare ? as_both() : of_text();
  }
  const bool recur = 50 * seen.distinct < 49 * seen.count;
  if (seen.count < kRowsThatTell || seen.distinct < 3 || !recur) return as_amounts();
  const bool are_amounts = hint != NameHint::kNone || seen.has_trend;
  if (options_.labels.empty()) return are_amounts ? as_amounts() : of_text();
  // A row for a value that hardly recurs would only learn its samples by heart.
  const bool may_be_learnt = seen.is_very_rough || (seen.is_rough && !sample_.has_all_rows);
  if (!seen.has_common_values && !may_be_learnt) return as_amounts();
  if (seen.is_rough || (seen.is_even && seen.is_sparse)) {
    return are_amounts || !seen.is_even ? as_both() : of_text();
  }
  return !are_amounts && seen.is_even ? as_both() : as_amounts();
}

Uses ColumnUses::of_text() const {
  // The first events of a stream are too few for its users and items to recur.
  const bool is_key =
      is_an_index(profile_) ||
      (!profile_.repeats && profile_.cells >= kRowsThatTell &&
       (!sample_.starts_a_stream || names_an_event(profile_.name()) || counts_up(profile_)));
  if (!is_key || sample_.format == "slot") return {as(ColumnRole::kCategorical)};
  return {{.name = profile_.name(), .reason = kKeyReason, .is_key = true}};
}

void ColumnUses::check_amounts() const {
  if (profile_.holds_numbers()) return;
  if (profile_.dressed_numbers > 0 &&
      profile_.numbers + profile_.dressed_numbers == profile_.cells) {
    fail(
        "{}: column {} has cells such as {}, which are not plain numbers. Pass --decimal , if that "
        "is their decimal mark; or else write them plainly, or name the column in --categorical, "
        "--lists or --ignore",
        options_.source, shown(profile_.name()), shown(profile_.dressed_example));
  }
  if (profile_.fractions == 0) return;
  // The word, such as "-" or "unknown", that a column has wherever it has none of many amounts.
  const Classes classes = profile_.classes();
  Names words;
  for (const auto& [key, each] : classes) {
    if (!parse_number(key) && !spells_missing(each.spelling)) words.push_back(each.spelling);
  }
  if (classes.size() >= kValuesThatShowAmounts && words.size() == 1) {
    fail(
        "{}: column {} holds amounts and also {}. Leave those cells empty, or name the column in "
        "--categorical or --ignore",
        options_.source, shown(profile_.name()), shown(words[0]));
  }
}

std::optional<Uses> ColumnUses::by_format() const {
  const std::string& name = profile_.name();
  static const ColumnIndex criteo(criteo_columns());
  if (const int place = sample_.is_criteo ? criteo.find(name).value_or(0) : 0; place > 0) {
    return given(place <= kCriteoCounts ? ColumnRole::kNumeric : ColumnRole::kCategorical);
  }
  if (sample_.format.starts_with("lib") &&
      std::ranges::find(sample_.fields, name) != sample_.fields.end()) {
    if (name == kFeaturesColumn) return of_lists(true);
    return name.ends_with(kWeightsSuffix) ? given(ColumnRole::kNumberList) : ignored("");
  }
  if (sample_.format == "vw" && name == kTagColumn) return ignored("");
  if (sample_.format == "vw" && name == kImportanceColumn) {
    const bool is_even = std::ranges::all_of(profile_.values, [](double x) { return x == 1; });
    return is_even && sample_.has_all_rows ? ignored("always 1") : given(ColumnRole::kWeight);
  }
  return std::nullopt;
}

std::optional<Uses> ColumnUses::by_typed_header() const {
  const std::string_view type = name_and_type(profile_.name()).second;
  if (type == "token") return of_text();
  if (type == "token_seq") return of_lists(true);
  if (type == "float_seq") return of_lists(false);
  if (type != "float" || !profile_.holds_numbers()) return std::nullopt;
  const std::optional<TimeFormat> time = time_format_of_numbers();
  return time ? of_times(*time) : given(ColumnRole::kNumeric);
}

Uses ColumnUses::inferred() const {
  if (options_.hashed_as) return holds_lists() ? of_lists(true) : given(ColumnRole::kCategorical);
  if (auto uses = by_format()) return *uses;
  if (profile_.column->is_one_folder) return ignored("the same folder for all files");
  if (profile_.unknown > 0) return ignored("of a type that Cleave does not read");
  // Whatever it turns out to hold can be read as a category.
  if (profile_.cells == 0 && sample_.starts_a_stream) {
    const bool has_lists = std::ranges::any_of(profile_.column->cells, &Cell::has_entries) ||
                           name_and_type(profile_.name()).second == "token_seq";
    return has_lists ? of_lists(true) : of_text();
  }
  if (profile_.cells == 0) return sample_.has_all_columns ? ignored("empty") : of_text();
  if (auto uses = by_typed_header()) return *uses;
  if (2 * profile_.dates > profile_.cells) {
    return of_times(order_of_dates(profile_));
  }
  if (holds_lists()) return of_lists(false);
  check_amounts();
  if (!profile_.holds_numbers()) return has_recurring_words(profile_) ? of_lists(true) : of_text();
  if (profile_.fractions == 0) return of_integers();
  const std::optional<TimeFormat> time = time_format_of_numbers();
  if (time) return of_times(*time);
  // Versions are written as fractions.
  const IntegerEvidence seen =
      profile_.repeats ? weigh_integers(profile_.values, options_.labels) : IntegerEvidence();
  Uses uses = given(ColumnRole::kNumeric);
  if (seen.is_rough && seen.has_common_values && !seen.has_trend) {
    uses.push_back(as(ColumnRole::kCategorical));
    uses.back().is_context = true;
  }
  return uses;
}

ColumnRole ColumnUses::plain_role() const {
  if (const auto uses = by_format(); uses && uses->front().role != ColumnRole::kIgnored)
    return uses->front().role;
  if (profile_.cells == 0) return ColumnRole::kIgnored;
  if (holds_lists()) {
    const ColumnRole role = of_lists(options_.hashed_as.has_value()).front().role;
    return role == ColumnRole::kIgnored ? ColumnRole::kNumberList : role;
  }
  const bool are_ids = options_.hashed_as || profile_.codes > 0 || sample_.format == "slot" ||
                       hint_of(profile_.name()) == NameHint::kId ||
                       name_and_type(profile_.name()).second == "token";
  const bool are_amounts =
      profile_.holds_numbers() && (!are_ids || (profile_.fractions > 0 && !options_.hashed_as));
  return are_amounts ? ColumnRole::kNumeric : ColumnRole::kCategorical;
}

}  // namespace cleave::data
