#pragma once

#include "transpiler/pass.h"

// The passes that make a trainer's program, in their order.
namespace cleave::trainer_passes {

// Leaves the forward ops, as the block `compute`.
Program drop_updates(Program program, const Target& trainer);
// Lets the ops that mix samples see those of all trainers.
Program join_batches(Program program, const Target& trainer);
// Adds this trainer's part of the step's normaliser.
Program count_weight(Program program, const Target& trainer);
// Turns each lookup in a table into a gather from rows that the pservers send.
Program prefetch_rows(Program program, const Target& trainer);
// Turns dense parameters into values that the pservers send.
Program receive_parameters(Program program, const Target& trainer);
// Where the loss needs it, has the batch sums added up over the trainers before the backward pass.
Program reduce_batch_sums(Program program, const Target& trainer);
// Adds the backward pass, which ends in a gradient for each trained parameter and table.
Program derive_gradients(Program program, const Target& trainer);
// Cuts the gradients up and sends each piece to its owner.
Program send_gradients(Program program, const Target& trainer);
// Moves what no gradient needs into a block that runs only on request.
Program defer_reports(Program program, const Target& trainer);

// The attributes, with what else an op needs to route the table's ids.
Attrs routing(const Var& table, Attrs attrs);
// The gradients of a table that this trainer sends, one to each pserver.
Names table_grad_list(const Target& trainer, const std::string& table);

// Attribute of the rows from which a trained table's lookups gather: [the table, their ids].
inline constexpr const char* kRowsOf = "rows_of";

}  // namespace cleave::trainer_passes
