#include "transpiler/inspect/transfers.h"

#include <charconv>

#include "framework/base/error.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"

namespace cleave {
namespace {

void add_transfers(const Op& op, Transfer common, std::vector<Transfer>& transfers) {
  const bool sends = op.type == ops::kSend || op.type == ops::kReduce;
  if (!sends && op.type != ops::kRecv && op.type != ops::kPrefetch) return;
  common.pserver = op.attrs.get<int64_t>("pserver");
  const auto add = [&](Transfer::Kind kind, const std::string& name,
                       const std::string& value) -> Transfer& {
    Transfer& transfer = transfers.emplace_back(common);
    transfer.kind = kind;
    transfer.name = name;
    transfer.value = value;
    return transfer;
  };
  if (op.type == ops::kPrefetch) {
    add(Transfer::kPrefetch, op.attrs.get<std::string>("table"), op.outputs[0]).ids = op.inputs[0];
    return;
  }
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    add(Transfer::kSend, op.attrs.get<Names>("names")[i], op.inputs[i]).phase =
        op.attrs.get<std::string>("phase");
  }
  for (const std::string& name : op.outputs) {
    add(Transfer::kRecv, name, name).frozen = op.attrs.flag("frozen");
  }
}

// The entries are "name:index of a block".
std::map<std::string, const Block*> blocks_by_name(const Program& pserver, const Names& entries) {
  std::map<std::string, const Block*> blocks;
  for (const std::string& entry : entries) {
    const size_t colon = entry.rfind(':');
    size_t index = pserver.blocks.size();
    if (colon != std::string::npos) std::from_chars(&entry[colon + 1], &entry[entry.size()], index);
    if (index >= pserver.blocks.size()) fail("'{}' names no block", entry);
    if (!blocks.emplace(entry.substr(0, colon), &pserver.blocks[index]).second) {
      fail("'{}' has two blocks", entry.substr(0, colon));
    }
  }
  return blocks;
}

}  // namespace

std::vector<Transfer> transfers_of(const Program& trainer) {
  std::vector<Transfer> transfers;
  int round_trip = 0;
  for (const Block& block : trainer.blocks) {
    if (block.name == kFlushBlock) continue;
    for (const Op& op : block.ops) {
      add_transfers(op, {.block = block.name, .round_trip = round_trip}, transfers);
      if (op.type == ops::kExchange || op.type == ops::kReduce) ++round_trip;
    }
  }
  for (Transfer& transfer : transfers) {
    if (transfer.round_trip == round_trip) transfer.round_trip = 0;
  }
  return transfers;
}

Service::Service(const Program& pserver) {
  const std::vector<Op>& serve = pserver.ops(kServeBlock);
  if (serve.size() != 1 || serve[0].type != ops::kListenAndServe) {
    fail("the block '{}' must be one listen_and_serve", kServeBlock);
  }
  const Attrs& attrs = serve[0].attrs;
  phases = attrs.get<Names>("phases");
  optimize_by_gradient = blocks_by_name(pserver, attrs.get<Names>("grad_to_block"));
  prefetch_by_table = blocks_by_name(pserver, attrs.get<Names>("prefetch"));
}

}  // namespace cleave
