#include "operators/operators.h"

namespace cleave {

// An op exists because its family is listed here; nothing registers itself.
void add_operators([[maybe_unused]] OpRegistry& registry) {}

}  // namespace cleave
