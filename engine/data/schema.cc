#include "engine/data/schema.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "engine/data/cell.h"
#include "engine/data/record_reader.h"

namespace cleave::data {
namespace {

using Json = nlohmann::json;

constexpr int kVersion = 1;
constexpr int kMaxWidth = 1 << 20;
constexpr std::array<std::string_view, 8> kRoleNames{
    "ignored", "label", "weight", "numeric", "categorical", "list", "number list", "text"};
constexpr std::array<std::string_view, 3> kTaskNames{"binary", "multiclass", "regression"};

template <typename Enum, size_t N>
Enum named(const std::array<std::string_view, N>& names, const std::string& name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) fail("unknown value {}", shown(name));
  return static_cast<Enum>(found - names.begin());
}

std::string_view name_of(ColumnRole role) { return kRoleNames[static_cast<size_t>(role)]; }

bool holds_categories(ColumnRole role) {
  return role == ColumnRole::kCategorical || role == ColumnRole::kList;
}

std::string treatment_of(const Column& column) {
  std::string text(name_of(column.role));
  if (!column.reason.empty()) {
    text += ", " + column.reason;
  } else if (column.role == ColumnRole::kNumeric) {
    if (column.log) text += ", log";
    if (column.center != 0 || column.spread != 1) text += ", standardised";
  } else if (holds_categories(column.role) && column.hashed_as.empty()) {
    text += ", ids as they are";
  } else if (holds_categories(column.role) && column.hashed_as != column.name) {
    text += ", with the ids of " + column.hashed_as;
  }
  return text;
}

Json json_of(const Column& column) {
  Json json{{"name", column.name}, {"role", name_of(column.role)}};
  if (holds_categories(column.role)) json["hashed_as"] = column.hashed_as;
  if (column.list_separator != ' ') json["list_separator"] = std::string(1, column.list_separator);
  if (!column.reason.empty()) json["reason"] = column.reason;
  if (column.role == ColumnRole::kNumeric || column.role == ColumnRole::kLabel) {
    json["center"] = column.center;
    json["spread"] = column.spread;
  }
  if (column.role == ColumnRole::kNumeric) {
    json["log"] = column.log;
    json["width"] = column.width;
  }
  return json;
}

Column column_of(const Json& json) {
  Column column{.name = json.at("name"),
                .role = named<ColumnRole>(kRoleNames, json.at("role")),
                .reason = json.value("reason", ""),
                .hashed_as = json.value("hashed_as", ""),
                .list_separator = json.value("list_separator", " ")[0],
                .log = json.value("log", false),
                .center = json.value("center", 0.0),
                .spread = json.value("spread", 1.0)};
  const double width = json.value("width", 1.0);
  if (column.spread <= 0 || width < 1 || width > kMaxWidth) {
    fail("column {} has an impossible spread or width", shown(column.name));
  }
  column.width = static_cast<int>(width);
  return column;
}

Json json_of(const ReadOptions& read) {
  Json json{{"format", read.format},         {"separator", read.separator},
            {"columns", read.columns},       {"decimal", read.decimal},
            {"slot_order", read.slot_order}, {"encoding", read.encoding}};
  if (read.header) json["header"] = *read.header;
  return json;
}

ReadOptions read_options_of(const Json& json) {
  ReadOptions read{.format = json.at("format"),
                   .separator = json.at("separator"),
                   .columns = json.at("columns"),
                   .decimal = json.at("decimal"),
                   .slot_order = json.at("slot_order"),
                   .encoding = json.at("encoding")};
  if (json.contains("header")) read.header = json.at("header").get<bool>();
  check(read);
  return read;
}

}  // namespace

std::string_view to_string(Task task) { return kTaskNames[static_cast<size_t>(task)]; }

void Schema::read_with(const ReadOptions& options) {
  read = options;
  if (options.list_separator.empty()) return;
  for (Column& column : columns) column.list_separator = options.list_separator[0];
}

