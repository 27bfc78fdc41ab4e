#pragma once

#include <memory>
#include <string>
#include <vector>

#include "framework/runtime/value.h"
#include "rpc/wire/limits.h"
#include "rpc/wire/wire.pb.h"

namespace cleave {

struct Message {
  wire::Header header;
  std::vector<Value> values;
  bool bfloat16 = false;  // arrays of floats may be rounded on their way, but not scalars

  // Each of these makes the message one of that kind.
  wire::Request& as_request() { return *header.mutable_request(); }
  wire::Reply& as_reply() { return *header.mutable_reply(); }
};

// What a connection carries.
struct Packet {
  wire::Control control;
  std::shared_ptr<const Message> message;  // may be null
};

inline void refuse(wire::Reply& reply, const std::string& cause) {
  reply.set_status(wire::REFUSED);
  reply.set_error(cause);
}

inline Message failure_message(const std::string& cause) {
  Message message;
  message.header.set_failure(cause);
  return message;
}

}  // namespace cleave
