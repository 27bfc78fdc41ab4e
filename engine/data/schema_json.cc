// A schema as JSON. One of version 1 is written back as it was read.

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/data/schema.h"

namespace cleave::data {
namespace {

using Json = nlohmann::json;

constexpr int kMaxWidth = 1 << 20;
constexpr std::array<std::string_view, 9> kRoleNames{"ignored",     "label",       "weight",
                                                     "numeric",     "categorical", "list",
                                                     "number list", "text",        "text list"};
constexpr std::array<std::string_view, 3> kTaskNames{"binary", "multiclass", "regression"};
constexpr std::array<std::string_view, 7> kPartNames{"whole",   "hour",  "weekday", "keys",
                                                     "weights", "known", "order"};
constexpr std::array<std::string_view, 6> kTimeFormatNames{"usual",  "month first",  "day first",
                                                           "digits", "short digits", "days"};
constexpr std::array<std::pair<const char*, bool Column::*>, 6> kFlags{{
    {"optional", &Column::is_optional},
    {"gaps", &Column::has_gaps},
    {"required", &Column::is_required},
    {"context", &Column::is_context},
    {"version_1", &Column::is_of_version_1},
    {"missing_entries", &Column::keeps_missing_entries},
}};

template <typename Enum, size_t N>
Enum named(const std::array<std::string_view, N>& names, const std::string& name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) fail("unknown value {}", shown(name));
  return static_cast<Enum>(found - names.begin());
}

Json task_of(const Column& label) {
  return {{"task", to_string(label.task)}, {"classes", label.classes}};
}

void read_task(const Json& json, Column& label) {
  label.task = named<Task>(kTaskNames, json.at("task"));
  label.classes = json.at("classes");
  if (label.task == Task::kBinary && label.classes.size() != 2) {
    fail("a binary task has two classes");
  }
}

Json json_of(const Column& column, int version) {
  Json json{{"name", column.title()}, {"role", to_string(column.role)}};
  if (holds_categories(column.role)) json["hashed_as"] = column.hashed_as;
  if (column.list_separators != " " && (version > 1 || column.list_separators.size() == 1)) {
    json["list_separator"] = column.list_separators;
  }
  if (!column.reason.empty()) json["reason"] = column.reason;
  const bool is_scaled = column.role == ColumnRole::kNumeric ||
                         (column.role == ColumnRole::kNumberList && version > 1);
  if (is_scaled || column.role == ColumnRole::kLabel ||
      (column.role == ColumnRole::kWeight && version > 1)) {
    json["center"] = column.center;
    json["spread"] = column.spread;
  }
  if (is_scaled) json["log"] = column.log;
  if (column.role == ColumnRole::kNumeric) json["width"] = column.width;
  if (version == 1) return json;

  if (column.part != Part::kWhole) {
    json["column"] = column.name;
    json["part"] = kPartNames[static_cast<size_t>(column.part)];
  }
  if (column.time_format != TimeFormat::kUsual) {
    json["time_format"] = kTimeFormatNames[static_cast<size_t>(column.time_format)];
  }
  if (column.label_number > 0) {
    json["label_number"] = column.label_number;
    json.update(task_of(column));
  }
  if (!column.weighs.empty()) json["weighs"] = column.weighs;
  if (!column.padding.empty()) json["padding"] = column.padding;
  if (std::isfinite(column.limit)) json["limit"] = column.limit;
  for (const auto& [key, flag] : kFlags) {
    if (column.*flag) json[key] = true;
  }
  return json;
}

Column column_of(const Json& json, int version) {
  Column column{
      .name = json.at(json.contains("column") ? "column" : "name"),
      .role = named<ColumnRole>(kRoleNames, json.at("role")),
      .part = named<Part>(kPartNames, json.value("part", "whole")),
      .reason = json.value("reason", ""),
      .hashed_as = json.value("hashed_as", ""),
      .time_format = named<TimeFormat>(kTimeFormatNames, json.value("time_format", "usual")),
      .list_separators = json.value("list_separator", " "),
      .padding = json.value("padding", ""),
      .log = json.value("log", false),
      .center = json.value("center", 0.0),
      .spread = json.value("spread", 1.0),
      .limit = json.value("limit", Column().limit),
      .label_number = json.value("label_number", 0),
      .weighs = json.value("weighs", Names())};
  for (const auto& [key, flag] : kFlags) column.*flag = json.value(key, false);
  column.is_key = column.reason == kKeyReason;
  column.is_of_version_1 |= version == 1;
  const double width = json.value("width", 1.0);
  if (column.spread <= 0 || column.limit <= 0 || width < 1 || width > kMaxWidth) {
    fail("column {} has an impossible spread, limit or width", shown(column.name));
  }
  column.width = static_cast<int>(width);
  return column;
}

Json json_of(const ReadOptions& read) {
  Json json{{"format", read.format},         {"separator", read.separator},
            {"columns", read.columns},       {"decimal", read.decimal},
            {"slot_order", read.slot_order}, {"encoding", read.encoding}};
  if (read.header) json["header"] = *read.header;
  if (read.quotes) json["quotes"] = *read.quotes;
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
  if (json.contains("quotes")) read.quotes = json.at("quotes").get<bool>();
  check(read);
  return read;
}

Json json_of(const Dialect& dialect) {
  Json json{{"decimal", std::string{dialect.decimal}}};
  if (dialect.separator) json["separator"] = std::string{*dialect.separator};
  return json;
}

Dialect dialect_of(const Json& json) {
  Dialect dialect{.decimal = json.at("decimal") == "," ? ',' : '.'};
  if (json.contains("separator")) dialect.separator = json.at("separator").get<std::string>().at(0);
  return dialect;
}

}  // namespace

std::string_view to_string(Task task) { return kTaskNames[static_cast<size_t>(task)]; }
std::string_view to_string(ColumnRole role) { return kRoleNames[static_cast<size_t>(role)]; }

std::string Column::title() const {
  if (part == Part::kWhole || part == Part::kKeys) return name;
  return fmt::format("{}.{}", name, kPartNames[static_cast<size_t>(part)]);
}

std::string Schema::to_json(const std::vector<Column>& listed) const {
  Json json{{"version", version}, {"read", json_of(read)}, {"columns", Json::array()}};
  // Each of several labels has its task beside it, and a sole one here.
  const std::vector<Column> all = labels();
  if (all.size() <= 1) json.update(task_of(all.empty() ? Column() : all[0]));
  for (const Column& column : listed) json["columns"].push_back(json_of(column, version));
  if (version > 1) {
    json["fields"] = fields;
    json["dialect"] = json_of(dialect);
  }
  return json.dump(1, ' ', false, Json::error_handler_t::replace);
}

Schema Schema::from_json(std::string_view text) {
  try {
    const Json json = Json::parse(text);
    const int latest = Schema().version;
    if (json.at("version") != 1 && json.at("version") != latest) {
      fail("it has version {}, and this release reads up to {}", json.at("version").dump(), latest);
    }
    Schema schema{.read = read_options_of(json.at("read")), .version = json.at("version")};
    for (const Json& saved : json.at("columns")) {
      Column& column = schema.columns.emplace_back(column_of(saved, schema.version));
      if (column.role == ColumnRole::kLabel)
        read_task(column.label_number > 0 ? saved : json, column);
      if (schema.version == 1) schema.fields.push_back(column.name);
    }
    if (schema.version > 1) {
      schema.fields = json.at("fields");
      schema.dialect = dialect_of(json.at("dialect"));
    }
    return schema;
  } catch (const std::exception& error) {
    fail("this is not a usable schema: {}", error.what());
  }
}

}  // namespace cleave::data
