#include "engine/serve/forward_program.h"

#include <algorithm>
#include <set>

#include "engine/build/all_ops.h"
#include "framework/base/error.h"
#include "framework/ir/prune.h"
#include "transpiler/pass.h"
#include "transpiler/plan.h"

namespace cleave {
namespace {

// Moves the ops that depend on no input, such as the packing of weights, to a block before the
// rest.
Program with_constants_first(Program program, const Names& fetch) {
  std::set<std::string> constants;
  for (const Var& var : program.vars()) {
    if (var.persistent()) constants.insert(var.name);
  }
  Block first{"constants", {}};
  std::vector<Op>& rest = program.block(kForwardBlock).ops;
  for (Op& op : std::exchange(rest, {})) {
    const bool is_constant =
        !op.outputs.empty() && std::ranges::find_first_of(op.outputs, fetch) == op.outputs.end() &&
        std::ranges::all_of(op.inputs, [&](const auto& name) { return constants.contains(name); });
    if (is_constant) constants.insert(op.outputs.begin(), op.outputs.end());
    (is_constant ? first.ops : rest).push_back(std::move(op));
  }
  program.blocks.insert(program.blocks.begin(), std::move(first));
  return program;
}

}  // namespace

Program forward_program(const Program& source, const Names& fetch) {
  if (fetch.empty()) fail("a predictor needs the name of at least one value to fetch");
  std::vector<Op> ops = ops_needed_for(in_mode(source.ops(kForwardBlock), false), fetch);
  std::set<std::string> read;
  std::set<std::string> written;
  for (const Op& op : ops) {
    read.insert(op.inputs.begin(), op.inputs.end());
    written.insert(op.outputs.begin(), op.outputs.end());
  }
  for (const std::string& name : fetch) {
    if (written.contains(source.var(name).name)) continue;
    fail("cannot fetch '{}': the forward pass does not compute it", name);
  }
  Program program = change_variables(source, [&](Var var) -> std::optional<Var> {
    if (var.role != Role::kInput && !read.contains(var.name) && !written.contains(var.name)) {
      return std::nullopt;
    }
    // No row is made or dropped any more.
    for (const char* name : {"minimizes", "admit_after", "expire_after", "max_rows"})
      var.attrs.erase(name);
    return var;
  });
  program.blocks = {{std::string(kForwardBlock), std::move(ops)}};
  return with_constants_first(optimize(std::move(program), {.fetch = fetch}, all_ops()), fetch);
}

}  // namespace cleave
