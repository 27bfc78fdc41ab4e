// Decides each column's role from a sample of the data and from what the user says.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <set>

#include "engine/data/profile.h"
#include "engine/data/schema.h"

namespace cleave::data {
namespace {

constexpr int64_t kSchemaRows = 200'000;
constexpr int64_t kSelectionRows = 10'000;
constexpr int64_t kRowsThatShowAKey = 100;
constexpr size_t kValuesThatShowAmounts = 30;
constexpr double kMostInferredClasses = 100;
// No scaled value of the sample is further than this from its mean.
constexpr double kFurthest = 8;
// A long tail reaches this many times a typical value. Rare values of one size make none, and
// the log would only press them together.
constexpr double kLongTail = 32;

const Names kLabelNames{"label", "click", "clicked", "clk", "rating"};
const Names kThingNames{"user",     "customer",   "visitor",  "session",   "item",      "movie",
                        "product",  "sku",        "shop",     "store",     "brand",     "ad",
                        "campaign", "advertiser", "creative", "publisher", "placement", "site",
                        "app",      "device",     "country",  "region",    "city",      "channel"};

bool ends_with_any(std::string_view text, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](auto ending) { return text.ends_with(ending); });
}

// Whether integers under this name are identifiers rather than amounts.
bool names_a_category(std::string_view name) {
  const std::string key = column_key(name);
  const bool numbered = key.size() > 1 && key[0] == 'c' && parse_id(key.substr(1));  // as in C14
  return numbered || std::ranges::find(kThingNames, key) != kThingNames.end() ||
         (ends_with_any(key, {"id", "ids", "code", "type", "category", "zip"}) &&
          !ends_with_any(key, {"bid", "bids", "paid", "valid", "acid", "grid", "liquid", "kids"}));
}

// A few stray words do not make a column of numbers categorical: they are reported as bad lines.
bool holds_numbers(const Profile& profile) {
  if (profile.numbers == profile.cells) return true;
  return 4 * profile.numbers >= 3 * profile.cells && profile.hashes < profile.cells;
}

// The word, such as "-" or "unknown", that a column has wherever it has none of many amounts.
std::optional<std::string> word_among_amounts(const Profile& profile) {
  if (profile.fractions == 0 || profile.spelling.size() < kValuesThatShowAmounts) return {};
  Names words;
  for (const auto& [key, cell] : profile.spelling) {
    if (!parse_number(key) && !is_missing(cell)) words.push_back(cell);
  }
  return words.size() == 1 ? std::optional(words[0]) : std::nullopt;
}

// New data lies past every moment that training saw, so a model can only be misled by them.
bool holds_moments(const Profile& profile) {
  if (2 * profile.dates > std::min(profile.cells, Profile::kCellsTriedAsDates)) return true;
  if (!holds_numbers(profile) || profile.plain.count == 0 || profile.lists > 0 ||
      names_a_category(profile.name)) {
    return false;
  }
  const double least = profile.plain.least;
  // From 1995 to 2040, in seconds down to nanoseconds.
  for (const double unit : {1.0, 1e3, 1e6, 1e9}) {
    if (least > 7.88e8 * unit && profile.plain.most < 2.21e9 * unit) return true;
  }
  // A spreadsheet's count of days; digits such as 20240501.
  const std::string key = column_key(profile.name);
  return (least > 1e4 && ends_with_any(key, {"date", "timestamp"})) ||
         (least > 1e7 && ends_with_any(key, {"time", "day", "hour", "dt"}));
}

int64_t cells_with(const Profile& profile, char separator) {
  const auto found = profile.cells_with.find(separator);
  return found == profile.cells_with.end() ? 0 : found->second;
}

char list_separator_of(const Profile& profile) {
  for (const char separator : {'|', ',', ';'}) {
    if (cells_with(profile, separator) > 0) return separator;
  }
  return ' ';
}

bool is_vector(const Profile& profile) {
  return profile.lists > 0 && profile.fewest_entries == profile.most_entries &&
         profile.most_entries > 0;
}

