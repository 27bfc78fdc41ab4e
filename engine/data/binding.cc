#include "engine/data/binding.h"

#include <algorithm>
#include <map>

#include "formats/column_names.h"
#include "framework/base/hash.h"

namespace cleave::data {
namespace {

const Partition* find_partition(const Source& source, const std::string& name) {
  const auto found =
      std::ranges::find(source.partitions, column_key(name),
                        [](const Partition& each) { return column_key(each.column); });
  return found == source.partitions.end() ? nullptr : &*found;
}

bool needs_a_value(const Column& column) {
  return column.is_required || column.role == ColumnRole::kLabel ||
         column.role == ColumnRole::kWeight;
}

// JSON may leave out what is null, but a key that is never there is more likely a renamed one.
bool may_come_later(const Layout* layout, const Column& column) {
  if (layout == nullptr || !layout->is_open()) return false;
  return layout->format != "jsonl" || column.has_gaps || column.is_optional;
}

}  // namespace

Binding::Binding(const Source& source, std::shared_ptr<Layout> layout,
                 const std::vector<Input>& inputs)
    : source(&source), layout(layout), decimal(layout ? layout->dialect.decimal : '.') {
  const Names& names = layout ? layout->columns : source.table_columns;
  const int own = static_cast<int>(names.size());
  ColumnIndex index(names);
  std::map<int, int> table_places;
  const auto place_of = [&](const Column& column) -> std::optional<Place> {
    std::optional<int> place = column.role == ColumnRole::kText
                                   ? index.find_name_or_place(column.name, own)
                                   : index.find(column.name);
    const Partition* partition = place ? nullptr : find_partition(source, column.name);
    if (partition != nullptr) return Place{.constant = Cell::of_text(partition->value)};
    if (!place && may_come_later(layout.get(), column)) {
      place = names.size();
      index.add(column.name);
      layout->add_columns({column.name});
    }
    const auto is_its_field = [&](const std::string& name) {
      return name.starts_with(column.name + '.');
    };
    if (!place && !layout && column.part != Part::kWhole &&
        std::ranges::any_of(names, is_its_field)) {
      table_columns.push_back(column.name);
      return Place{.cell = static_cast<int>(table_columns.size()) - 1};
    }
    if (!place && column.is_optional && !needs_a_value(column)) return Place();
    if (!place) return std::nullopt;
    if (layout) return Place{.cell = *place, .column = *place};
    const auto [found, is_new] = table_places.emplace(*place, table_columns.size());
    if (is_new) table_columns.push_back(names[*place]);
    return Place{.cell = found->second, .column = *place};
  };
  for (const Input& input : inputs) {
    for (const Column& column : input.columns) {
      std::optional<Place> place;
      try {
        place = place_of(column);
      } catch (const Error& error) {
        fail("{}: {}", source.name, error.what());
      }
      if (!place) {
        fail("{} has no column {}. Its columns are {}{}", source.name, shown(column.name),
             listed(names),
             layout && !layout->is_open() ? "; if those names are wrong, pass --columns" : "");
      }
      places.push_back(*place);
    }
  }
  negatives_seen = std::vector<std::atomic<unsigned>>(places.size());
  likeness = static_cast<unsigned char>(decimal);
  for (const Place& place : places) likeness = mix_bits(likeness) + place.cell;
  // A batch of no columns may have no rows.
  if (source.is_table() && table_columns.empty()) table_columns = {names.at(0)};
}

Expected expected_of(const Schema& schema, const std::vector<Input>& inputs) {
  Expected expected{.columns = schema.fields, .dialect = schema.dialect, .has_empty_samples = true};
  for (const Input& input : inputs) {
    for (const Column& column : input.columns) {
      if (column.role == ColumnRole::kList) expected.lists.push_back(column.name);
      if (needs_a_value(column) || column.part == Part::kOrder) expected.has_empty_samples = false;
    }
  }
  // A file may lack its labels only where nothing reads them.
  const std::vector<Column> labels = schema.labels();
  const std::vector<Column> ignored = schema.with_role(ColumnRole::kIgnored);
  // A file that is several fields short could as well lack those that are ignored.
  const bool is_ambiguous = labels.size() > 1 && !ignored.empty();
  if (labels.empty() || !expected.has_empty_samples || is_ambiguous) return expected;
  for (const Column& label : labels) expected.labels.push_back(label.name);
  expected.classes = labels[0].classes;
  const auto place_of = [&](const Column& column) {
    return static_cast<int>(std::ranges::find(schema.fields, column.name) - schema.fields.begin());
  };
  for (const Column& column : ignored) {
    if (place_of(column) == std::ssize(schema.fields)) continue;
    expected.label_places.push_back(place_of(labels[0]) -
                                    (place_of(column) < place_of(labels[0]) ? 1 : 0));
  }
  return expected;
}

}  // namespace cleave::data
