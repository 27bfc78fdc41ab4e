#include "engine/data/inference.h"

#include <algorithm>

#include "engine/data/scaling.h"
#include "formats/threads.h"
#include "framework/base/log.h"

namespace cleave::data {
namespace {

Expected with_names_of(const Roles& roles, Expected expected) {
  Names& names = expected.names;
  names.insert(names.end(), {roles.label, roles.weight});
  for (const auto& [label, weight] : roles.weight_of) names.push_back(weight);
  std::vector<Names> groups = roles.shared;
  groups.insert(groups.end(), {roles.more_labels, roles.categorical, roles.numeric, roles.lists,
                               roles.ids, roles.ignore});
  for (const Names& group : groups) names.insert(names.end(), group.begin(), group.end());
  std::erase(names, "");
  expected.lists.insert(expected.lists.end(), roles.lists.begin(), roles.lists.end());
  return expected;
}

void check_task(const std::string& task) {
  if (task != "binary" && task != "multiclass" && task != "regression") {
    fail("task must be binary, multiclass or regression, got {}", shown(task));
  }
}

}  // namespace

Inference::Inference(const Sources& sources, const Roles& roles, ReadOptions read,
                     Expected expected, int64_t rows, bool searches)
    : read_(std::move(read)), scaling_(roles.scaling.empty() ? "auto" : roles.scaling) {
  if (!roles.task.empty()) check_task(roles.task);
  for (const auto& [label, task] : roles.task_of) check_task(task);
  check_scaling(scaling_);
  for (const auto& [name, scaling] : roles.scaling_of) check_scaling(scaling);
  sample_ = take_sample(sources, read_, with_names_of(roles, std::move(expected)), rows, searches);
  source_ = sources[0].name;
  profiles_.resize(sample_.columns.size());
}

int Inference::place_of(const std::string& name) const {
  const bool slots = sample_.format == "slot";
  const int own = slots ? 0 : static_cast<int>(sample_.fields.size());
  if (const auto place = sample_.index.find_name_or_place(name, own)) return *place;
  const bool numbered = own > 0 && sample_.fields[0] == "1";
  fail("{} has no column {}. Its columns are {}{}", source_, shown(name), listed(sample_.names()),
       numbered ? ", since it has no header; name them with --columns" : "");
}

const Profile& Inference::profile(int place) {
  std::optional<Profile>& profile = profiles_[place];
  if (!profile) profile = profile_of(sample_, place);
  return *profile;
}

std::optional<ColumnRole> Inference::given_role(int place) const {
  const auto found = given_.find(place);
  return found == given_.end() ? std::nullopt : std::optional(found->second);
}

Schema Inference::empty_schema() const {
  Schema schema{.read = read_, .fields = sample_.fields, .dialect = sample_.dialect};
  // Such a file says so itself.
  if (read_.format == "parquet" || read_.format == "arrow" || read_.format == "jsonl") {
    schema.read.format.clear();
  }
  if (sample_.is_criteo && sample_.format == "csv" && read_.columns.empty()) {
    schema.read.format = "criteo";
  }
  return schema;
}

void Inference::follow(const Roles& roles) {
  const auto give = [&](const Names& names, ColumnRole role) {
    for (const std::string& name : names) {
      if (name.empty()) continue;
      if (given_.emplace(place_of(name), role).first->second != role) {
        fail("column {} is given two roles", shown(name));
      }
    }
  };
  give(roles.labels(), ColumnRole::kLabel);
  give({roles.weight}, ColumnRole::kWeight);
  for (const auto& [label, weight] : roles.weight_of) give({weight}, ColumnRole::kWeight);
  give(roles.categorical, ColumnRole::kCategorical);
  give(roles.numeric, ColumnRole::kNumeric);
  give(roles.lists, ColumnRole::kList);
  give(roles.ignore, ColumnRole::kIgnored);
  for (const Names& group : roles.shared) {
    for (const std::string& name : group) {
      hashed_as_[place_of(name)] = name_and_type(sample_.columns[place_of(group[0])].name).first;
    }
  }
  for (const std::string& name : roles.ids) hashed_as_[place_of(name)].clear();
  for (const auto& [name, scaling] : roles.scaling_of) scaling_of_[place_of(name)] = scaling;
}

ColumnUses Inference::uses(int place, const std::string& scaling) {
  ColumnUses::Options options{source_, read_.list_separator, scaling, std::nullopt, labels_};
  if (scaling_of_.contains(place)) options.scaling = scaling_of_.at(place);
  if (hashed_as_.contains(place)) options.hashed_as = hashed_as_.at(place);
  return {profile(place), std::move(options)};
}

Uses Inference::infer(const std::vector<int>& places, LabelViews labels) {
  labels_ = std::move(labels);
  std::vector<Uses> found(places.size());
  in_parallel(places.size(), [&](int64_t i, int /*slot*/) {
    const std::optional<ColumnRole> role = given_role(places[i]);
    const ColumnUses column = uses(places[i], scaling_);
    found[i] = role ? column.given(*role) : column.inferred();
    // Two columns of one name cannot be told apart.
    if (found[i][0].role != ColumnRole::kIgnored) (void)sample_.index.find(found[i][0].name);
  });
  Uses all;
  for (Uses& each : found) std::ranges::move(each, std::back_inserter(all));
  for (const Column& column : all) {
    if (!column.is_key || !sample_.starts_a_stream) continue;
    log_line(LogLevel::kWarning,
             fmt::format("column {} seems to be each event's own key, and is ignored. If its "
                         "values will recur, name it in --categorical",
                         shown(column.name)));
  }
  return all;
}

}  // namespace cleave::data