ColumnRole infer_role(const Profile& profile, const Sample& sample, const std::string& source) {
  if (sample.format == "criteo") {
    const int place = find_column(criteo_columns(), profile.name).value_or(0);
    if (place == 0) return ColumnRole::kIgnored;
    return place <= kCriteoCounts ? ColumnRole::kNumeric : ColumnRole::kCategorical;
  }
  if (sample.format.starts_with("lib")) {
    if (profile.name == kFeaturesColumn) return ColumnRole::kList;
    return profile.name.ends_with(kWeightsSuffix) ? ColumnRole::kNumberList : ColumnRole::kIgnored;
  }
  // Numbered slots hold hashes, of which a few look like times by chance.
  const bool hashes = sample.format == "slot" && parse_id(profile.name);
  if (profile.cells == 0 || (!hashes && holds_moments(profile))) return ColumnRole::kIgnored;
  const bool amounts = holds_numbers(profile) && profile.fractions > 0;
  if (profile.lists > 0 && amounts) {
    return is_vector(profile) ? ColumnRole::kNumeric : ColumnRole::kNumberList;
  }
  if (10 * (profile.lists + cells_with(profile, '|')) >= profile.cells ||
      profile.most_entries > 1) {
    return ColumnRole::kList;
  }
  if (profile.dressed_numbers > 0 && !holds_numbers(profile) &&
      profile.numbers + profile.dressed_numbers == profile.cells) {
    fail(
        "{}: column {} has cells such as {}, which are not plain numbers. Pass --decimal , if that "
        "is their decimal mark; or else write them plainly, or name the column in --categorical, "
        "--lists or --ignore",
        source, shown(profile.name), shown(profile.dressed_example));
  }
  if (amounts) return ColumnRole::kNumeric;
  if (const auto word = word_among_amounts(profile)) {
    fail(
        "{}: column {} holds amounts and also {}. Leave those cells empty, or name the column in "
        "--categorical or --ignore",
        source, shown(profile.name), shown(*word));
  }
  const bool unnamed = column_key(profile.name).starts_with("unnamed");  // a frame's index
  if (holds_numbers(profile) && profile.codes == 0 && sample.format != "slot" &&
      !names_a_category(profile.name) && (!unnamed || profile.repeats)) {
    return ColumnRole::kNumeric;
  }
  const bool key = !profile.repeats && sample.format != "slot" &&
                   (unnamed || profile.cells >= kRowsThatShowAKey);
  return key ? ColumnRole::kIgnored : ColumnRole::kCategorical;
}

void choose_scaling(Column& column, const Profile& profile, std::string scaling, bool criteo) {
  if (scaling == "auto" && criteo) scaling = "log";
  column.log = scaling == "log";
  if (scaling == "none" || scaling == "log" || profile.plain.count == 0) return;
  const auto reach = [](const Moments& m) { return std::max(m.most - m.mean, m.mean - m.least); };
  if (scaling == "auto") {
    // Counts with a long tail; and constants, of which other values could be any size.
    const double furthest = reach(profile.plain);
    column.log = furthest == 0 || (profile.fractions == 0 && furthest > 1000 &&
                                   furthest > kLongTail * std::expm1(profile.magnitudes.mean) &&
                                   furthest > kFurthest * profile.plain.deviation());
  }
  const Moments& moments = column.log ? profile.logged : profile.plain;
  column.center = moments.mean;
  column.spread = std::max(moments.deviation(), scaling == "auto" ? reach(moments) / kFurthest : 0);
  if (column.spread < 1e-30) column.spread = 1;
}

// Numbers in the order of their values, or words in that of the alphabet.
Names classes_of(const Profile& label) {
  Names classes;
  std::set<double> numbers;
  for (const auto& [key, spelling] : label.spelling) {
    if (const auto number = parse_number(key)) numbers.insert(*number);
    classes.push_back(spelling.substr(0, spelling.size() - (spelling.ends_with('.') ? 1 : 0)));
  }
  if (!holds_numbers(label)) return classes;
  classes.clear();
  for (const double number : numbers) classes.push_back(fmt::format("{}", number));
  return classes;
}

bool is_within(const Names& classes, const Names& allowed) {
  return std::ranges::all_of(classes, [&](const std::string& name) {
    return std::ranges::find(allowed, class_key(name)) != allowed.end();
  });
}

// A slip in a label of two values is a bad line, and no reason for another task.
Profile without_strays(Profile label) {
  if (label.spelling.size() <= 2 || label.spelling.size() > Profile::kMostClasses) return label;
  std::map<std::string, int64_t> counts;
  for (const auto& [hash, spelling] : label.spelled) counts[spelling.key] += spelling.count;
  std::vector<int64_t> sizes;
  sizes.reserve(counts.size());
  for (const auto& [key, count] : counts) sizes.push_back(count);
  std::ranges::sort(sizes, std::greater());
  const int64_t strays = std::reduce(sizes.begin() + 2, sizes.end());
  if (100 * strays > sizes[0] + sizes[1] || 5 * strays > sizes[1]) return label;
  std::erase_if(label.spelling, [&](const auto& each) { return counts[each.first] < sizes[1]; });
  return label;
}

