#pragma once

#include <functional>

#include "engine/build/nn_parts.h"
#include "operators/math/operands.h"

// What the files that implement nn.h share.
namespace cleave::nn::detail {

// Adds one op, in the program of its first input.
Variable op(std::string_view type, const std::vector<Variable>& inputs, Attrs attrs = {},
            Name name = {});

// Adds all that `build` adds or nothing, and begins an error with the call that the user made.
Variable compose(std::string_view function, const std::vector<Variable>& arguments,
                 const std::function<Variable()>& build);

Variable to_variable(const Operand& operand, const Variable& beside);
// x itself if there is no name.
Variable named(const Variable& x, Name name);
// Repeats x along the axes that only `like` has, or has longer.
Variable broadcast_to(const Variable& x, const Variable& like);
// Throws unless it is known.
int64_t last_length(const Variable& x);
Variable as_float(const Variable& x);
// x itself if it has that shape.
Variable shaped(const Variable& x, const Shape& shape);
// An axis from 0 to rank - 1.
int to_axis(int64_t axis, int rank);
// Gives a weight of one number per sample the rank of x.
Variable aligned_weight(const Variable& weight, const Variable& x);

}  // namespace cleave::nn::detail
