#pragma once

#include <functional>
#include <string>

#include "framework/runtime/kernel_context.h"
#include "framework/runtime/scope.h"

namespace cleave {

// Keeps an update that would overflow from being applied. Sums and products of ordinary numbers
// cannot overflow, so only a step that meets a huge one is tried out first, on copies.
class OverflowGuard {
 public:
  explicit OverflowGuard(const Scope& scope);

  [[nodiscard]] bool has_met_huge_values() const { return watch_.huge; }

  // For values that were set from outside: these, or all the dense ones of the scope.
  void note(const Var& var, const Tensor& values);
  void survey(const Scope& scope);

  // For the RunOptions of every update.
  [[nodiscard]] UpdateWatch* watch() { return &watch_; }
  // Runs `update`, and puts the scope back. Says what would overflow, or nothing.
  [[nodiscard]] std::string try_out(Scope& scope, const std::function<void()>& update);
  // Throws if an update that was applied has overflowed all the same.
  void check() const;

 private:
  [[nodiscard]] std::string describe(const std::string& name) const;

  Names float16_tables_;
  UpdateWatch watch_;
};

}  // namespace cleave