// Whether of two classes the later in the alphabet says "no", as in no_click or unsold.
bool ends_with_the_negative(const Names& classes) {
  const std::string first = column_key(classes[0]);
  const std::string last = column_key(classes[1]);
  if (first.starts_with("click") &&
      (last.starts_with("no") || is_within({last}, {"view", "impression"}))) {
    return true;
  }
  return is_within({last},
                   {"no" + first, "not" + first, "non" + first, "un" + first, "in" + first});
}

Task infer_task(const Profile& label, const Names& classes) {
  if (!holds_numbers(label)) return classes.size() <= 2 ? Task::kBinary : Task::kMulticlass;
  if (label.fractions > 0 || column_key(label.name) == "rating") return Task::kRegression;
  if (classes.size() <= 2) return Task::kBinary;
  if (classes == Names{"-1", "0", "1"}) {
    fail(
        "the values of the label {} mix 0 and -1 with 1. If that is meant, pass --task multiclass "
        "or --task regression",
        shown(label.name));
  }
  const bool numbered_from_0 = label.plain.least == 0 && label.plain.most < kMostInferredClasses &&
                               label.plain.most + 1 == static_cast<double>(classes.size());
  return numbered_from_0 ? Task::kMulticlass : Task::kRegression;
}

void choose_task(Schema& schema, const Profile& seen, const Roles& roles, bool criteo) {
  const Profile label = roles.task.empty() || roles.task == "binary" ? without_strays(seen) : seen;
  Names classes = roles.classes;
  if (classes.empty()) {
    classes = classes_of(label);
    if (criteo || is_within(classes, {"0", "1"}) || is_within(classes, {"-1", "1"}) ||
        is_within(classes, {"false", "true"})) {
      classes = {"0", "1"};
      schema.task = Task::kBinary;
    } else if (roles.task.empty()) {
      schema.task = infer_task(label, classes);
    }
    if (classes.size() == 2 && ends_with_the_negative(classes)) std::swap(classes[0], classes[1]);
  } else {
    schema.task = classes.size() == 2 ? Task::kBinary : Task::kMulticlass;
  }
  for (const Task task : {Task::kBinary, Task::kMulticlass, Task::kRegression}) {
    if (roles.task == to_string(task)) schema.task = task;
  }
  if (schema.task == Task::kRegression) return;
  if (roles.classes.empty() && label.spelling.size() > Profile::kMostClasses) {
    fail("the label {} has more than {} values; check --label, or list them with --classes",
         shown(label.name), Profile::kMostClasses);
  }
  if (classes.size() < 2 || (schema.task == Task::kBinary && classes.size() > 2)) {
    fail(
        "a {} task cannot have the classes {} of the label {}; list them with --classes, or pass "
        "another --task",
        to_string(schema.task), listed(classes), shown(label.name));
  }
  schema.classes = std::move(classes);
}

Names mentioned_in(const Roles& roles) {
  Names names{roles.label, roles.weight};
  std::vector<Names> groups = roles.shared;
  groups.insert(groups.end(),
                {roles.categorical, roles.numeric, roles.lists, roles.ids, roles.ignore});
  for (const Names& group : groups) names.insert(names.end(), group.begin(), group.end());
  std::erase(names, "");
  return names;
}

class Inference {
 public:
  Inference(const Sources& sources, const Roles& roles, const ReadOptions& read, Names mentioned,
            int64_t rows)
      : roles_(roles) {
    if (!is_within({roles.task}, {"", "binary", "multiclass", "regression"})) {
      fail("task must be binary, multiclass or regression, got {}", shown(roles.task));
    }
    if (!is_within({roles.scaling}, {"auto", "standard", "log", "none"})) {
      fail("scaling must be auto, standard, log or none, got {}", shown(roles.scaling));
    }
    if (sources.empty()) fail("no data files were given");
    source_ = sources[0].name;
    sample_ = take_sample(sources, read, {.names = std::move(mentioned)}, rows);
    names_ = sample_.names();
    schema.read = read;
    if (read.format == "parquet") schema.read.format.clear();  // such a file says so itself
    if (criteo() && read.columns.empty()) schema.read.format = "criteo";
    for (const Profile& profile : sample_.columns) {
      schema.columns.push_back(
          {.name = profile.name,
           .hashed_as = profile.name,
           .list_separator =
               read.list_separator.empty() ? list_separator_of(profile) : read.list_separator[0],
           .width = is_vector(profile) ? static_cast<int>(profile.most_entries) : 1});
    }
  }

