#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "framework/base/error.h"
#include "rpc/protocol/ledger.h"
#include "rpc/protocol/shard.h"

namespace cleave {

// A command failed half-way, so that the pserver's values are no longer those of any step.
class StateLost : public Error {
 public:
  using Error::Error;
};

// What a command acts on.
struct CommandTarget {
  Shard* shard;
  std::vector<Shard*> covered;  // by a save or a load
  Ledger* ledger;
  int trainers;
  std::vector<int> living;                       // those of them that are not lost
  std::optional<std::filesystem::path> storage;  // no path outside it is touched
  // Why the pserver's tables cannot grow by so many bytes, or nothing.
  std::function<std::string(int64_t)> shortage;
};

// Carries out a command and fills in its reply. Unless it throws StateLost, a command that throws
// has changed no value.
void run_command(const Message& request, const CommandTarget& target, Message& reply);

}  // namespace cleave
