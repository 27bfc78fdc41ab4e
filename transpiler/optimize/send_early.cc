#include <algorithm>
#include <map>

#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/optimize/passes.h"

namespace cleave::optimize_passes {
namespace {

// A message of its own costs as much as so many numbers.
constexpr int64_t kWorthSendingAhead = 16384;

// For each value of the block, how many of its ops must have run before it is whole.
std::map<std::string, size_t> find_ends(std::span<const Op> block) {
  std::map<std::string, size_t> ends;
  size_t end_of_tiles = 0;
  for (size_t at = 0; at < block.size(); ++at) {
    if (block[at].type == ops::kTiles) end_of_tiles = at + 1 + block[at].attrs.get<int64_t>("ops");
    for (const std::string& name : block[at].outputs) ends[name] = std::max(at + 1, end_of_tiles);
  }
  return ends;
}

}  // namespace

Program send_early(Program program, const Names& /*fetch*/, const OpRegistry& /*registry*/) {
  if (program.attrs.get_or<std::string>("mode", "") != "sync" || program.ops(kPushBlock).empty()) {
    return program;
  }
  std::vector<Op>& compute = program.block(kComputeBlock).ops;
  std::vector<Op>& push = program.block(kPushBlock).ops;
  std::map<std::string, size_t> ends = find_ends(compute);
  // Of the ops that do real work. A gradient that follows it has nothing left to travel beside.
  size_t last_end = 0;
  for (const auto& [name, end] : ends) {
    const Type& type = program.var(name).type;
    const bool is_work = type.kind == VarKind::kDense && compute[end - 1].type != ops::kSum &&
                         (!type.shape.is_static() || type.shape.elements() >= kWorthSendingAhead);
    if (is_work) last_end = std::max(last_end, end);
  }

  std::map<size_t, std::vector<Op>, std::greater<>> added;  // after so many ops
  std::map<size_t, Op> sends;
  std::map<std::string, const Op*> cuts;
  for (const Op& op : push) {
    if ((op.type == ops::kSplit || op.type == ops::kSplitIds) && ends.contains(op.inputs[0])) {
      for (const std::string& part : op.outputs) cuts[part] = &op;
    }
    for (const std::string& name : op.type == ops::kSend ? op.inputs : Names()) {
      const Op* cut = cuts.contains(name) ? cuts[name] : nullptr;
      const auto end = ends.find(cut == nullptr ? name : cut->inputs[0]);
      const Type& type = program.var(name).type;
      if (end == ends.end() || end->second >= last_end ||
          (type.kind == VarKind::kDense && type.shape.elements() < kWorthSendingAhead)) {
        continue;
      }
      std::vector<Op>& here = added[end->second];
      if (cut != nullptr && std::ranges::count(here, *cut) == 0) here.push_back(*cut);
      Op& send = sends.try_emplace(end->second, Op{ops::kSendAhead}).first->second;
      Ints pservers = send.attrs.get_or("pservers", Ints());
      pservers.push_back(op.attrs.get<int64_t>("pserver"));
      send.attrs.set("pservers", std::move(pservers));
      send.inputs.push_back(name);
    }
  }
  for (auto& [end, here] : added) {
    for (const Op& cut : here) std::erase(push, cut);
    here.push_back(sends.at(end));
    compute.insert(compute.begin() + static_cast<ptrdiff_t>(end), here.begin(), here.end());
  }
  return program;
}

}  // namespace cleave::optimize_passes
