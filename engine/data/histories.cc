#include "engine/data/histories.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <numeric>

#include "engine/data/dataset.h"
#include "formats/category.h"
#include "formats/threads.h"

namespace cleave::data {
namespace {

constexpr int64_t kRowsAtATime = 16'384;

class VocabularyBuilder {
 public:
  int32_t place_of(int64_t id, std::string_view name) {
    const auto [found, is_new] = places_.try_emplace(id, ids_.size());
    if (!is_new) return found->second;
    if (ids_.size() == INT32_MAX) fail("a log can have at most {} users or items", INT32_MAX);
    ids_.push_back(id);
    names_ += name;
    offsets_.push_back(std::ssize(names_));
    return found->second;
  }

  Vocabulary finish() {
    return {std::move(ids_), Value::ragged(Tensor::of_bytes(names_),
                                           Tensor::of<int64_t>({std::ssize(offsets_)}, offsets_))};
  }

 private:
  absl::flat_hash_map<int64_t, int32_t> places_;
  std::vector<int64_t> ids_;
  std::string names_;
  std::vector<int64_t> offsets_{0};
};

// The categories of one column in a batch, row by row.
class Categories {
 public:
  static void add_inputs(const std::string& name, Column column, std::vector<Input>& inputs) {
    inputs.push_back(Schema::input(name, {column}));
    column.role = column.role == ColumnRole::kList ? ColumnRole::kTextList : ColumnRole::kText;
    inputs.push_back(Schema::input(name + " names", {column}));
  }

  Categories(const Feed& batch, const std::string& name) {
    if (!batch.contains(name)) return;
    const Value& ids = batch.at(name);
    ids_ = ids.data.read<int64_t>();
    if (ids.kind == VarKind::kRagged) starts_ = ids.index.read<int64_t>();
    names_ = batch.at(name + " names").data.as_bytes_view();
    name_starts_ = batch.at(name + " names").index.read<int64_t>();
  }

  struct Entry {
    int64_t id;
    std::string_view name;
  };

  void read(int64_t row, std::vector<Entry>& entries) const {
    entries.clear();
    if (name_starts_.empty()) return;
    std::string_view text =
        names_.substr(name_starts_[row], name_starts_[row + 1] - name_starts_[row]);
    if (starts_.empty()) {
      entries.push_back({ids_[row], text});
      return;
    }
    for (int64_t i = starts_[row]; i < starts_[row + 1]; ++i) {
      entries.push_back({ids_[i], text.substr(0, text.find('\0'))});
      text.remove_prefix(entries.back().name.size() + 1);
    }
  }

