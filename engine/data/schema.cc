#include "engine/data/schema.h"

#include <algorithm>
#include <set>

#include "formats/column_names.h"
#include "framework/base/hash.h"

namespace cleave::data {
namespace {

// Whether a schema's other inputs or a model of cleave.models has this name, or some that start
// with it and a point. tests/data/test_data_lists.py holds it against every model.
bool is_taken_by_models(std::string_view name) {
  static const std::set<std::string_view> taken{
      "accuracy", "auc",  "bias", "calibration", "context",    "dense", "emb",
      "first",    "ids",  "item", "item_bias",   "keep",       "label", "learning_rate",
      "linear",   "list", "loss", "matches",     "_objective", "out",   "prediction",
      "query",    "rmse", "user", "user_bias",   "weight"};
  static const std::set<std::string_view> parts{"bias", "fc", "out", "seen", "sum", "weight"};
  const auto without_number = [](std::string_view word) {
    return word.substr(0, word.find_last_not_of(kDigits) + 1);
  };
  const size_t point = std::min(name.find('.'), name.size());
  const std::string_view first = name.substr(0, point);
  const std::string_view stem = without_number(first);
  const bool is_layer = stem != first && (stem == "fc" || stem == "cross" || stem == "bottom");
  if (stem != first && stem.ends_with('_') && point < name.size()) return true;  // as in pad_0.mask
  if (!is_layer && !taken.contains(first)) return false;
  // The field of a struct, such as user.history, is seldom one of a model's.
  const std::string_view rest = name.substr(std::min(point + 1, name.size()));
  return (first != "user" && first != "item" && first != "query" && first != "context") ||
         rest.empty() || parts.contains(without_number(rest.substr(0, rest.find('.'))));
}

bool can_name_a_variable(std::string_view name) {
  constexpr size_t kLongest = 150;  // which leaves room for what models add to it
  const auto is_refused = [](unsigned char c) { return c < ' ' || c == '\x7f' || c == '@'; };
  return !name.empty() && name.size() <= kLongest && trim(name) == name &&
         std::ranges::none_of(name, is_refused);
}

bool is_weight_of(const Column& column, const std::string& label) {
  return column.role == ColumnRole::kWeight &&
         (column.weighs.empty() || std::ranges::count(column.weighs, label) > 0);
}

std::string treatment_of(const Column& column) {
  std::string text(to_string(column.role));
  if (!column.weighs.empty()) return text + " of " + listed(column.weighs);
  if (!column.reason.empty()) return text + ", " + column.reason;
  if (column.role == ColumnRole::kNumeric || column.role == ColumnRole::kNumberList) {
    if (column.log) text += ", log";
    if (column.center != 0 || column.spread != 1) text += ", standardised";
  } else if (holds_categories(column.role) && column.hashed_as.empty()) {
    text += ", ids as they are";
  } else if (holds_categories(column.role) &&
             column.hashed_as != name_and_type(column.title()).first &&
             column.hashed_as != column.title()) {
    text += ", with the ids of " + column.hashed_as;
  }
  if (!column.padding.empty()) text += ", without the padding " + column.padding;
  return text;
}

}  // namespace

Names Roles::labels() const {
  Names all = more_labels;
  all.insert(all.begin(), label);
  std::erase(all, "");
  return all;
}

void Schema::read_with(const ReadOptions& options) {
  read = options;
  if (options.list_separator.empty()) return;
  for (Column& column : columns) column.list_separators = options.list_separator;
}

std::vector<Column> Schema::with_role(ColumnRole role) const {
  std::vector<Column> found = columns;
  std::erase_if(found, [&](const Column& column) { return column.role != role; });
  return found;
}

std::vector<Column> Schema::labels() const {
  std::vector<Column> found = with_role(ColumnRole::kLabel);
  std::ranges::sort(found, {}, &Column::label_number);
  return found;
}

Schema Schema::with_label(const std::string& name) const {
  const std::vector<Column> all = labels();
  if (std::ranges::count(all, name, &Column::name) == 0) fail("{} is not a label", shown(name));
  Schema one = *this;
  for (Column& column : one.columns) {
    if (column.role != ColumnRole::kLabel && column.role != ColumnRole::kWeight) continue;
    if (column.name != name && !is_weight_of(column, name)) column = {.name = column.name};
    column.label_number = 0;
    column.weighs.clear();
  }
  return one;
}

std::string Schema::input_name(const Column& column) const {
  std::string name = column.title();
  if (column.role == ColumnRole::kLabel) {
    return can_name_a_variable(name) ? name : fmt::format("{:016x}", hash_bytes(name));
  }
  if (column.is_of_version_1) return name;
  const bool is_weights = column.role == ColumnRole::kNumberList && name.ends_with(kWeightsSuffix);
  if (is_weights) name.resize(name.size() - kWeightsSuffix.size());
  // Models name the layers for a list after it.
  const bool is_within_a_list = std::ranges::any_of(columns, [&](const Column& other) {
    return other.role == ColumnRole::kList && name.starts_with(other.name + '.');
  });
  // As auc_click is.
  const bool is_of_a_label = std::ranges::any_of(columns, [&](const Column& label) {
    return label.label_number > 0 && name.ends_with('_' + label.name);
  });
  if (!can_name_a_variable(name)) {
    name = fmt::format("list.{:016x}", hash_bytes(name));
  } else if (is_taken_by_models(name) || is_of_a_label || is_within_a_list) {
    name = is_within_a_list ? "list.in." + name : "list." + name;
  }
  return is_weights ? name.append(kWeightsSuffix) : name;
}

Input Schema::input(std::string name, std::vector<Column> parts) {
  const ColumnRole role = parts.at(0).role;
  int64_t width = 0;
  for (const Column& part : parts) width += part.role == ColumnRole::kNumeric ? part.width : 1;
  Type type = dense({kBatch, width});
  const bool is_class = parts[0].task == Task::kMulticlass && parts[0].part != Part::kKnown;
  if (holds_categories(role) || is_class) type.dtype = DType::kInt64;
  const bool is_text = role == ColumnRole::kText || role == ColumnRole::kTextList;
  if (is_text) type.dtype = DType::kByte;
  if (role == ColumnRole::kList || role == ColumnRole::kNumberList || is_text) {
    type.kind = VarKind::kRagged;
    type.shape[1] = kDynamic;
  }
  return {std::move(name), std::move(parts), type};
}

Input Schema::group_input(const std::string& column) {
  return input("ids.group",
               {{.name = column, .role = ColumnRole::kCategorical, .hashed_as = "group"}});
}

std::vector<Input> Schema::inputs(bool labelled) const {
  std::vector<Input> all;
  const auto add = [&](const char* name, ColumnRole role) {
    std::vector<Column> parts = with_role(role);
    if (!parts.empty()) all.push_back(input(name, std::move(parts)));
  };
  add("ids", ColumnRole::kCategorical);
  add("dense", ColumnRole::kNumeric);
  const std::vector<Column> wanted = labelled ? labels() : std::vector<Column>();
  if (labelled && wanted.size() <= 1) {
    add("label", ColumnRole::kLabel);
    add("weight", ColumnRole::kWeight);
  }
  for (Column label : wanted) {
    if (label.label_number == 0) continue;
    const std::string name = input_name(label);
    all.push_back(input("label." + name, {label}));
    label.part = Part::kKnown;
    all.push_back(input("label." + name + ".known", {label}));
    for (const Column& weight : columns) {
      if (is_weight_of(weight, label.name)) all.push_back(input("weight." + name, {weight}));
    }
  }
  for (const Column& column : columns) {
    if (column.role != ColumnRole::kList && column.role != ColumnRole::kNumberList) continue;
    all.push_back(input(input_name(column), {column}));
  }
  return all;
}

std::string Schema::describe() const {
  std::string text;
  for (const Column& label : labels()) {
    const Task task = label.task;
    const Names& classes = label.classes;
    text += fmt::format("label: {} ({}", label.name, to_string(task));
    if (task == Task::kBinary) text += fmt::format(", {} against {}", classes[1], classes[0]);
    if (task == Task::kMulticlass) text += ": " + listed(classes);
    text += ")\n";
  }
  std::map<std::string, Names> groups;
  for (const Column& column : columns) {
    if (column.role != ColumnRole::kLabel) groups[treatment_of(column)].push_back(column.title());
  }
  for (const auto& [treatment, names] : groups) {
    text += fmt::format("{} ({}): {}\n", treatment, names.size(), listed(names));
  }
  if (!text.empty()) text.pop_back();
  return text;
}

std::vector<Input> fit_to(const Program& program, const std::vector<Input>& inputs) {
  const auto has_input = [&](const std::string& name) {
    return program.has_var(name) && program.var(name).role == Role::kInput;
  };
  std::vector<Input> fitted;
  for (Input input : inputs) {
    // A program of the user's own is free to name an input after its list.
    if (!has_input(input.name) && input.name.starts_with("list.")) {
      input.name = input.columns[0].title();
      if (std::ranges::find(inputs, input.name, &Input::name) != inputs.end()) continue;
    }
    if (!has_input(input.name)) continue;
    const Type& wanted = program.var(input.name).type;
    const bool fits =
        wanted.kind == input.type.kind && wanted.shape.rank() > 0 && wanted.shape[0] == kBatch &&
        (wanted.dtype == input.type.dtype || input.columns[0].role == ColumnRole::kLabel) &&
        (wanted.kind == VarKind::kRagged ? wanted.shape.rank() == 2
                                         : wanted.shape.with_rows(1).is_static() &&
                                               wanted.shape.row_size() == input.type.shape[1]);
    if (!fits) {
      fail("input '{}' is {}, but its columns give {}", input.name, to_string(wanted),
           to_string(input.type));
    }
    input.type = wanted;
    fitted.push_back(std::move(input));
  }
  if (fitted.empty() && !inputs.empty()) {
    Names names;
    for (const Input& input : inputs) names.push_back(input.name);
    fail("the program has none of the inputs that the data fills: {}", listed(names));
  }
  return fitted;
}

}  // namespace cleave::data
