#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "framework/ir/program.h"

namespace cleave {

// One value that travels between a trainer and a pserver.
struct Transfer {
  enum Kind : uint8_t { kSend, kRecv, kPrefetch };

  Kind kind = kSend;
  int64_t pserver = 0;
  std::string name;   // on the pserver: an input, a variable or a table
  std::string value;  // on the trainer: what is sent, or what is received
  std::string block;  // of the trainer program
  std::string phase;  // of a send
  std::string ids;    // of a prefetch
  bool frozen = false;
  bool can_repeat = false;  // for the gradient of an all_reduce
  // Counts from 0. The last sends of a step travel with the first round trip of the next.
  int round_trip = 0;
};

// Read from the ops of a trainer program, in their order.
std::vector<Transfer> transfers_of(const Program& trainer);

}  // namespace cleave
