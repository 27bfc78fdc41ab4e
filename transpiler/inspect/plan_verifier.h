#pragma once

#include <span>

#include "framework/ir/program.h"

namespace cleave {

// Throws, naming the role and the variable, unless these programs fit each other and the source:
//   - each send has a receiver of its type, and each input of a pserver has its senders;
//   - each recv and prefetch has a source of its type;
//   - the slices of each parameter and slot tile it;
//   - each slice or table that the source updates is updated by exactly one block.
// It trusts nothing of the analysis. Each program must have passed the verifier of programs.
void verify_plan(const Program& source, std::span<const Program> trainers,
                 std::span<const Program> pservers);

}  // namespace cleave
