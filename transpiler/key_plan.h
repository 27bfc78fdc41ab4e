#pragma once

#include <string>
#include <vector>

#include "framework/ir/op_def.h"
#include "transpiler/analysis/layout.h"
#include "transpiler/analysis/updates.h"

namespace cleave {

// The pserver programs of one KVStore key: a parameter or a table whose gradients are computed
// elsewhere. In a step each trainer sends a whole gradient, some rows, or nothing.
class KeyPlan {
 public:
  // Of `source`, only the key and the update block count. The key's blocks lie on consecutive
  // pservers from `first_pserver` on. The registry must outlive the plan.
  KeyPlan(Program source, std::string key, const PlanOptions& options, int first_pserver,
          const OpRegistry& registry);

  [[nodiscard]] const Var& var() const { return source_.var(key_); }
  [[nodiscard]] const Attrs& attrs() const { return attrs_; }
  // In the order of their rows. A table has one on each pserver, for the ids that it owns.
  [[nodiscard]] const std::vector<Slice>& slices() const { return slices_; }
  // The key, its slots, and its own step count and rate, by the names that a checkpoint has.
  [[nodiscard]] std::vector<Var> state() const;
  [[nodiscard]] std::string rate_name() const { return key_ + "@RATE"; }
  // The input that takes this trainer's dense or sparse gradient.
  [[nodiscard]] std::string input_name(VarKind kind, int trainer) const;

  [[nodiscard]] Program pserver_program(int pserver) const;

 private:
  // What a variable of the source is called in the program of that slice.
  [[nodiscard]] std::string name_in(const Slice& slice, const std::string& name,
                                    std::string_view block) const;
  [[nodiscard]] Var held(const Slice& slice, const Var& var) const;
  void append(Program& program, const Slice& slice, std::string_view block, Op op) const;
  Names add_inputs(Program& program, const Slice& slice, VarKind kind) const;
  // These give the block's entry for listen_and_serve.
  std::string add_update(Program& program, const Slice& slice, const Names& gradients,
                         const std::string& block) const;
  std::string add_prefetch(Program& program, const Slice& slice) const;

  Program source_;
  std::string key_;
  PlanOptions options_;
  const OpRegistry* registry_;
  Updates updates_;
  std::vector<Slice> slices_;
  Attrs attrs_;
};

}  // namespace cleave
