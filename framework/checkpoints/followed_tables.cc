#include "framework/checkpoints/followed_tables.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/tables/memory_watch.h"
#include "framework/tables/patch.h"
#include "framework/tables/row_layout.h"
#include "framework/tables/sharding.h"

namespace cleave {

// Counts the memory that the old tables have, and what the new ones add beside them.
class FollowedTables::Room {
 public:
  Room(std::optional<int64_t> limit, const FollowedTables* before) : watch_(limit) {
    if (before == nullptr) return;
    for (const auto& [name, table] : before->tables_) held_ += table->bytes();
  }

  // Throws unless so many bytes can come.
  void check(int64_t more) {
    const std::string shortage = watch_.check(held_, more);
    if (shortage.empty()) return;
    fail("with {:.1f} MiB of rows, the predictor {}. {}",
         static_cast<double>(held_ + more) / (1U << 20U), shortage, kSpillAdvice);
  }
  void add(int64_t bytes) { held_ += bytes; }

 private:
  MemoryWatch watch_;
  int64_t held_ = 0;
};

FollowedTables::FollowedTables(const Program& program, const CheckpointReader& save,
                               const FollowOptions& options, const FollowedTables* before)
    : options_(options) {
  for (const auto& files : save.files())
    places_.emplace_back(files[0].saved->chain, files[0].saved->number);
  for (const Var& var : program.vars()) {
    if (!var.is_table()) continue;
    save.check_variable(var);
    const Attrs& trained = save.variable(var.name).attrs;
    tables_[var.name] = std::make_unique<Table>(
        std::array{&var}, program.seed(),
        TableStorage{.spill = options.spill,
                     .in_bytes = options.in_bytes,
                     .erases = trained.has("expire_after") || trained.has("max_rows")});
  }
  if (options.spill != nullptr) before = nullptr;
  Room room(options.memory_limit, before);
  Names whole;
  int64_t more = 0;
  for (const auto& [name, table] : tables_) {
    if (auto patch = before != nullptr ? before->patch_to(save, name, room) : nullptr) {
      *table = before->at(name).patched(std::move(patch));
    } else {
      whole.push_back(name);
    }
    const int64_t rows = save.row_count(name, options.place);
    more += table->bytes_for(std::max<int64_t>(rows - table->rows_held(), 0));
  }
  room.check(more);
  for (const std::string& name : whole) {
    for (const int pserver : save.pservers_with(name, options.place, at(name).layout().shards))
      SavedRows(save.files()[pserver], name).check(name);
    save.read_table({name}, options.place, at(name));
  }
}

Table& FollowedTables::at(const std::string& name) const {
  const auto found = tables_.find(name);
  if (found == tables_.end()) fail("no table '{}' is served", name);
  return *found->second;
}

void FollowedTables::absorb_patches() const {
  for (const auto& [name, table] : tables_) table->absorb_patch();
}

std::vector<SavedRows> FollowedTables::changes_until(const CheckpointReader& newer,
                                                     const std::string& name,
                                                     std::span<const int> pservers) const {
  if (places_.size() != newer.files().size()) return {};
  std::vector<SavedRows> changes;
  for (const int pserver : pservers) {
    const std::span<const OpenFile> files = newer.files()[pserver];
    const auto& [chain, number] = places_[pserver];
    const auto count = std::ranges::count_if(
        files, [last = number](const OpenFile& file) { return file.saved->number > last; });
    if (chain.empty() || chain != files[0].saved->chain || count == 0) return {};
    if (changes.emplace_back(files.first(count), name).is_whole()) return {};
  }
  return changes;
}

std::unique_ptr<Table::Patch> FollowedTables::patch_to(const CheckpointReader& newer,
                                                       const std::string& name, Room& room) const {
  const RowLayout& layout = at(name).layout();
  const PserverPlace place = options_.place;
  const std::vector<int> pservers = newer.pservers_with(name, place, layout.shards);
  std::vector<SavedRows> shards = changes_until(newer, name, pservers);
  const bool is_whole = shards.empty();
  if (is_whole) {
    for (const int pserver : pservers) shards.emplace_back(newer.files()[pserver], name);
  }
  const auto is_own = [&](int64_t id) {
    return owner_of(id, place.pservers, layout.shards) == place.pserver;
  };
  auto patch = std::make_unique<Table::Patch>(at(name));
  std::vector<float> values;
  for (const SavedRows& rows : shards) {
    rows.check(name);
    const Ints gone = rows.read([&](SavedRows::Batch& batch) {
      if (place.pservers > 1) batch.keep_if(is_own);
      batch.read_values(name, values);
      const int64_t before = patch->rows();
      patch->put(batch.ids(), values);
      room.add(at(name).bytes_for(patch->rows() - before));
      room.check(0);
    });
    if (is_whole || gone.empty()) continue;
    if (!layout.has_stamps) return nullptr;
    patch->remove(gone);
  }
  if (is_whole && patch->rows_not_put() > 0) {
    if (!layout.has_stamps) return nullptr;
    patch->keep_only(newer.read_ids(name).read<int64_t>());
  }
  return patch;
}

}  // namespace cleave
