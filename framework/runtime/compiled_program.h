#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "framework/ir/op_def.h"
#include "framework/ir/program.h"
#include "framework/runtime/kernel_context.h"
#include "framework/runtime/scope.h"
#include "framework/runtime/tiles.h"

namespace cleave {

// The executor's core: a verified program with every name resolved to a position, every op to its
// kernel, and the last use of every buffer known. It holds no values, so threads can share one.
class CompiledProgram {
 public:
  // Temporaries are released after their last use, except those in `kept`.
  CompiledProgram(Program program, const OpRegistry& registry, const Names& kept = {});
  CompiledProgram(const CompiledProgram&) = delete;
  CompiledProgram& operator=(const CompiledProgram&) = delete;

  [[nodiscard]] const Program& program() const { return program_; }
  // Throws if there is no such block.
  [[nodiscard]] int block_index(std::string_view name) const;

  // Keeps these variables too in later runs. No run may be under way.
  void keep(const Names& names);

  // Checks a batch against the program's inputs and puts it in the scope. Inputs that no op reads
  // may be left out. Returns the number of samples, or 0 if no input has a batch axis.
  int64_t bind(const Feed& feed, Scope& scope) const;

  // Returns false if an op stopped the block.
  bool run(int block, Scope& scope, const RunOptions& options = {}) const;
  // The same from `next_op` on, which it advances, so that a stopped block can go on later.
  bool resume(int block, size_t& next_op, Scope& scope, const RunOptions& options) const;

 private:
  struct Instruction {
    const OpDef* def = nullptr;
    KernelContext::Operands operands;
    std::vector<int> last_uses;
    std::vector<int> last_uses_in_tile;
    int scratch = 0;
    std::optional<TiledOps> tiles;  // of a `tiles` op
    int tiled = 0;                  // the ops after it
  };

  void plan_releases();
  void find_tiles(const OpRegistry& registry, std::span<Instruction> block);
  void plan_tile_outputs();
  void check_present(const Instruction& instruction, const Frame& frame) const;
  // Returns false if the op stops the block.
  bool execute(const Instruction& instruction, const Frame& frame, const RunOptions& options) const;
  void release(const Instruction& instruction, const Frame& frame) const;
  // The first instruction is a `tiles` op. Returns false if the others have yet to run.
  bool run_in_tiles(std::span<const Instruction> instructions, const Frame& frame,
                    const RunOptions& options) const;

  Program program_;
  std::vector<std::vector<Instruction>> blocks_;
  std::vector<int> inputs_;
  std::vector<bool> read_;
  std::vector<bool> kept_;
};

// Checks each value of a batch against the input of its name, and that they agree on the number of
// samples, which it returns.
int64_t check_feed(const Program& program, const Feed& feed);
// Without an input that has a batch axis, a count of 0 samples does not mean that there is no work.
bool has_batch(const Program& program, const Feed& feed);

}  // namespace cleave
