#include <map>

#include "transpiler/optimize/passes.h"
#include "transpiler/pass.h"

namespace cleave::optimize_passes {

Program pack_weights(Program program, const Names& /*fetch*/, const OpRegistry& registry) {
  if (updates_in_place(program)) return program;
  for (Block& block : program.blocks) {
    std::map<std::pair<std::string, bool>, std::string> packed;
    for (Op& op : std::exchange(block.ops, {})) {
      const bool multiplies =
          op.type == "matmul" || op.type == "linear" || op.type == "gated_matmul";
      const Shape result = multiplies ? program.var(op.outputs[0]).type.shape : Shape();
      // One column is read as it is.
      if (result.has_batch() && result.back() > 1) {
        const bool transposed = op.attrs.flag("transpose_b");
        std::string& name = packed[{op.inputs[1], transposed}];
        if (name.empty()) {
          name = program.unique_name(op.inputs[1] + "@PACKED");
          Op pack{"pack", {op.inputs[1]}, {name}};
          if (transposed) pack.attrs.set("transpose_b", true);
          append_op(program, block.name, std::move(pack), registry);
        }
        op.inputs[1] = name;
        op.attrs.set("packed", result.back());
      }
      block.ops.push_back(std::move(op));
    }
  }
  return program;
}

}  // namespace cleave::optimize_passes
