#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "engine/build/optim.h"
#include "engine/job.h"
#include "engine/kvstore/collective.h"
#include "engine/kvstore/handle.h"

namespace cleave {

// Named arrays on the pservers, for models that compute their own gradients; and allreduce.
//
// A call has read its arguments by the time it returns. One worker's calls on a key take effect
// in the order in which it made them. A call that throws because of its arguments changes nothing.
//
// Every worker makes the joint calls, in the same order: init, init_table, set_optimizer, set_rate,
// write_rows, barrier, save and load. Any other can be made from several threads at once.
class KVStore {
 public:
  enum class Kind : uint8_t {
    kLocal,      // this process alone
    kDistSync,   // a key is updated once with the sum of every worker's next push
    kDistAsync,  // each push is applied when it arrives
  };

  // With no job, the environment says where a distributed store is.
  explicit KVStore(Kind kind, std::shared_ptr<Job> job = nullptr);
  KVStore(const KVStore&) = delete;
  KVStore& operator=(const KVStore&) = delete;
  ~KVStore();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int num_workers() const { return num_workers_; }
  // This worker was restarted, and has joined a job that is under way.
  [[nodiscard]] bool is_returning() const;
  [[nodiscard]] bool contains(const std::string& key) const;
  // These three throw if there is no such key. The last two throw what a push would.
  [[nodiscard]] Type type_of(const std::string& key) const;
  void check_ids(const std::string& key, std::span<const int64_t> ids) const;
  void check_can_push(const std::string& key) const;

  // Of float32. Worker 0's value counts.
  void init(const std::string& key, const Tensor& value);
  // Rows of any 64-bit id, which only the calls on rows can reach. It keeps its own optimizer.
  void init_table(const std::string& key, int64_t dim,
                  const std::optional<optim::Optimizer>& optimizer,
                  const TableOptions& options = {}, int64_t seed = 0);
  // For all keys but tables, with fresh slots. Until then a push replaces the value.
  void set_optimizer(const optim::Optimizer& optimizer);
  void set_rate(const std::string& key, double rate);
  // Sets a row for each id, and leaves the slots. Worker 0's rows count.
  void write_rows(const std::string& table, const Tensor& rows, std::span<const int64_t> ids);

  Handle push(const std::string& key, const Tensor& value);
  // A row for each id. Rows of the same id are added up, and no other row changes.
  Handle push_rows(const std::string& key, const ArrayView& rows, std::span<const int64_t> ids);
  // Lets the others' next sync push go ahead without one from this worker.
  Handle sit_out(const std::string& key);
  Handle pull(const std::string& key);
  // A row for each id. With `inference`, a table reads its missing rows as evaluation does.
  Handle pull_rows(const std::string& key, std::span<const int64_t> ids, bool inference = false);
  // One of the optimizer's slots, such as "sum", or those rows of it.
  Tensor read_slot(const std::string& key, const std::string& slot,
                   std::optional<std::span<const int64_t>> ids = {});
  int64_t row_count(const std::string& table);

  // Allreduce or broadcast. `out` has the value's size, and may be the very same memory.
  void combine(const Collective& call, const ArrayView& value, std::span<std::byte> out);
  // A small value waits for others to travel with, until `flush` or any wait on this store.
  Handle begin_combine(const Collective& call, const ArrayView& value);
  void flush();

  // In an async store, all that the workers pushed before it has been applied when it returns.
  void barrier();
  // One checkpoint of every key with its slots. A load needs the same keys and optimizers.
  // The first worker's attachment is committed with them, and `load` gives it to every worker.
  void save(const std::filesystem::path& folder, std::string_view attachment = {});
  std::string load(const std::filesystem::path& folder);

  // Waits for this worker's pushes, and leaves the others to go on without it.
  void close();
  // Fails the job, and tells every process why.
  void abort(const std::string& cause);

 private:
  struct State;

  // Throws once the store is closed, and in a fork.
  [[nodiscard]] State& state() const;

  std::unique_ptr<State> state_;
  int rank_;
  int num_workers_;
};

}  // namespace cleave