 private:
  std::span<const int64_t> ids_;
  std::span<const int64_t> starts_;  // of lists
  std::string_view names_;
  std::span<const int64_t> name_starts_;
};

struct Event {
  int32_t user;
  int32_t item;
  int64_t time;
};

void sort_into(Histories& histories, std::vector<Event> events, bool has_times) {
  std::vector<int64_t>& offsets = histories.offsets;
  offsets.assign(histories.users.ids.size() + 1, 0);
  for (const Event& event : events) ++offsets[event.user + 1];
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  // First the events' own places, and then their items.
  std::vector<int64_t>& places = histories.events;
  places.resize(events.size());
  std::vector<int64_t> next = offsets;
  for (int64_t i = 0; i < std::ssize(events); ++i) places[next[events[i].user]++] = i;
  constexpr int64_t kDuplicate = -1;
  constexpr size_t kUsersAtATime = 1024;
  const size_t users = offsets.size() - 1;
  in_parallel((users + kUsersAtATime - 1) / kUsersAtATime, [&](size_t part, int /*slot*/) {
    absl::flat_hash_set<int32_t> at_this_time;
    for (size_t user = part * kUsersAtATime; user < std::min(users, (part + 1) * kUsersAtATime);
         ++user) {
      const auto own = std::span(places).subspan(offsets[user], offsets[user + 1] - offsets[user]);
      std::ranges::sort(own, {}, [&](int64_t i) { return std::pair(events[i].time, i); });
      std::optional<int64_t> time;
      for (int64_t& place : own) {
        const Event& event = events[place];
        if (std::exchange(time, event.time) != event.time) at_this_time.clear();
        place = !has_times || at_this_time.insert(event.item).second ? event.item : kDuplicate;
      }
    }
  });
  for (int64_t first = 0, dropped = 0; int64_t& end : std::span(offsets).subspan(1)) {
    dropped +=
        std::count(places.begin() + std::exchange(first, end), places.begin() + end, kDuplicate);
    end -= dropped;
  }
  std::erase(places, kDuplicate);
}

// A column that is read in two ways is a category in one of them.
const Column& column_named(const Schema& schema, const std::string& name) {
  const auto found = std::ranges::find_if(schema.columns, [&](const Column& column) {
    return column.name == name && holds_categories(column.role);
  });
  if (found == schema.columns.end()) fail("{} is not a column of categories", shown(name));
  return *found;
}

}  // namespace

Histories read_histories(const Sources& sources, const Log& log, bool keeps_missing) {
  const auto& [user, item, time, told] = log.columns;
  std::vector<Input> inputs;
  if (!user.empty() && user != item)
    Categories::add_inputs("user", column_named(log.schema, user), inputs);
  if (!item.empty()) Categories::add_inputs("item", column_named(log.schema, item), inputs);
  if (!time.empty()) inputs.push_back(Schema::input("time", {column_named(log.schema, time)}));
  const bool has_lists = !item.empty() && column_named(log.schema, item).role == ColumnRole::kList;
  Dataset dataset(sources, log.schema, std::move(inputs), {.batch_size = kRowsAtATime});

  Histories histories;
  VocabularyBuilder users;
  VocabularyBuilder items;
  std::vector<Event> events;
  std::vector<Categories::Entry> who;
  std::vector<Categories::Entry> what;
  const auto is_missing = [](const Categories::Entry& each) {
    return Cell::of_text(each.name).is_missing();
  };
  const uint64_t user_seed = column_seed("user");
  int64_t rows = 0;
  while (const std::optional<Feed> batch = dataset.next()) {
    const Categories of_users(*batch, "user");
    const Categories of_items(*batch, "item");
    const auto times =
        time.empty() ? std::span<const int64_t>() : batch->at("time").data.read<int64_t>();
    for (int64_t row = 0; row < batch->begin()->second.samples(); ++row) {
      of_users.read(row, who);
      of_items.read(row, what);
      std::string number;
      if (who.empty() && has_lists && (user.empty() || !what.empty())) {
        number = user.empty() ? std::to_string(++rows) : what[0].name;
        who.push_back({category_id(Cell::of_text(number), user_seed), number});
        if (!user.empty()) what.erase(what.begin());
      }
      const bool lacks_user = std::ranges::any_of(who, is_missing);
      if (std::erase_if(what, is_missing) > 0 || lacks_user) {
        if (!keeps_missing && !log.schema.read.skip_bad_lines) {
          fail("{}: the {} is missing (--skip-bad-lines would skip such lines)",
               dataset.origins()(row), lacks_user ? "user" : "item");
        }
        ++histories.skipped;
        who.clear();
        if (!keeps_missing) continue;
      }
      const int32_t owner = who.empty() ? -1 : users.place_of(who[0].id, who[0].name);
      for (const auto& [id, name] : what) {
        const int32_t place = items.place_of(id, name);
        if (owner >= 0) events.push_back({owner, place, times.empty() ? 0 : times[row]});
      }
    }
  }
  histories.skipped += dataset.skipped();
  histories.users = users.finish();
  histories.items = items.finish();
  sort_into(histories, std::move(events), !time.empty());
  return histories;
}

}  // namespace cleave::data
