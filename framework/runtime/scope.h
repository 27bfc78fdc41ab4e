#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "framework/ir/program.h"
#include "framework/runtime/value.h"
#include "framework/tables/table.h"

namespace cleave {

// The values of one program's variables. It starts with the persistent ones at their initial
// values, and owns the tables. The program must outlive it. Not thread-safe.
class Scope {
 public:
  explicit Scope(const Program& program, const TableStorage& storage = {});

  // With this one's values, which neither may then change. This one must outlive it.
  [[nodiscard]] Scope share_state() const;

  [[nodiscard]] const Program& program() const { return *program_; }
  Value& at(int position) { return values_[position]; }
  Value& at(std::string_view name) { return values_[program_->position_of(name)]; }
  [[nodiscard]] const Value& at(std::string_view name) const {
    return values_[program_->position_of(name)];
  }

 private:
  friend class CompiledProgram;
  friend class OverflowGuard;

  Scope() = default;

  const Program* program_ = nullptr;
  std::vector<Value> values_;
  std::vector<std::unique_ptr<Table>> tables_;
  std::vector<std::shared_ptr<void>> scratch_;  // one per op
};

// For a dense variable, or a slice of one.
Tensor initial_value(const Var& var, uint64_t seed);

}  // namespace cleave
