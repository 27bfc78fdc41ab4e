#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <span>
#include <string>

#include "framework/tables/snapshot.h"
#include "rpc/link/network.h"
#include "rpc/wire/archive.h"

namespace cleave {

// Sends a joining copy the rows that some tables have now, while the steps go on changing them.
class RowSender {
 public:
  // Adds to the archive what `begin_rows` reads. No more than `window` pieces are on their way.
  RowSender(std::span<Table* const> tables, Archive& state, uint64_t window);

  // For another thread. Each message has that header, with its own kind.
  void run(Network& network, Link link, const wire::Log& header);
  void note_taken(uint64_t pieces);
  void cancel();

  [[nodiscard]] bool is_done() const { return is_done_; }
  // Once it is done: why the rows could not be read, or nothing.
  [[nodiscard]] const std::string& failure() const { return failure_; }

 private:
  // False once it is cancelled.
  bool await_room();

  std::list<TableSnapshot> snapshots_;
  uint64_t window_;
  std::string failure_;
  std::atomic<bool> is_done_ = false;
  std::mutex mutex_;
  std::condition_variable has_changed_;
  uint64_t sent_ = 0;
  uint64_t taken_ = 0;
  bool is_cancelled_ = false;
};

// The other end, for tables that are empty. Both throw if what has come does not fit them.
void begin_rows(std::span<Table* const> tables, Archive& state);
void take_rows(Table& table, std::span<const Value> piece);

}  // namespace cleave
