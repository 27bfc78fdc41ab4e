#pragma once

#include <fmt/format.h>

#include <string_view>

#include "framework/base/error.h"
#include "framework/ir/program.h"

namespace cleave {

[[noreturn]] inline void refuse(const Op& op, std::string_view reason) {
  fail("cannot distribute {} = {}({}): {}", fmt::join(op.outputs, ", "), op.type,
       fmt::join(op.inputs, ", "), reason);
}

}  // namespace cleave
