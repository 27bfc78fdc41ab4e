#pragma once

#include "framework/ir/op_def.h"

namespace cleave {

// send, recv, prefetch, exchange, reduce and listen_and_serve.
void add_rpc_ops(OpRegistry& registry);

}  // namespace cleave
