#pragma once

#include "framework/ir/op_def.h"
#include "framework/ir/program.h"

// The passes that ready a program for running, in their order. Each takes a verified program that
// has its gradients, since the ops that they make have none. `fetch` names the temporaries that
// will be read after a run.
namespace cleave::optimize_passes {

// Where the gradients of neighbouring slices are added up among zeros, puts them side by side.
Program join_slices(Program program, const Names& fetch, const OpRegistry& registry);

// Chooses how many samples a tile has, for `tile`. It comes early, so that what is fetched changes
// no sum's order.
Program size_tiles(Program program, const Names& fetch, const OpRegistry& registry);

// Finds a layer norm, a softmax's gradient or a pooled lookup among plain ops, and gives it a
// kernel of its own. Results differ by rounding.
Program recognize(Program program, const Names& fetch, const OpRegistry& registry);

// Multiplies each distinct gathered row by a trained weight once, instead of once for each sample,
// in both directions. Sums are then made in another order, so results differ by rounding.
Program factor(Program program, const Names& fetch, const OpRegistry& registry);
// Makes one op of a chain of ops within a block, which gives the same values in fewer passes over
// memory. The temporaries inside a chain are gone.
Program fuse(Program program, const Names& fetch, const OpRegistry& registry);
// Has `deduplicate` say which pserver owns each id, so that no later op hashes the id again.
Program route_once(Program program, const Names& fetch, const OpRegistry& registry);
// Drops from the report block all that no fetch needs. It follows the others, so that what is
// fetched does not change how the rest is computed.
Program prune_reports(Program program, const Names& fetch, const OpRegistry& registry);
// Lays each weight out for its products once, and not for each tile.
Program pack_weights(Program program, const Names& fetch, const OpRegistry& registry);

// Brings together the ops that treat each sample on its own, forward and backward, behind as few
// `tiles` ops as can be. Sums over the batch are then made in another order, so results differ by
// rounding.
Program tile(Program program, const Names& fetch, const OpRegistry& registry);

// In sync mode, lets each large gradient set out as soon as the backward pass has finished it.
Program send_early(Program program, const Names& fetch, const OpRegistry& registry);

// Writes into a trainer's program the order in which a step runs its blocks.
Program schedule(Program program, const Names& fetch, const OpRegistry& registry);

}  // namespace cleave::optimize_passes