  [[nodiscard]] const Sample& sample() const { return sample_; }
  [[nodiscard]] bool criteo() const { return sample_.format == "criteo"; }

  [[nodiscard]] int place_of(const std::string& name) const {
    const auto place =
        sample_.format == "slot" ? find_column(names_, name) : find_column_or_place(names_, name);
    if (place) return *place;
    const bool numbered = !names_.empty() && names_[0] == "1" && sample_.format != "slot";
    fail("{} has no column {}. Its columns are {}{}", source_, shown(name), listed(names_),
         numbered ? ", since it has no header; name them with --columns" : "");
  }

  [[nodiscard]] std::string usual_label() const {
    for (const std::string& name : kLabelNames) {
      if (find_column(names_, name)) return name;
    }
    if (!roles_.needs_label) return {};
    fail("say which column of {} is the label with --label. Its columns are {}", source_,
         listed(names_));
  }

  void follow_the_user() {
    const auto give = [&](const Names& names, ColumnRole role) {
      for (const std::string& name : names) {
        if (name.empty()) continue;
        if (given_.emplace(place_of(name), role).first->second != role) {
          fail("column {} is given two roles", shown(name));
        }
      }
    };
    give({roles_.label}, ColumnRole::kLabel);
    give({roles_.weight}, ColumnRole::kWeight);
    give(roles_.categorical, ColumnRole::kCategorical);
    give(roles_.numeric, ColumnRole::kNumeric);
    give(roles_.lists, ColumnRole::kList);
    give(roles_.ignore, ColumnRole::kIgnored);
    for (const Names& group : roles_.shared) {
      for (const std::string& name : group) {
        schema.columns[place_of(name)].hashed_as = names_[place_of(group[0])];
        have_ids_.insert(place_of(name));
      }
    }
    for (const std::string& name : roles_.ids) {
      schema.columns[place_of(name)].hashed_as.clear();
      have_ids_.insert(place_of(name));
    }
    if (!roles_.label.empty()) {
      choose_task(schema, sample_.columns[place_of(roles_.label)], roles_, criteo());
    }
  }

  [[nodiscard]] ColumnRole role_of(int place) const {
    if (const auto found = given_.find(place); found != given_.end()) return found->second;
    const Profile& profile = sample_.columns[place];
    if (have_ids_.contains(place)) {
      // As ids, "12 345" is two of them.
      const bool list = profile.lists + cells_with(profile, '|') > 0 ||
                        (profile.dressed_numbers > 0 && cells_with(profile, ' ') > 0);
      return list ? ColumnRole::kList : ColumnRole::kCategorical;
    }
    return infer_role(profile, sample_, source_);
  }

  [[nodiscard]] Column column_as(int place, ColumnRole role) const {
    (void)find_column(names_, names_[place]);  // two columns of one name cannot be told apart
    Column column = schema.columns[place];
    column.role = role;
    if (role == ColumnRole::kNumeric) {
      choose_scaling(column, sample_.columns[place], roles_.scaling, criteo());
    } else if (role == ColumnRole::kLabel && schema.task == Task::kRegression &&
               roles_.scaling != "none") {
      choose_scaling(column, sample_.columns[place], "standard", false);
    }
    return column;
  }

  [[nodiscard]] std::string_view reason_to_ignore(int place) const {
    if (given_.contains(place) || criteo() || sample_.format.starts_with("lib")) return {};
    const Profile& profile = sample_.columns[place];
    if (profile.cells == 0) return "empty";
    return holds_moments(profile) ? "dates or times" : "no value repeats";
  }

  Schema schema;

 private:
  const Roles& roles_;
  std::string source_;
  Sample sample_;
  Names names_;
  std::map<int, ColumnRole> given_;
  std::set<int> have_ids_;
};

ColumnRole role_for(const Type& type) {
  const bool ids = type.dtype == DType::kInt64;
  if (type.kind == VarKind::kRagged) return ids ? ColumnRole::kList : ColumnRole::kNumberList;
  return ids ? ColumnRole::kCategorical : ColumnRole::kNumeric;
}

