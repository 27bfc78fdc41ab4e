// Fills the inputs of a user's own program from the columns that the user names.

#include <algorithm>

#include "engine/data/inference.h"
#include "engine/data/targets.h"
#include "engine/data/task.h"

namespace cleave::data {
namespace {

constexpr int64_t kSelectionRows = 10'000;

ColumnRole role_for(const Type& type) {
  const bool ids = type.dtype == DType::kInt64;
  if (type.kind == VarKind::kRagged) return ids ? ColumnRole::kList : ColumnRole::kNumberList;
  return ids ? ColumnRole::kCategorical : ColumnRole::kNumeric;
}

// Without a program, an input takes the role that suits all its columns.
ColumnRole common_role(Inference& inference, const Names& columns) {
  ColumnRole common = ColumnRole::kNumeric;
  for (const std::string& name : columns) {
    const int place = inference.place_of(name);
    const std::optional<ColumnRole> given = inference.given_role(place);
    const bool is_given = given && given != ColumnRole::kIgnored;
    common = std::max(common, is_given ? *given : inference.uses(place, "none").plain_role());
  }
  return common;
}

Names inputs_of(const Program& program) {
  Names names;
  for (const Var& var : program.vars()) {
    if (var.role == Role::kInput) names.push_back(var.name);
  }
  return names;
}

void check_inputs(const InputColumns& inputs, const Program* program) {
  if (inputs.empty()) fail("inputs names no input");
  const Names known = program == nullptr ? Names() : inputs_of(*program);
  for (const auto& [name, columns] : inputs) {
    if (columns.empty()) fail("input '{}' has no columns", name);
    if (program != nullptr && std::ranges::find(known, name) == known.end()) {
      fail("the program has no input '{}'. Its inputs are {}", name, listed(known));
    }
  }
}

// The user's own model gets numeric labels as they are written, but for -1 and 1.
Column choose_own_task(const Profile& label, Roles roles) {
  if (roles.task.empty() && roles.classes.empty() && !label.sample->is_criteo &&
      label.holds_numbers() && !holds_signs(label)) {
    roles.task = "regression";
  }
  return choose_task(label, roles);
}

}  // namespace

Selection select_columns(const Sources& sources, const InputColumns& inputs, const Program* program,
                         Roles roles, const ReadOptions& read, bool is_final) {
  check_inputs(inputs, is_final ? program : nullptr);
  if (roles.labels().size() > 1 ||
      !(roles.task_of.empty() && roles.classes_of.empty() && roles.weight_of.empty())) {
    fail("several labels need a schema; or else give each an input of its own");
  }
  if (roles.scaling.empty()) roles.scaling = "none";
  const auto label_input = inputs.find("label");
  if (roles.label.empty() && label_input != inputs.end() && label_input->second.size() == 1) {
    roles.label = label_input->second[0];
  }
  Expected expected;
  for (const auto& [name, columns] : inputs) {
    expected.names.insert(expected.names.end(), columns.begin(), columns.end());
  }
  Inference inference(sources, roles, read, expected, kSelectionRows, false);
  Selection selection{.schema = inference.empty_schema()};
  if (inference.sample().columns.empty()) return selection;

  // A name in `scaling_of` is an input's before it is a column's.
  const std::map<std::string, std::string> scaling_of = roles.scaling_of;
  std::erase_if(roles.scaling_of, [&](const auto& each) { return inputs.contains(each.first); });
  inference.follow(roles);
  const int label = roles.label.empty() ? -1 : inference.place_of(roles.label);
  Uses& all = selection.schema.columns;
  for (const SampleColumn& column : inference.sample().columns)
    all.push_back({.name = column.name});
  if (label >= 0) all[label] = choose_own_task(inference.profile(label), roles);

  const Names declared = program == nullptr ? Names() : inputs_of(*program);
  const Names targets = program == nullptr ? Names() : labels_and_weights(*program);
  for (const auto& [name, columns] : inputs) {
    const bool is_declared = std::ranges::find(declared, name) != declared.end();
    const int first = inference.place_of(columns[0]);
    const ColumnRole role = columns.size() == 1 && first == label ? ColumnRole::kLabel
                            : is_declared ? role_for(program->var(name).type)
                                          : common_role(inference, columns);
    const bool is_target =
        is_declared ? std::ranges::find(targets, name) != targets.end()
                    : name == "label" || (columns.size() == 1 &&
                                          inference.given_role(first) == ColumnRole::kWeight);
    const std::string scaling = scaling_of.contains(name)                 ? scaling_of.at(name)
                                : is_target && role != ColumnRole::kLabel ? "none"
                                                                          : roles.scaling;
    if (role == ColumnRole::kLabel && scaling_of.contains(name) && scaling != "none") {
      fail("input '{}' is the label, which is not scaled", name);
    }
    std::vector<Column> parts;
    for (const std::string& column : columns) {
      const int place = inference.place_of(column);
      const bool has_classes = role == ColumnRole::kLabel && all[label].task != Task::kRegression;
      Column& part =
          parts.emplace_back(inference.uses(place, has_classes ? "none" : scaling).whole(role));
      if (has_classes) {
        part.task = all[label].task;
        part.classes = all[label].classes;
      }
      part.is_required = is_target;
      if (is_target && role == ColumnRole::kCategorical) part.hashed_as.clear();
      (void)inference.sample().index.find(part.name);  // refuses two columns of one name
    }
    selection.inputs.push_back(Schema::input(name, std::move(parts)));
  }
  if (program != nullptr && is_final) selection.inputs = fit_to(*program, selection.inputs);
  return selection;
}

void check_read_alike(const std::vector<Input>& read, const std::vector<Input>& wanted,
                      const Names& names, const Names& gaps) {
  const auto reading_of = [](const Column& column) -> std::string_view {
    if (holds_categories(column.role) && !column.hashed_as.empty()) return "hashed categories";
    return column.log ? "the logs of numbers" : "numbers as they are";
  };
  for (size_t i = 0; i < std::min(read.size(), wanted.size()); ++i) {
    const std::string& name = read[i].name;
    if (std::ranges::find(names, name) == names.end()) continue;
    for (size_t k = 0; k < read[i].columns.size(); ++k) {
      const Column& given = read[i].columns[k];
      const Column& own = wanted[i].columns[k];
      if (own.is_required && std::ranges::find(gaps, name) != gaps.end()) {
        fail(
            "input '{}' is a label or a weight, and column {} is missing in a sample of this batch",
            name, shown(own.name));
      }
      if (reading_of(given) == reading_of(own)) continue;
      fail(
          "input '{}' takes column {} as {}, but this batch has {}, since it was read without the "
          "program. Loop over dataset.batches(program=program)",
          name, shown(own.name), reading_of(own), reading_of(given));
    }
  }
}

}  // namespace cleave::data
