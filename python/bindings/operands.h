#pragma once

#include "engine/build/nn.h"
#include "python/bindings/convert.h"

namespace cleave::python {

using Binary = Variable (*)(const Operand&, const Operand&, nn::Name);

// A Variable, a number or an array. The last two take the dtype of the variable beside them.
Operand to_operand(nb::handle object, const Variable& beside);
// Either may be a number or an array.
Variable apply(Binary function, nb::handle a, nb::handle b, nn::Name name);

void bind_variable_operators();

}  // namespace cleave::python
