#pragma once

#include <functional>
#include <optional>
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

// Sees the program after each pass, which is named like "trainer 0: prefetch_rows".
using PassObserver = std::function<void(const std::string& pass, const Program& program)>;

// Verifies the program after each pass; in a large plan that nobody observes, after the last.
Program run_passes(Program program, std::span<const NamedPass> passes, std::string_view role,
                   const Target& target, const PassObserver& observer);

// The program with each variable replaced by what `change` gives, or dropped if it gives nothing.
Program change_variables(const Program& program,
                         const std::function<std::optional<Var>(Var)>& change);

// Puts the blocks of these names first, in this order, and makes those that are missing.
void order_blocks(Program& program, std::initializer_list<std::string_view> names);

// How listen_and_serve ties a gradient or a table to its block: "emb@GRAD:3".
std::string block_entry(const Program& program, const std::string& name, std::string_view block);

}  // namespace cleave
