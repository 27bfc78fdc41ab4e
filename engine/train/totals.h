#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/train/score_sketch.h"
#include "framework/runtime/compiled_program.h"
#include "framework/tables/id_index.h"
#include "transpiler/analysis/analysis.h"
#include "transpiler/analysis/means.h"

namespace cleave {

// Losses and metrics over any number of replicas, batches and trainers. It adds up the batch sums
// that they are made of, in float64, and only then finishes them.
class Totals {
 public:
  // No result may be per sample.
  Totals(const Analysis& analysis, Names results);

  // What `add` reads from a scope.
  [[nodiscard]] Names needs() const;
  void add(const Scope& scope, int64_t samples);
  void clear();

  // For another trainer to add.
  [[nodiscard]] std::vector<Value> pack() const;
  void add_packed(std::span<const Value> packed);

  [[nodiscard]] int64_t samples() const { return samples_; }
  [[nodiscard]] bool empty() const { return parts_ == 0; }
  // What one batch of all the samples would give.
  [[nodiscard]] Feed finish() const { return compute(false); }
  // The same, but NaN for a result that is made of means, none of which has any weight.
  [[nodiscard]] Feed report() const { return compute(true); }

 private:
  struct Total {
    Var var;
    Flow flow;
    Shape shape;  // of the value, or of one of its rows if it is sparse
    IdIndex ids;
    std::vector<double> sums;
    std::optional<ScoreSketch> sketch;  // in their place, for the histogram of an AUC
    std::optional<Ints> listed;         // in their place, for rows that are joined

    [[nodiscard]] bool sparse() const { return var.type.kind == VarKind::kSparseRows; }
    void add(const Value& value, double factor);
    [[nodiscard]] Value value(DType dtype, double factor) const;
  };

  [[nodiscard]] Feed compute(bool as_report) const;

  Names results_;
  std::vector<Means> means_;  // of each result
  std::vector<Total> totals_;
  std::shared_ptr<const CompiledProgram> finishing_;
  int64_t samples_ = 0;
  int64_t parts_ = 0;
};

}  // namespace cleave
