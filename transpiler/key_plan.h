#pragma once

#include <string>
#include <vector>

#include "transpiler/analysis/analysis.h"

namespace cleave {

// The plan of one KVStore key: a program of one parameter or table, whose gradients the workers
// compute by themselves. So it has no trainer programs, and its pservers' come from the usual
// passes.
class KeyPlan {
 public:
  // The key's slices lie on consecutive pservers from `first_pserver` on. The registry must outlive
  // the plan.
  KeyPlan(Program source, std::string key, const PlanOptions& options, int first_pserver,
          const OpRegistry& registry);

  [[nodiscard]] const Program& source() const { return analysis_.source; }
  [[nodiscard]] const Var& var() const { return source().var(key_); }
  [[nodiscard]] const Attrs& attrs() const { return analysis_.plan_attrs; }
  // In the order of their rows. A table has one on each pserver, for the ids that it owns.
  [[nodiscard]] const std::vector<Slice>& slices() const { return slices_; }
  // The inputs that take a worker's weight, and its dense or sparse gradient for each slice.
  [[nodiscard]] std::string weight_name(int trainer) const;
  [[nodiscard]] Names gradient_names(VarKind kind, int trainer) const;

  [[nodiscard]] Program pserver_program(int pserver) const;

 private:
  Analysis analysis_;
  std::string key_;
  std::vector<Slice> slices_;
};

// For a pserver that holds nothing of a plan.
Program idle_pserver_program(Attrs plan_attrs, int pserver, const OpRegistry& registry);

}  // namespace cleave
