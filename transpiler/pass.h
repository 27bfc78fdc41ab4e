#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "framework/ir/program.h"
#include "transpiler/analysis/analysis.h"

namespace cleave {

// The trainer or the pserver whose program a pass works towards.
struct Target {
  const Analysis* analysis = nullptr;
  int number = 0;

  const Analysis* operator->() const { return analysis; }
  // append_op, with the plan's registry.
  void append(Program& program, std::string_view block, Op op) const;
};

struct NamedPass {
  std::string_view name;
  Program (*rewrite)(Program, const Target&);
};

// Runs one pass, verifies its result unless there is no registry, and shows it to any observer.
void run_pass(Program& program, const std::string& name,
              const std::function<Program(Program)>& rewrite, const OpRegistry* registry,
              const PassObserver& observer);
// Verifies the program after each pass; in a large plan that nobody observes, after the last.
Program run_passes(Program program, std::span<const NamedPass> passes, std::string_view role,
                   const Target& target, const PassObserver& observer);

// Puts the blocks of these names first, in this order, and makes those that are missing.
void order_blocks(Program& program, std::initializer_list<std::string_view> names);

}  // namespace cleave
