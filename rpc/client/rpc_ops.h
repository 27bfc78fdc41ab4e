#pragma once

#include <functional>
#include <string>
#include <vector>

#include "framework/ir/op_def.h"
#include "framework/runtime/kernel_context.h"

namespace cleave {

// send, send_ahead, recv, prefetch, exchange, reduce and listen_and_serve.
void add_rpc_ops(OpRegistry& registry);

// What one trainer's ops have queued for the next exchange. They wait for no I/O: `exchange`
// and `reduce` stop their block, and whoever runs it sends this, fills in the answers and goes on.
// The pointers lead into the program and the scope.
class Outbox final : public Endpoint {
 public:
  struct Send {
    int pserver;
    const std::string* name;
    Value value;
  };
  struct Recv {
    int pserver;
    const Var* var;
    bool frozen;
    Value* answer;
  };
  struct Prefetch {
    int pserver;
    const std::string* table;
    Tensor ids;
    Type type;  // of the rows
    Value* answer;
  };

  void clear() {
    phase.clear();
    sends.clear();
    recvs.clear();
    prefetches.clear();
  }

  std::function<void(int pserver, std::vector<Value> values)> send_ahead;  // if it is of use
  std::string phase;                                                       // of the sends
  std::vector<Send> sends;
  std::vector<Recv> recvs;
  std::vector<Prefetch> prefetches;
};

}  // namespace cleave
