#pragma once

#include <functional>
#include <map>
#include <set>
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

// The readers or the writers of each variable, in order. It points into the program.
class Mentions {
 public:
  struct Places {
    std::vector<const Op*> ops;
    std::set<const Block*> blocks;
  };

  // `operands` is &Op::inputs or &Op::outputs.
  Mentions(const Program& program, Names Op::* operands) {
    for (const Block& block : program.blocks) {
      for (const Op& op : block.ops) {
        for (const std::string& name : op.*operands) {
          places_[name].ops.push_back(&op);
          places_[name].blocks.insert(&block);
        }
      }
    }
  }

  [[nodiscard]] const Places& of(const std::string& name) const {
    static const Places none;
    const auto at = places_.find(name);
    return at == places_.end() ? none : at->second;
  }

 private:
  std::map<std::string, Places> places_;
};

// Each name as often as an op reads it, or `fetch` has it.
std::multiset<std::string> names_read(const Program& program, const Names& fetch);

// Appends an op to `ops`, declares its one output, and returns the name of that.
std::string emit_op(Program& program, std::vector<Op>& ops, std::string_view type, Names inputs,
                    Attrs attrs, const OpRegistry& registry);

// For some ops of a program, those that take their place.
using Replacements = std::map<const Op*, std::vector<Op>>;

// Also drops the ops whose results only the replaced ones read, unless they are fetched.
void replace_ops(Program& program, const Replacements& replacements, const Names& fetch,
                 const OpRegistry& registry);

// Whether an op changes a parameter or state. If none does, an op can read them at any time.
bool updates_in_place(const Program& program);

// Puts the blocks of these names first, in this order, and makes those that are missing.
void order_blocks(Program& program, std::initializer_list<std::string_view> names);

}  // namespace cleave
