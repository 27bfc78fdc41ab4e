#include "transpiler/inspect/transfers.h"

#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"

namespace cleave {
namespace {

void add_transfers(const Op& op, Transfer common, std::vector<Transfer>& transfers) {
  if (op.type == ops::kAllReduce) {
    const Round round(op.attrs.get<int64_t>("round"));
    Transfer& send = transfers.emplace_back(common);
    send.name = round.part_of(op.attrs.get<int64_t>("trainer"));
    send.value = op.inputs[0];
    send.phase = round.phase;
    send.can_repeat = true;
    common.kind = Transfer::kRecv;
    common.name = round.total;
    common.value = op.outputs[0];
    transfers.push_back(std::move(common));
    return;
  }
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

}  // namespace

std::vector<Transfer> transfers_of(const Program& trainer) {
  std::vector<Transfer> transfers;
  int round_trip = 0;
  for (const Block& block : trainer.blocks) {
    if (block.name == kFlushBlock) continue;
    for (const Op& op : block.ops) {
      add_transfers(op, {.block = block.name, .round_trip = round_trip}, transfers);
      if (op.type == ops::kExchange || op.type == ops::kReduce || op.type == ops::kAllReduce)
        ++round_trip;
    }
  }
  for (Transfer& transfer : transfers) {
    if (transfer.round_trip == round_trip) transfer.round_trip = 0;
  }
  return transfers;
}

}  // namespace cleave
