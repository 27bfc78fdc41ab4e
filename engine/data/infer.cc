// Makes a schema from a sample of the data and from what the user says.

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "engine/data/binding.h"
#include "engine/data/inference.h"
#include "engine/data/scaling.h"
#include "engine/data/task.h"

namespace cleave::data {
namespace {

constexpr int64_t kSchemaRows = 200'000;

std::string usual_label(const Sample& sample, const Roles& roles, const std::string& source) {
  for (const char* name : {"label", "click", "clicked", "clk", "rating"}) {
    const auto is_it = [&](const std::string& other) { return column_key(other) == name; };
    if (sample.index.contains(name) && std::ranges::none_of(roles.ignore, is_it)) return name;
  }
  if (!roles.needs_label) return {};
  fail("say which column of {} is the label with --label. Its columns are {}", source,
       listed(sample.names()));
}

bool is_user_or_item(const Column& column) {
  return column.role == ColumnRole::kCategorical && !column.is_context;
}

// Numbers that may be ids stand in for a user or an item that nothing else names.
void find_user_and_item(Uses& columns) {
  int64_t found = std::ranges::count_if(columns, is_user_or_item);
  for (Column& column : columns) {
    if (found >= 2 || !column.is_context || column.part != Part::kWhole) continue;
    column.is_context = false;
    ++found;
  }
}

// No model could read the weights of a list that is not there.
void ignore_lone_weights(Uses& columns) {
  for (Column& column : columns) {
    const auto is_its_list = [&](const Column& list) {
      return list.role == ColumnRole::kList &&
             list.name + std::string(kWeightsSuffix) == column.title();
    };
    if (column.role == ColumnRole::kNumberList && std::ranges::none_of(columns, is_its_list)) {
      column = {.name = column.name, .reason = "the weights of no list"};
    }
  }
}

// With their tasks, in the order in which they were named.
Uses choose_labels(Inference& inference, const Roles& roles) {
  std::vector<int> places;
  std::map<int, Roles> own;
  for (const std::string& name : roles.labels()) {
    const int place = inference.place_of(name);
    if (own.emplace(place, roles).second) places.push_back(place);
  }
  const auto roles_of = [&](const std::string& name, std::string_view option) -> Roles& {
    const auto found = own.find(inference.place_of(name));
    if (found == own.end()) fail("{} names {}, which is not a label", option, shown(name));
    return found->second;
  };
  for (const auto& [name, task] : roles.task_of) roles_of(name, "task").task = task;
  for (const auto& [name, classes] : roles.classes_of) roles_of(name, "classes").classes = classes;
  for (const auto& [name, weight] : roles.weight_of) roles_of(name, "weight");
  Uses labels;
  for (const int place : places) {
    labels.push_back(choose_task(inference.profile(place), own.at(place)));
    if (places.size() > 1) labels.back().label_number = static_cast<int>(labels.size());
  }
  return labels;
}

void give_tasks(Uses& columns, const Uses& labels) {
  for (Column& column : columns) {
    if (column.role != ColumnRole::kLabel) continue;
    const Column& label = *std::ranges::find(labels, column.name, &Column::name);
    column.label_number = label.label_number;
    if (label.task == Task::kRegression) continue;
    const Column read = std::exchange(column, label);
    column.list_separators = read.list_separators;
    column.has_gaps = read.has_gaps && label.label_number > 0;
  }
}

// The format's own weights give way to those that the user names.
void give_weights(Uses& columns, const Inference& inference, const Roles& roles, bool has_several) {
  if (roles.weight.empty() && roles.weight_of.empty()) return;
  if (!roles.weight.empty() && !roles.weight_of.empty()) {
    fail("name one weight for all labels, or one for each, but not both");
  }
  for (Column& column : columns) {
    if (column.role != ColumnRole::kWeight) continue;
    if (!inference.given_role(inference.place_of(column.name))) column = {.name = column.name};
    for (const auto& [label, weight] : roles.weight_of) {
      if (!has_several || inference.place_of(weight) != inference.place_of(column.name)) continue;
      column.weighs.push_back(inference.sample().columns[inference.place_of(label)].name);
    }
  }
}

}  // namespace

Schema infer_schema(const Sources& sources, Roles roles, const ReadOptions& read) {
  Inference inference(sources, roles, read, {}, kSchemaRows, true);
  const Sample& sample = inference.sample();
  if (sample.rows() == 0) fail("there are no samples in {}", sources[0].name);
  if (roles.label.empty()) roles.label = usual_label(sample, roles, sources[0].name);
  // A command line cannot tell these from one name with commas in it.
  if (const std::string joined = fmt::to_string(fmt::join(roles.labels(), ","));
      sample.index.contains(joined)) {
    roles.label = joined;
    roles.more_labels.clear();
  }
  inference.follow(roles);

  Schema schema = inference.empty_schema();
  const Uses labels = choose_labels(inference, roles);
  LabelViews views;
  if (!labels.empty()) {
    views = views_of(inference.profile(inference.place_of(roles.label)), labels[0].task);
  }
  std::vector<int> places(sample.columns.size());
  std::iota(places.begin(), places.end(), 0);
  schema.columns = inference.infer(places, std::move(views));
  give_tasks(schema.columns, labels);
  give_weights(schema.columns, inference, roles, labels.size() > 1);
  find_user_and_item(schema.columns);
  ignore_lone_weights(schema.columns);
  if (schema.inputs(false).empty()) {
    fail(
        "{} has no column to learn from besides the label. If its columns were not told apart, "
        "pass --separator; to use one that is ignored, --categorical or --numeric:\n{}",
        sources[0].name, schema.describe());
  }
  return schema;
}

Schema grow_schema(Schema schema, const Sources& sources, Roles roles) {
  roles.label.clear();
  roles.more_labels.clear();
  roles.weight.clear();
  roles.weight_of.clear();
  Inference inference(sources, roles, schema.read, expected_of(schema, schema.inputs()),
                      kSchemaRows, true);
  inference.follow(roles);
  const Sample& sample = inference.sample();

  // A column that had nothing to learn from may have filled since.
  Uses kept = schema.columns;
  std::erase_if(kept, [&](const Column& column) {
    return !column.reason.empty() && !column.is_key && !column.is_of_version_1 &&
           sample.index.contains(column.name);
  });
  ColumnIndex known;
  LabelViews labels;
  for (Column& column : kept) {
    known.add(column.name);
    if (!sample.index.contains(column.name)) continue;
    const int place = inference.place_of(column.name);
    column.is_optional |= sample.columns[place].is_optional && !column.is_of_version_1;
    if (column.role == ColumnRole::kLabel && column.label_number <= 1) {
      labels = views_of(inference.profile(place), column.task);
    }
  }
  std::vector<int> places;
  for (int place = 0; place < std::ssize(sample.columns); ++place) {
    if (!known.contains(sample.columns[place].name)) places.push_back(place);
  }
  if (places.empty()) return schema;
  for (Column& column : inference.infer(places, std::move(labels))) {
    column.is_context = column.role == ColumnRole::kCategorical;
    column.is_optional = true;  // earlier files lack it
    if (column.role == ColumnRole::kWeight) column = {.name = column.name};
    kept.push_back(std::move(column));
  }
  ignore_lone_weights(kept);
  schema.columns = std::move(kept);
  schema.fields = sample.fields;
  schema.version = Schema().version;
  return schema;
}

}  // namespace cleave::data
