// JSON lines: an object on each line, whose keys are the columns.

#include "formats/json_layout.h"

#include <simdjson.h>

#include <algorithm>
#include <set>

namespace cleave::data {
namespace {

namespace dom = simdjson::dom;
using Kind = dom::element_type;

// Python writes NaN and Infinity, which JSON lacks. As strings they mean the same to us.
std::string with_quoted_words(std::string_view text) {
  std::string quoted;
  bool inside = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto is_next = [&](std::string_view word) { return text.substr(i).starts_with(word); };
    const size_t word = inside                 ? 0
                        : is_next("NaN")       ? 3
                        : is_next("Infinity")  ? 8
                        : is_next("-Infinity") ? 9
                                               : 0;
    if (word > 0) {
      quoted += fmt::format("\"{}\"", text.substr(i, word));
      i += word - 1;
      continue;
    }
    quoted += text[i];
    if (text[i] == '"') inside = !inside;
    if (text[i] == '\\' && i + 1 < text.size()) quoted += text[++i];
  }
  return quoted;
}

// As pandas and polars write the entries of a map: ["a", 0.5], or {"key": "a", "value": 0.5}.
bool append_pair(dom::element entry, std::vector<dom::element>& pairs) {
  const bool is_array = entry.is_array();
  dom::element key;
  dom::element value;
  const bool is_pair = is_array ? entry.get_array().value_unsafe().size() == 2 &&
                                      entry.at(0).get(key) == simdjson::SUCCESS &&
                                      entry.at(1).get(value) == simdjson::SUCCESS &&
                                      (key.is_string() || (key.is_int64() && !value.is_int64()))
                                : entry["key"].get(key) == simdjson::SUCCESS &&
                                      entry["value"].get(value) == simdjson::SUCCESS;
  if (is_pair) pairs.insert(pairs.end(), {key, value});
  return is_pair;
}

// The keys and values of an array of pairs; otherwise none.
std::vector<dom::element> pairs_of(dom::array array) {
  std::vector<dom::element> pairs;
  for (const dom::element entry : array) {
    if (!append_pair(entry, pairs)) return {};
  }
  return pairs;
}

// Missing unless it is a single value.
[[gnu::flatten]] inline Cell single_cell_of(dom::element value, Arena& arena) {
  switch (value.type()) {
    case Kind::STRING:
      return Cell::of_text(arena.keep(trim(value.get_string().value_unsafe())));
    case Kind::INT64:
      return Cell::of_integer(value.get_int64().value_unsafe());
    case Kind::UINT64:
      return Cell::of_unsigned(value.get_uint64().value_unsafe());
    case Kind::DOUBLE:
      return Cell::of_double(value.get_double().value_unsafe());
    case Kind::BOOL:
      return Cell::of_bool(value.get_bool().value_unsafe());
    default:
      return {};
  }
}

Cell cell_of(dom::element value, Arena& arena) {
  Cells entries;
  switch (value.type()) {
    case Kind::OBJECT:
      for (const auto [key, each] : dom::object(value)) {
        entries.insert(entries.end(), {Cell::of_text(arena.keep(trim(key))), cell_of(each, arena)});
      }
      return arena.map(entries);
    case Kind::ARRAY:
      for (const dom::element each : pairs_of(value)) entries.push_back(cell_of(each, arena));
      if (!entries.empty()) return arena.map(entries);
      for (const dom::element each : dom::array(value)) entries.push_back(cell_of(each, arena));
      return arena.list(entries);
    default:
      return single_cell_of(value, arena);
  }
}

// An object is a struct, whose fields are columns such as "user.age", unless it is a column itself:
// then it is a map. In an array of structs, each field is a list.
class JsonLines final : public JsonLayout {
 public:
  JsonLines(Lines lines, const Expected& expected) {
    format = "jsonl";
    maps_.insert(expected.lists.begin(), expected.lists.end());
    std::map<std::string, Keys> objects;
    for (const Record& line : lines) {
      try {
        count_keys(parse_json_object(line.text), "", objects);
      } catch (const BadLine&) {
        continue;  // it is reported when it is read
      }
    }
    for (const auto& [name, keys] : objects) {
      const auto is_field = [prefix = name + '.'](auto& each) { return each.starts_with(prefix); };
      const bool is_map =
          keys.are_weights &&
          (keys.entries == 0 || are_maps(keys.objects, keys.distinct.size(), keys.entries));
      if (is_map && std::ranges::none_of(expected.columns, is_field)) maps_.insert(name);
    }
    learn_from(lines);
  }

  JsonLines(const Names& all, const Names& lists) : JsonLines(Lines(), Expected{.lists = lists}) {
    structs_.emplace();
    for (const std::string& name : all) {
      add_columns({name});
      for (size_t end = 0; (end = name.find('.', end)) != kNone; ++end)
        structs_->add(name.substr(0, end));
    }
  }

  void split(std::string_view text, Row& row) const override {
    row.clear();
    row.cells.resize(columns.size());
    read_into(text, row);
  }

  void read_into(std::string_view text, Row& row) const override {
    read_into(parse_json_object(text), row);
  }

  void read_into(const dom::object& object, Row& row) const override {
    Walk walk{.row = row};
    add_fields(object, walk, false);
    walk.lists.finish(row, [&](auto entries) { return row.arena.list(entries); });
  }