Names Schema::names() const {
  Names names;
  for (const Column& column : columns) names.push_back(column.name);
  return names;
}

std::vector<Column> Schema::with_role(ColumnRole role) const {
  std::vector<Column> found = columns;
  std::erase_if(found, [&](const Column& column) { return column.role != role; });
  return found;
}

Input Schema::input(std::string name, std::vector<Column> parts) const {
  const ColumnRole role = parts.at(0).role;
  int64_t width = 0;
  for (const Column& part : parts) width += part.role == ColumnRole::kNumeric ? part.width : 1;
  Type type = dense({kBatch, width});
  if (holds_categories(role) || (role == ColumnRole::kLabel && task == Task::kMulticlass)) {
    type.dtype = DType::kInt64;
  }
  if (role == ColumnRole::kText) type.dtype = DType::kByte;
  if (role == ColumnRole::kList || role == ColumnRole::kNumberList || role == ColumnRole::kText) {
    type.kind = VarKind::kRagged;
    type.shape[1] = kDynamic;
  }
  return {std::move(name), std::move(parts), type};
}

std::vector<Input> Schema::inputs(bool labelled) const {
  std::vector<Input> all;
  const auto add = [&](const char* name, ColumnRole role) {
    std::vector<Column> parts = with_role(role);
    if (!parts.empty()) all.push_back(input(name, std::move(parts)));
  };
  add("ids", ColumnRole::kCategorical);
  add("dense", ColumnRole::kNumeric);
  if (labelled) {
    add("label", ColumnRole::kLabel);
    add("weight", ColumnRole::kWeight);
  }
  for (const Column& column : columns) {
    if (column.role != ColumnRole::kList && column.role != ColumnRole::kNumberList) continue;
    if (std::ranges::find(all, column.name, &Input::name) != all.end()) {
      fail("the list column {} has the name of another input; rename it with --columns",
           shown(column.name));
    }
    all.push_back(input(column.name, {column}));
  }
  return all;
}

std::string Schema::describe() const {
  std::string text;
  for (const Column& label : with_role(ColumnRole::kLabel)) {
    text += fmt::format("label: {} ({}", label.name, to_string(task));
    if (task == Task::kBinary) text += fmt::format(", {} against {}", classes[1], classes[0]);
    if (task == Task::kMulticlass) text += ": " + listed(classes);
    text += ")\n";
  }
  std::map<std::string, Names> groups;
  for (const Column& column : columns) {
    if (column.role != ColumnRole::kLabel) groups[treatment_of(column)].push_back(column.name);
  }
  for (const auto& [treatment, names] : groups) {
    text += fmt::format("{} ({}): {}\n", treatment, names.size(), listed(names));
  }
  if (!text.empty()) text.pop_back();
  return text;
}

std::string Schema::to_json() const {
  Json json{{"version", kVersion},
            {"task", to_string(task)},
            {"classes", classes},
            {"read", json_of(read)},
            {"columns", Json::array()}};
  for (const Column& column : columns) json["columns"].push_back(json_of(column));
  return json.dump(1);
}

Schema Schema::from_json(std::string_view text) {
  try {
    const Json json = Json::parse(text);
    if (json.at("version") != kVersion) {
      fail("it has version {}, and this release reads {}", json.at("version").dump(), kVersion);
    }
    Schema schema{.task = named<Task>(kTaskNames, json.at("task")),
                  .classes = json.at("classes"),
                  .read = read_options_of(json.at("read"))};
    for (const Json& column : json.at("columns")) schema.columns.push_back(column_of(column));
    if (schema.task == Task::kBinary && schema.classes.size() != 2) {
      fail("a binary task has two classes");
    }
    return schema;
  } catch (const std::exception& error) {
    fail("this is not a usable schema: {}", error.what());
  }
}

std::vector<Input> fit_to(const Program& program, const std::vector<Input>& inputs) {
  std::vector<Input> fitted;
  for (Input input : inputs) {
    if (!program.has_var(input.name) || program.var(input.name).role != Role::kInput) continue;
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
