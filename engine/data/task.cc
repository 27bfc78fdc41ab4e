#include "engine/data/task.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "formats/category.h"
#include "formats/column_names.h"
#include "framework/base/hash.h"

namespace cleave::data {
namespace {

constexpr double kMostInferredClasses = 100;

// Numbers in the order of their values, or words in that of the alphabet.
Names in_order(const Classes& seen, bool are_numbers) {
  Names classes;
  std::set<double> numbers;
  for (const auto& [key, each] : seen) {
    if (const auto number = parse_number(key)) numbers.insert(*number);
    const std::string& word = each.spelling;
    classes.push_back(word.substr(0, word.size() - (word.ends_with('.') ? 1 : 0)));
  }
  if (!are_numbers) return classes;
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
Classes without_strays(Classes classes) {
  if (classes.size() <= 2 || classes.size() > kMostClasses) return classes;
  std::vector<int64_t> sizes;
  for (const auto& [key, each] : classes) sizes.push_back(each.count);
  std::ranges::sort(sizes, std::greater());
  const int64_t strays = std::reduce(sizes.begin() + 2, sizes.end());
  if (100 * strays > sizes[0] + sizes[1] || 5 * strays > sizes[1]) return classes;
  std::erase_if(classes, [&](const auto& each) { return each.second.count < sizes[1]; });
  return classes;
}

// How far a word says that a user went: below 0 for a refusal, and 0 if it is not known.
int eagerness_of(const std::string& name) {
  const std::vector<std::pair<int, Names>> steps{
      {-2, {"no", "n", "false", "f", "neg", "negative", "skip", "skipped", "ignored", "none"}},
      {-1, {"view", "viewed", "impression", "shown"}},
      {1, {"yes", "y", "true", "t", "pos", "positive", "click", "clicked", "like", "liked"}},
      {2, {"buy", "bought", "purchase", "purchased", "conversion", "converted"}}};
  const std::string key = column_key(name);
  for (const auto& [eagerness, words] : steps) {
    if (std::ranges::find(words, key) != words.end()) return eagerness;
  }
  return key.starts_with('<') ? -1 : key.starts_with('>') ? 1 : 0;
}

// As no_click denies click, and unsold denies sold.
bool denies(const std::string& word, const std::string& other) {
  const std::string key = column_key(other);
  return is_within({column_key(word)},
                   {"no" + key, "not" + key, "non" + key, "un" + key, "in" + key, "dis" + key});
}

void put_the_negative_first(Names& classes, const Profile& label) {
  if (parse_number(classes[0]) && parse_number(classes[1])) return;
  const int lead = denies(classes[0], classes[1]) ? 1
                   : denies(classes[1], classes[0])
                       ? -1
                       : eagerness_of(classes[1]) - eagerness_of(classes[0]);
  if (lead == 0) {
    fail(
        "the label {} has the values {} and {}. Say which is the positive one by naming it last, "
        "as in --classes {},{}",
        shown(label.name()), shown(classes[0]), shown(classes[1]), classes[0], classes[1]);
  }
  if (lead < 0) std::swap(classes[0], classes[1]);
}

void refuse_several_labels(const Profile& label, const Classes& seen) {
  const auto is_several = [](const auto& each) {
    return each.first.find(',') != kNone && consists_of(each.first, "0123456789, ");
  };
  const bool has_commas = label.sample->format.starts_with("lib") || label.sample->format == "vw";
  if (label.lists > 0 || (has_commas && std::ranges::any_of(seen, is_several))) {
    fail(
        "the label {} has several values in one sample. Save the data with "
        "a column of 0 and 1 for each label, and name those in --label",
        shown(label.name()));
  }
}

Task infer_task(const Profile& label, const Names& classes) {
  if (!label.holds_numbers()) return classes.size() <= 2 ? Task::kBinary : Task::kMulticlass;
  if (label.fractions > 0 || column_key(name_and_type(label.name()).first) == "rating") {
    return Task::kRegression;
  }
  if (classes.size() <= 2) return Task::kBinary;
  if (classes == Names{"-1", "0", "1"}) {
    fail(
        "the values of the label {} mix 0 and -1 with 1. If that is meant, pass --task multiclass "
        "or --task regression",
        shown(label.name()));
  }
  const bool numbered_from_0 = classes[0] == "0" && classes.size() <= kMostInferredClasses &&
                               classes.back() == std::to_string(classes.size() - 1);
  return numbered_from_0 ? Task::kMulticlass : Task::kRegression;
}

}  // namespace

Column choose_task(const Profile& label, const Roles& roles) {
  Column chosen{.name = label.name(), .role = ColumnRole::kLabel};
  Classes seen = label.classes();
  if (roles.classes.empty()) refuse_several_labels(label, seen);
  if (roles.task.empty() || roles.task == "binary") seen = without_strays(std::move(seen));
  Names classes = roles.classes;
  if (classes.empty()) {
    classes = in_order(seen, label.holds_numbers());
    if (label.sample->is_criteo || is_within(classes, {"0", "1"}) ||
        is_within(classes, {"-1", "1"}) || is_within(classes, {"false", "true"})) {
      classes = {"0", "1"};
      chosen.task = Task::kBinary;
    } else if (roles.task.empty()) {
      chosen.task = infer_task(label, classes);
    }
  } else {
    chosen.task = classes.size() == 2 ? Task::kBinary : Task::kMulticlass;
  }
  for (const Task task : {Task::kBinary, Task::kMulticlass, Task::kRegression}) {
    if (roles.task == to_string(task)) chosen.task = task;
  }
  if (chosen.task == Task::kRegression) return chosen;
  if (roles.classes.empty() && seen.size() > kMostClasses) {
    fail("the label {} has more than {} values; check --label, or list them with --classes",
         shown(label.name()), kMostClasses);
  }
  if (classes.size() < 2 || (chosen.task == Task::kBinary && classes.size() > 2)) {
    fail(
        "a {} task cannot have the classes {} of the label {}; list them with --classes, or pass "
        "another --task",
        to_string(chosen.task), listed(classes), shown(label.name()));
  }
  if (roles.classes.empty() && chosen.task == Task::kBinary) put_the_negative_first(classes, label);
  chosen.classes = std::move(classes);
  return chosen;
}

bool holds_signs(const Profile& label) {
  const Names classes = in_order(label.classes(), true);
  return !classes.empty() && classes[0] == "-1" && is_within(classes, {"-1", "1"});
}

LabelViews views_of(const Profile& label, Task task) {
  constexpr size_t kViewsOfClasses = 4;
  LabelViews views(task == Task::kMulticlass ? kViewsOfClasses : 1, label.values);
  std::vector<double> sorted = label.present_values();
  if (task == Task::kRegression) std::ranges::sort(sorted);
  for (size_t row = 0; row < label.values.size(); ++row) {
    const Cell& cell = label.column->cells[row];
    const double number = label.values[row];
    if (task == Task::kRegression && !std::isnan(number)) {
      views[0][row] =
          static_cast<double>(std::ranges::lower_bound(sorted, number) - sorted.begin());
    } else if (task != Task::kRegression && !cell.is_missing()) {
      uint64_t bits =
          std::isnan(number) ? hash_bytes(class_key(cell)) : std::bit_cast<uint64_t>(number + 0.0);
      for (std::vector<double>& view : views) {
        bits = mix_bits(bits + kGoldenRatio);
        view[row] = static_cast<double>(bits) * 0x1p-64;
      }
    }
  }
  return views;
}

}  // namespace cleave::data
