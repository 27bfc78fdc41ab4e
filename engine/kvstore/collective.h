#pragma once

#include <cstdint>
#include <string>

namespace cleave {

// An allreduce or a broadcast. Workers' calls of one name meet in the order in which each made
// them, and all workers get the same bits.
struct Collective {
  enum class Op : uint8_t { kSum, kMean, kBroadcast };

  std::string name;
  Op op = Op::kSum;
  int root = 0;  // of a broadcast
  // What the workers compare and messages show, if the caller has converted the value's type.
  std::string original_type;
};

}  // namespace cleave
