#pragma once

#include "engine/build/builder.h"

namespace cleave::optim {

// Makes each step add to a table's rows the number of times that they were looked up, over all
// trainers. `rows` is that lookup. No optimizer changes the table, and no loss is
// affected.
void tally(const Variable& table, const Variable& rows);

// Makes each step move each parameter by that share of the way to its figure, which is computed
// from the batch. No optimizer changes those parameters.
void track(const std::vector<std::pair<Variable, Variable>>& figures, double momentum);

}  // namespace cleave::optim
