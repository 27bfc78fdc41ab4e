#pragma once

#include "engine/build/builder.h"

namespace cleave::optim {

// Makes each step add to a table's rows the number of times that they were looked up, over all
// trainers. `rows` is that lookup, [batch, 1]. No optimizer changes the table, and no loss is
// affected.
void tally(const Variable& table, const Variable& rows);

}  // namespace cleave::optim
