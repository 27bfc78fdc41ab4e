#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "framework/checkpoints/checkpoint.h"
#include "framework/ir/service.h"
#include "framework/runtime/compiled_program.h"
#include "framework/runtime/overflow_guard.h"
#include "rpc/server/figures.h"
#include "rpc/wire/archive.h"

namespace cleave {

// Throws unless a job can have that pserver.
PserverPlace checked_place(int64_t pserver, int64_t pservers);

// One pserver program with its values: runs the blocks that its listen_and_serve names.
class BlockRunner {
 public:
  using Wanted = std::vector<std::pair<Table*, Tensor>>;  // ids

  // Throws unless it is a well-formed pserver program.
  BlockRunner(Program program, const OpRegistry& registry, const TableStorage& storage = {});

  [[nodiscard]] const Program& program() const { return compiled_.program(); }
  [[nodiscard]] PserverPlace place() const { return place_; }
  [[nodiscard]] Scope& scope() { return scope_; }
  [[nodiscard]] OverflowGuard& guard() { return guard_; }
  [[nodiscard]] const OverflowGuard& guard() const { return guard_; }
  // Tells the guard of values that were loaded.
  void survey() { guard_.survey(scope_); }
  [[nodiscard]] int64_t step() const;

  // Throws unless the names, types and sizes are those of the program.
  void check(const wire::Exchange& exchange, std::span<const Value> values) const;
  // Takes the push's values from the front of `values`.
  void take(const wire::Push& push, std::span<Value>& values);
  // Runs a phase on what was taken. The last one also runs the optimize block of each gradient
  // that has arrived, and no other.
  void run(const std::string& phase);
  // Says what `step`, which takes and runs, would overflow. Changes nothing.
  std::string try_out(const std::function<void()>& step);
  // Forgets what was taken.
  void drop_inputs();
  // What each of these exchanges asks for. Their ids for one table are looked up together.
  std::vector<std::vector<Value>> answer(std::span<const Message* const> requests);
  // The rows that it reads or changes. These throw if the message does not fit the program.
  Wanted wanted_by(const wire::Exchange& exchange, std::span<const Value> values);
  Wanted wanted_by(const wire::Expect& expect, std::span<const Value> values);
  [[nodiscard]] bool spills() const { return spills_; }

  // The inputs that this trainer of a sync plan sends.
  [[nodiscard]] Names inputs_from(int trainer) const;
  [[nodiscard]] int64_t table_bytes() const;
  [[nodiscard]] int64_t bytes() const { return dense_bytes_ + table_bytes(); }
  [[nodiscard]] std::vector<TableFigures> table_figures() const;
  // One phrase for each table, the largest first.
  [[nodiscard]] Names describe_tables() const;
  // All values but the rows of `tables`.
  void transfer(Archive& archive);
  [[nodiscard]] std::vector<Table*> tables();

 private:
  // An entry of grad_to_block. A gradient arrives as an input, or as any of the parts of its own
  // type that are merged into it. Other parts may come along, as rows do with a dense gradient.
  struct Optimize {
    int block;
    std::vector<int> triggers;
    std::vector<int> parts;  // each counts for one block only
  };
  struct Prefetch {
    int block;
    const Var* ids;
    const Var* rows;
  };

  // A block that is due, and roughly how many numbers it will move.
  struct Due {
    int block;
    int64_t size;
    bool training = true;
  };

  // Blocks that are too small to share among the threads run side by side.
  void run_all(std::span<const Due> blocks, const RunOptions& options);
  void run_optimize_blocks(uint64_t random_key);
  [[nodiscard]] bool has_independent_blocks() const;
  void want_rows(const std::string& table, const Value& ids, Wanted& wanted);
  [[nodiscard]] Optimize optimize_for(const std::string& gradient, int block) const;
  [[nodiscard]] const Prefetch& prefetch_of(const std::string& table) const;

  CompiledProgram compiled_;
  Scope scope_;
  OverflowGuard guard_{scope_};
  PserverPlace place_;
  int64_t dense_bytes_ = 0;
  std::string counter_;  // of steps
  std::map<std::string, int, std::less<>> phases_;
  std::vector<Optimize> optimizes_;
  std::map<std::string, Prefetch, std::less<>> prefetches_;
  std::vector<const Var*> tables_;
  std::map<std::string, Table*, std::less<>> tables_by_input_;  // of gradients
  std::vector<int> taken_;
  bool spills_;
  bool runs_side_by_side_ = false;
};

}  // namespace cleave
