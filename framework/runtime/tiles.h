#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "framework/ir/program.h"
#include "framework/runtime/value.h"

namespace cleave {

// The values of a program's variables and the working memory of its ops, by position.
struct Frame {
  std::span<Value> values;
  std::span<std::shared_ptr<void>> scratch;
};

// The ops after a `tiles` op, which a few samples pass through together, so that what one op writes
// is still in cache for the next. Threads take groups of tiles. Tiles and groups depend only on the
// number of samples, and sums are added in their order, so the threads change no bit.
class TiledOps {
 public:
  // `inputs` are the variables that the ops read and others write.
  TiledOps(const Program& program, const Attrs& attrs, std::span<const int> inputs);

  // These variables of the ops are put together from the tiles.
  void set_outputs(std::vector<int> outputs) { outputs_ = std::move(outputs); }

  // Calls `run_ops` on each tile. Returns false, having done nothing, if the batch is one tile.
  // `memory` is kept from one run to the next.
  bool run(const Frame& whole, std::shared_ptr<void>& memory,
           absl::FunctionRef<void(const Frame& tile, int64_t first_sample)> run_ops) const;

 private:
  struct Lane;
  class Run;

  [[nodiscard]] const Type& type_of(int var) const { return program_->vars()[var].type; }

  const Program* program_;
  int64_t most_;
  int64_t least_;
  std::vector<int> shared_;
  std::vector<int> per_sample_;
  std::vector<int> outputs_;
};

}  // namespace cleave
