#pragma once

#include <absl/functional/function_ref.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <string>
#include <vector>

#include "framework/tables/spill.h"
#include "framework/tables/stripe.h"
#include "framework/tables/table.h"

namespace cleave {

// A table's stripes, and the search in them.
class StripedRows final : public Spill::Member {
 public:
  using Ids = std::span<const int64_t>;

  // Ids are looked up this many at a time, so that their rows are still in cache when used.
  static constexpr size_t kPiece = RowIndex::kMostAtOnce;

  // Of some ids, those of one thread's stripes.
  struct alignas(64) Part {
    int number = 0;
    std::vector<uint32_t> places;
    std::vector<int64_t> ids;
    std::vector<float*> rows;
    std::vector<Stripe::Row> numbers;  // of those, in their stripes
    std::vector<float> spare;
  };

  StripedRows(RowLayout layout, const TableStorage& storage);
  StripedRows(const StripedRows&) = delete;
  StripedRows& operator=(const StripedRows&) = delete;
  ~StripedRows() override;

  [[nodiscard]] int64_t bytes() const override { return bytes_; }
  [[nodiscard]] bool has_rows_in_memory() const override;
  bool shed() override;

  [[nodiscard]] const RowLayout& layout() const { return shared.layout; }
  [[nodiscard]] size_t stripe_of(int64_t id) const;
  [[nodiscard]] int64_t bytes_for(int64_t rows) const;
  // What an id with no row finds. It is all zeros.
  [[nodiscard]] const float* no_row() const { return zeros_.data(); }

  // Gives the live row of each of up to kPiece ids. Thread-safe.
  void find(Ids piece, float** rows);
  // Divides the ids among the threads. Each keeps to the same stripes, so that their rows stay in
  // its cache. It finds its rows, and calls `found` after every kPiece of them.
  void read(Ids ids, absl::FunctionRef<void(Part& part, size_t first, size_t count)> found);
  // The same with one call for each part, and with no search if these are the ids of the last read.
  void change(Ids ids, absl::FunctionRef<void(Part& part)> found);
  [[nodiscard]] std::span<Part> parts() { return std::span(parts_).first(part_count_); }
  // Calls `add` for each of the part's stripes, with the ids that have no row.
  void add_missing(Part& part,
                   absl::FunctionRef<void(Stripe&, std::vector<Stripe::Newcomer>&)> add);
  void note_change();
  // See Stripe::trim.
  void trim(double tolerance, Ids kept = {});

  // For a table that spills: how many of the ids may be on disk. The others are marked as wanted.
  size_t want(Ids ids);
  // Afterwards, none of these ids is on disk.
  void fetch(Ids ids);
  // Rows that could not be read would otherwise pass for absent.
  void check_is_whole() const;

  TableStorage storage;
  Stripe::Shared shared;
  std::vector<Stripe> stripes;
  int64_t snapshot_step = 0;
  std::mutex mutex;  // is held by whatever changes rows, and by the reader of a snapshot
  // For a patch that is absorbed while others read. They make way for it at the mutex.
  std::shared_mutex readers;
  std::atomic<bool> is_awaited = false;

 private:
  [[nodiscard]] int parts_for_ids(size_t ids) const;
  void divide(Ids ids);
  void select(Ids ids, int parts, Part& part) const;
  void search(Ids ids, Part& part,
              absl::FunctionRef<void(Part&, size_t first, size_t count)> found);
  // Null if that part has several.
  [[nodiscard]] const Stripe* only_stripe(int part, int parts) const;
  // Live or not.
  void find_entries(Ids piece, float** rows, Stripe::Row* numbers, const Stripe* only);
  void find(Ids piece, float** rows, Stripe::Row* numbers, const Stripe* only);

  std::vector<const RowIndex*> indexes_;  // of the stripes
  std::vector<float> zeros_;
  int64_t bytes_ = 0;
  std::vector<Part> parts_;
  int part_count_ = 0;
  std::vector<int64_t> shared_ids_;  // of the parts, while their rows hold
  std::vector<Part> unknown_;        // the ids that `want` has counted
  size_t next_to_shed_ = 0;
  std::string damage_;
};

}  // namespace cleave
