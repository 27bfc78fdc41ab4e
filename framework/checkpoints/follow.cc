#include "framework/checkpoints/follow.h"

#include <algorithm>

#include "framework/tables/row_layout.h"

namespace cleave {
namespace {

// Nothing unless every pserver's rows follow from those at its place.
std::vector<SavedRows> changes_since(const ChainPlaces& places, const CheckpointReader& newer,
                                     const std::string& table) {
  if (places.size() != newer.files().size()) return {};
  std::vector<SavedRows> changes;
  for (const std::span<const OpenFile> files : newer.files()) {
    const auto& [chain, number] = places[changes.size()];
    const auto count = std::ranges::count_if(
        files, [last = number](const OpenFile& file) { return file.saved->number > last; });
    if (chain.empty() || chain != files[0].saved->chain || count == 0) return {};
    if (changes.emplace_back(files.first(count), table).is_whole()) return {};
  }
  return changes;
}

}  // namespace

ChainPlaces chain_places(const CheckpointReader& save) {
  ChainPlaces places;
  for (const auto& files : save.files())
    places.emplace_back(files[0].saved->chain, files[0].saved->number);
  return places;
}

std::unique_ptr<Table::Patch> read_patch(const CheckpointReader& newer, const std::string& table,
                                         const Table& held, const ChainPlaces& places) {
  std::vector<SavedRows> shards = changes_since(places, newer, table);
  const bool is_whole = shards.empty();
  if (is_whole) {
    for (const auto& files : newer.files()) shards.emplace_back(files, table);
  }
  const bool erases = held.layout().has_stamps;
  auto patch = std::make_unique<Table::Patch>(held);
  std::vector<float> values;
  for (const SavedRows& rows : shards) {
    rows.check(table);
    const Ints gone = rows.read([&](SavedRows::Batch& batch) {
      batch.read_values(table, values);
      patch->put(batch.ids(), values);
    });
    if (is_whole || gone.empty()) continue;
    if (!erases) return nullptr;
    patch->remove(gone);
  }
  if (is_whole && patch->rows_not_put() > 0) {
    if (!erases) return nullptr;
    patch->keep_only(newer.read_ids(table).read<int64_t>());
  }
  return patch;
}

}  // namespace cleave