// Without a program, an input takes the role that suits all its columns.
ColumnRole common_role(const Inference& inference, const Names& columns) {
  ColumnRole common = ColumnRole::kNumeric;
  for (const std::string& name : columns) {
    const int place = inference.place_of(name);
    ColumnRole role = inference.role_of(place);
    const Profile& profile = inference.sample().columns[place];
    if (role == ColumnRole::kIgnored && profile.cells > 0) {
      const bool amount = holds_numbers(profile) && holds_moments(profile);
      role = amount ? ColumnRole::kNumeric : ColumnRole::kCategorical;
    }
    common = std::max(common, role);
  }
  return common;
}

void check_inputs(const InputColumns& inputs, const Program* program) {
  if (inputs.empty()) fail("inputs names no input");
  for (const auto& [name, columns] : inputs) {
    if (columns.empty()) fail("input '{}' has no columns", name);
    if (program == nullptr) continue;
    Names known;
    for (const Var& var : program->vars()) {
      if (var.role == Role::kInput) known.push_back(var.name);
    }
    if (std::ranges::find(known, name) == known.end()) {
      fail("the program has no input '{}'. Its inputs are {}", name, listed(known));
    }
  }
}

}  // namespace

Schema infer_schema(const Sources& sources, const Roles& roles, const ReadOptions& read) {
  Roles full = roles;
  if (full.scaling.empty()) full.scaling = "auto";
  Inference inference(sources, full, read, mentioned_in(roles), kSchemaRows);
  if (inference.sample().rows == 0) fail("there are no samples in {}", sources[0].name);
  if (full.label.empty()) full.label = inference.usual_label();
  inference.follow_the_user();
  Schema schema = inference.schema;
  for (int place = 0; place < std::ssize(schema.columns); ++place) {
    const ColumnRole role = inference.role_of(place);
    if (role == ColumnRole::kIgnored) {
      schema.columns[place].reason = inference.reason_to_ignore(place);
    } else {
      schema.columns[place] = inference.column_as(place, role);
    }
  }
  if (schema.inputs(false).empty()) {
    fail(
        "{} has no column to learn from besides the label. If its columns were not told apart, "
        "pass --separator; to use one that is ignored, --categorical or --numeric:\n{}",
        sources[0].name, schema.describe());
  }
  return schema;
}

Selection select_columns(const Sources& sources, const InputColumns& inputs, const Program* program,
                         Roles roles, const ReadOptions& read) {
  check_inputs(inputs, program);
  if (roles.scaling.empty()) roles.scaling = "none";
  const auto label_input = inputs.find("label");
  if (roles.label.empty() && label_input != inputs.end() && label_input->second.size() == 1) {
    roles.label = label_input->second[0];
  }
  Names mentioned = mentioned_in(roles);
  for (const auto& [name, columns] : inputs) {
    mentioned.insert(mentioned.end(), columns.begin(), columns.end());
  }
  Inference inference(sources, roles, read, mentioned, kSelectionRows);
  if (inference.sample().columns.empty()) return {.schema = inference.schema};

  // The user's own model gets numeric labels as they are written, but for -1 and 1.
  const int label = roles.label.empty() ? -1 : inference.place_of(roles.label);
  if (label >= 0 && roles.task.empty() && roles.classes.empty() && !inference.criteo()) {
    const Profile& profile = inference.sample().columns[label];
    const bool signs = profile.plain.least == -1 && is_within(classes_of(profile), {"-1", "1"});
    if (holds_numbers(profile) && !signs) roles.task = "regression";
  }
  inference.follow_the_user();

  Selection selection{.schema = inference.schema};
  for (const auto& [name, columns] : inputs) {
    ColumnRole role = ColumnRole::kLabel;
    if (columns.size() > 1 || inference.place_of(columns[0]) != label) {
      role =
          program != nullptr ? role_for(program->var(name).type) : common_role(inference, columns);
    }
    std::vector<Column> parts;
    for (const std::string& column : columns) {
      parts.push_back(inference.column_as(inference.place_of(column), role));
    }
    selection.inputs.push_back(selection.schema.input(name, std::move(parts)));
  }
  if (program != nullptr) selection.inputs = fit_to(*program, selection.inputs);
  return selection;
}

}  // namespace cleave::data