 private:
  struct Keys {
    std::set<std::string, std::less<>> distinct;
    size_t objects = 0;
    size_t entries = 0;
    bool are_weights = true;
  };
  struct Walk {
    Row& row;
    std::string prefix;
    int place = -1;
    Gathering lists;
  };

  static void count_keys(dom::object object, const std::string& prefix,
                         std::map<std::string, Keys>& objects) {
    for (const auto [key, value] : object) {
      if (!value.is_object()) continue;
      const std::string name = prefix + std::string(key);
      Keys& keys = objects[name];
      keys.objects += static_cast<size_t>(dom::object(value).size() > 0);
      for (const auto [inner, weight] : dom::object(value)) {
        keys.distinct.emplace(inner);
        ++keys.entries;
        keys.are_weights &= weight.is_number();
      }
      count_keys(value, name + '.', objects);
    }
  }

  static bool holds_structs(dom::element value) {
    return value.is_array() && value.at(0).is_object() && pairs_of(value).empty();
  }

  [[nodiscard]] bool may_be_struct(std::string_view name) const {
    constexpr size_t kLongest = 256;  // each field's name begins with it
    return !structs_ || (name.size() <= kLongest && structs_->contains(name));
  }

  static void forget_new_column(dom::element value, Row& row) {
    const bool is_empty = value.is_null() || (value.is_array() && dom::array(value).size() == 0);
    if (is_empty || row.new_columns.size() > 1) row.new_columns.pop_back();
  }

  // Most fields are single values in the order of the columns. False if that takes all the rest.
  [[gnu::flatten, gnu::noinline]] bool add_usual_fields(dom::object::iterator& next,
                                                        dom::object::iterator end,
                                                        Walk& walk) const {
    // Names are mostly so short that a call of memcmp would cost more.
    const auto is_same = [](char a, char b) { return a == b; };
    dom::object::iterator field = next;
    size_t place = walk.place + 1;
    for (; field != end && place < columns.size(); ++field, ++place) {
      const dom::element value = field.value();
      if (value.is_object() || value.is_array()) break;
      if (!std::ranges::equal(field.key(), columns[place], is_same)) break;
      walk.row.cells[place] = single_cell_of(value, walk.row.arena);
    }
    walk.place = static_cast<int>(place) - 1;
    next = field;
    return field != end;
  }

  void add_fields(dom::object object, Walk& walk, bool is_in_array) const {
    const size_t length = walk.prefix.size();
    const dom::object::iterator end = object.end();
    for (auto field = object.begin();
         length == 0 ? add_usual_fields(field, end, walk) : field != end; ++field) {
      const auto [key, value] = *field;
      const std::string_view name = length == 0 ? key : std::string_view(walk.prefix += key);
      if (value.is_object() && !maps_.contains(name) && may_be_struct(name)) {
        if (length == 0) walk.prefix = key;
        walk.prefix += '.';
        add_fields(value, walk, is_in_array);
      } else if (holds_structs(value) && may_be_struct(name)) {
        if (length == 0) walk.prefix = key;
        walk.prefix += '.';
        for (const dom::element each : dom::array(value)) {
          if (each.is_object()) add_fields(each, walk, true);
        }
      } else if (const int place = place_of(name, walk.place, walk.row); place >= 0) {
        walk.place = place;
        if (is_in_array) {
          walk.lists.add(place, cell_of(value, walk.row.arena));
        } else {
          walk.row.cells[place] = cell_of(value, walk.row.arena);
        }
      } else if (structs_) {
        forget_new_column(value, walk.row);
      }
      walk.prefix.resize(length);
    }
  }

  std::set<std::string, std::less<>> maps_;
  std::optional<ColumnIndex> structs_;  // if all columns are known
};

}  // namespace

dom::object parse_json_object(std::string_view text, size_t most_levels) {
  thread_local dom::parser parser;
  thread_local std::string padded;
  if (parser.max_depth() != most_levels + 1 &&
      parser.allocate(text.size(), most_levels + 1) != simdjson::SUCCESS) {
    throw std::bad_alloc();
  }
  dom::element root;
  const auto parse = [&](std::string_view json) {
    padded.assign(json).resize(json.size() + simdjson::SIMDJSON_PADDING);
    return parser.parse(padded.data(), json.size(), false).get(root);
  };
  const simdjson::error_code error = parse(text);
  if (error == simdjson::DEPTH_ERROR) reject("the JSON has more than {} levels", most_levels);
  if (error != simdjson::SUCCESS && parse(with_quoted_words(text)) != simdjson::SUCCESS) {
    reject("this is not valid JSON: {}", simdjson::error_message(error));
  }
  if (!root.is_object()) reject("expected a JSON object");
  return root.get_object().value_unsafe();
}

Cell json_cell(const dom::element& value, Arena& arena) { return single_cell_of(value, arena); }

std::unique_ptr<JsonLayout> json_layout_of(const Names& columns, const Names& lists) {
  return std::make_unique<JsonLines>(columns, lists);
}

std::unique_ptr<Layout> json_layout(Lines lines, const Expected& expected) {
  const std::string_view first = trim(lines[0].text);
  if (first.starts_with('[') || (first.starts_with('{') && !first.ends_with('}'))) {
    fail(
        "this is JSON, but not one object on each line. Save it as JSON lines, as pandas does with "
        "to_json(orient='records', lines=True)");
  }
  return std::make_unique<JsonLines>(lines, expected);
}

}  // namespace cleave::data
