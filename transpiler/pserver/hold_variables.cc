#include "framework/ir/roles.h"
#include "transpiler/pserver/passes.h"

namespace cleave::pserver_passes {

std::vector<Optimized> optimized_by(const Target& pserver) {
  std::vector<Optimized> dense;
  std::vector<Optimized> tables;
  for (const std::string& name : pserver->updates.trained) {
    if (pserver->source.var(name).is_table()) {
      const bool merged = pserver->options.mode == Mode::kSync;
      tables.push_back({name, nullptr,
                        merged ? grad_name(name) : on_pserver(grad_name(name), pserver.number),
                        "optimize." + name});
      continue;
    }
    for (const Slice& slice : pserver->slices(name)) {
      if (slice.pserver != pserver.number) continue;
      dense.push_back({name, &slice, grad_name(name) + slice.suffix, "optimize." + slice.name()});
      if (!pserver->takes_rows || pserver->source.var(name).type.shape.rank() == 0) continue;
      const Optimized whole = dense.back();
      dense.push_back({name, &slice, whole.gradient + kByRows, whole.block + kByRows, kByRows});
    }
  }
  dense.insert(dense.end(), tables.begin(), tables.end());
  return dense;
}

Program hold_variables(Program program, const Target& pserver) {
  Program held;
  held.attrs = std::move(program.attrs);
  for (const auto& [name, value] : pserver->plan_attrs) held.attrs.set(name, value);
  held.attrs.set("pserver", int64_t{pserver.number});
  held.block(kServeBlock);
  for (Var var : program.vars()) {
    if (!var.persistent()) continue;
    var.attrs.erase("minimizes");
    const auto slices = pserver->layout.find(var.attrs.get_or("slot_of", var.name));
    if (slices == pserver->layout.end()) {
      held.clone_variable(var);
      continue;
    }
    for (const Slice& slice : slices->second) {
      if (slice.pserver == pserver.number) held.add_var(slice_variable(program, var, slice));
    }
  }
  return held;
}

}  // namespace cleave::pserver_passes
