#include "transpiler/pass.h"

#include <algorithm>
#include <ranges>

#include "framework/base/error.h"
#include "framework/ir/verifier.h"

namespace cleave {

void Target::append(Program& program, std::string_view block, Op op) const {
  append_op(program, block, std::move(op), *analysis->registry);
}

void run_pass(Program& program, const std::string& name,
              const std::function<Program(Program)>& rewrite, const OpRegistry* registry,
              const PassObserver& observer) {
  try {
    program = rewrite(std::move(program));
    if (registry != nullptr) verify(program, *registry);
  } catch (const Error& error) {
    fail("cannot transpile for {}: {}", name, error.what());
  }
  if (observer) observer(name, program);
}

Program run_passes(Program program, std::span<const NamedPass> passes, std::string_view role,
                   const Target& target, const PassObserver& observer) {
  for (const NamedPass& pass : passes) {
    const bool verifies = target->options.is_small() || observer || &pass == &passes.back();
    run_pass(
        program, fmt::format("{} {}: {}", role, target.number, pass.name),
        [&](Program before) { return pass.rewrite(std::move(before), target); },
        verifies ? target->registry : nullptr, observer);
  }
  return program;
}

std::multiset<std::string> names_read(const Program& program, const Names& fetch) {
  std::multiset<std::string> names(fetch.begin(), fetch.end());
  for (const Block& block : program.blocks) {
    for (const Op& op : block.ops) names.insert(op.inputs.begin(), op.inputs.end());
  }
  return names;
}

std::string emit_op(Program& program, std::vector<Op>& ops, std::string_view type, Names inputs,
                    Attrs attrs, const OpRegistry& registry) {
  std::string name = program.unique_name(inputs.front() + "@PART");
  const Op& op =
      ops.emplace_back(Op{std::string(type), std::move(inputs), {name}, std::move(attrs)});
  program.add_var({.name = name, .type = registry.infer(program, op).front()});
  return name;
}

void replace_ops(Program& program, const Replacements& replacements, const Names& fetch,
                 const OpRegistry& registry) {
  const std::multiset<std::string> were_read = names_read(program, {});
  for (Block& block : program.blocks) {
    std::vector<Op> ops;
    for (const Op& op : block.ops) {
      if (const auto other = replacements.find(&op); other != replacements.end()) {
        std::ranges::copy(other->second, std::back_inserter(ops));
      } else {
        ops.push_back(op);
      }
    }
    block.ops = std::move(ops);
  }

  std::multiset<std::string> read = names_read(program, fetch);
  const auto has_lost_its_readers = [&](const std::string& name) {
    return were_read.contains(name) && !read.contains(name);
  };
  for (Block& block : std::views::reverse(program.blocks)) {
    for (auto op = block.ops.end(); op != block.ops.begin();) {
      --op;
      if (registry.at(op->type).has(kHasEffect) ||
          !std::ranges::all_of(op->outputs, has_lost_its_readers)) {
        continue;
      }
      for (const std::string& name : op->inputs) read.erase(read.find(name));
      op = block.ops.erase(op);
    }
  }
  program.drop_unused_temporaries();
}

bool updates_in_place(const Program& program) {
  const Mentions writers(program, &Op::outputs);
  return std::ranges::any_of(program.vars(), [&](const Var& var) {
    return var.persistent() && !writers.of(var.name).ops.empty();
  });
}

void order_blocks(Program& program, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) program.block(name);
  std::ranges::stable_sort(program.blocks, {}, [&](const Block& block) {
    return std::ranges::find(names, block.name) - names.begin();
  });
}

}  // namespace cleave
