#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "framework/tables/admission.h"
#include "framework/tables/cold_rows.h"
#include "framework/tables/pages.h"
#include "framework/tables/row_changes.h"
#include "framework/tables/row_index.h"
#include "framework/tables/row_layout.h"

namespace cleave {

// The rows of some logical shards of a table. Threads can change different stripes at once.
class alignas(64) Stripe {
 public:
  using Row = RowIndex::Row;

  // What the stripes of a table have in common. Shard s is in stripe s % stripes.
  struct Shared {
    uint32_t stripes;
    RowLayout layout;
    PageSize pages;
    Disk* disk;  // null unless the table spills
    Admission admission{layout.admit_after > 1};
    int64_t step = 0;
  };
  // An id that has no row, and its place in the caller's list.
  struct Newcomer {
    int64_t id;
    size_t place;
  };

  explicit Stripe(Shared& shared);

  [[nodiscard]] const RowIndex& index() const { return index_; }
  [[nodiscard]] float* start_of(Row row) const { return rows_[row]; }
  // With those on disk, and the expired ones that have not been dropped yet.
  [[nodiscard]] size_t size() const { return held_ + rows_on_disk(); }
  [[nodiscard]] size_t rows_on_disk() const { return cold_ ? cold_->size() : 0; }
  [[nodiscard]] Row last() const { return last_; }
  [[nodiscard]] size_t bytes() const;
  void reserve(size_t rows) { index_.reserve(rows); }

  // Gives rows to the distinct ids of a step that earn one, and leaves the others' starts alone.
  void admit(std::vector<Newcomer>& newcomers, std::span<float*> starts);
  // Gives a row to each, whatever the table's limits, and initializes its columns from that one on.
  void create(std::span<const Newcomer> newcomers, std::span<float*> starts, size_t first_column);
  // Looks at the next `count` rows, and drops those that have expired.
  void sweep(size_t count);
  void sweep_all();
  // Only for a table that has stamps and no max_rows, and does not spill.
  void erase(int64_t id);
  // Drops rows until each shard that has passed its quota by more than that fraction is within it.
  // Those of the sorted ids `kept` go last.
  void trim(double tolerance, std::span<const int64_t> kept);

  // The live ones.
  void for_each_row(absl::FunctionRef<void(const float* row)> visit) const;

  // For snapshots: to be called before a row changes, if either of the two members below is there.
  void touch(int64_t id, Row row) {
    if (frozen) copy_if_unread(id, row, frozen->copies);
    if (changes) changes->changed.add(id, row);
  }
  void copy_if_unread(int64_t id, Row row, CopiedRows& to);
  // Stops noting them once there are so many that a whole snapshot costs little more.
  void bound_changes();

  // For a table that spills. An id in the index is not on disk, so one with no row at all gets an
  // entry too, whose stamp says that it is absent. This makes such an entry, unless it has one, and
  // appends the places on disk from which `take` may then have to fill it.
  void expect(int64_t id, std::vector<ColdRows::Place>& places);
  void take(const float* cold_row, const ColdRows::Place& place);
  // Moves the least useful quarter of the rows to disk. The others move too, within memory.
  void shed();

  std::unique_ptr<RowChanges> changes;  // null if they are not known
  std::unique_ptr<FrozenRows> frozen;

 private:
  // What a table with max_rows knows of one shard.
  struct Shard {
    std::vector<Row> rows;  // all that the index has
    size_t count = 0;       // no less than its live rows, with those on disk
  };
  struct Candidate;

  [[nodiscard]] Stamp& stamp(Row row) const { return layout_->stamp(rows_[row]); }
  [[nodiscard]] bool is_live(Row row) const { return layout_->is_live(rows_[row], shared_->step); }
  [[nodiscard]] Shard& shard_at(uint32_t shard) { return shards_[shard / shared_->stripes]; }
  Row allocate();
  // A row whose stamp says that it is absent.
  Row add_entry(int64_t id);
  void drop(Row row);
  // Keeps those for which their shards have room, after dropping rows that are worth less.
  void make_room(std::vector<Newcomer>& newcomers);
  // The shard's live rows, with their worth at that step. It drops the others.
  // With `weighs`, it gives their sizes too.
  std::vector<Candidate> survey(uint32_t shard, int64_t step, bool weighs);
  // Drops the first `count` in order of worth, out of some that `survey` gave.
  void evict(uint32_t shard, std::span<Candidate> candidates, size_t count);

  Shared* shared_;
  const RowLayout* layout_;
  RowIndex index_;
  ChunkedArray<float> rows_;
  Row last_ = RowIndex::kNone;
  Row first_free_ = RowIndex::kNone;
  Row swept_ = RowIndex::kNone;
  size_t swept_shard_ = 0;
  int64_t sweep_due_ = 0;  // rows, of a table that is swept by whole shards
  size_t held_ = 0;        // of the index's entries, those that are not absent
  int64_t shed_at_ = 0;    // a step
  std::vector<Shard> shards_;
  std::vector<uint32_t> overfull_;  // shards, maybe repeated
  std::unique_ptr<ColdRows> cold_;
};

}  // namespace cleave
