#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "framework/base/error.h"
#include "rpc/server/served_plan.h"

namespace cleave {

// What a command acts on.
struct CommandTarget {
  ServedPlan* plan;
  std::function<ServedPlan&(uint64_t number)> other_plan;  // of the same trainer
  std::optional<std::filesystem::path> storage;            // no path outside it is touched
  // Why the pserver's tables cannot grow by so many bytes, or nothing.
  std::function<std::string(int64_t)> shortage;
};

// Carries out a wire::Command or a wire::Query, and fills in its reply. Unless it throws StateLost,
// one that throws has changed no value.
void run_command(const Message& request, const CommandTarget& target, Message& reply);

}  // namespace cleave
