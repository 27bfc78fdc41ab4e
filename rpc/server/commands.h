#pragma once

#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "framework/base/error.h"
#include "rpc/server/served_plan.h"
#include "rpc/server/tape.h"

namespace cleave {

// A checkpoint's folder as a trainer has given it. Throws if it leads out of the storage.
std::filesystem::path allowed_folder(const std::string& given,
                                     const std::optional<std::filesystem::path>& storage);

// What a command acts on.
struct CommandTarget {
  ServedPlan* plan;
  int rank;  // of the trainer that asks
  // Of the same trainer. Only the runner's constructor calls it.
  std::function<ServedPlan&(uint64_t number)> other_plan;
  std::optional<std::filesystem::path> storage;  // no path outside it is touched
  // Why the pserver's tables cannot grow by so many bytes, or nothing.
  std::function<std::string(int64_t)> shortage;
  Tape* tape;  // null if every copy runs the command, and nothing but the copy decides its outcome
};

// Carries out a wire::Command or a wire::Query. Unless it ends in StateLost, one that fails has
// changed no value.
class CommandRunner {
 public:
  CommandRunner(Message request, CommandTarget target);
  ~CommandRunner();

  // If so, `run` can be on another thread. It touches only the plans' values and ledgers.
  [[nodiscard]] static bool uses_files(const wire::Request& request, bool tables_spill);
  // If so, `run` touches neither, and the plans can go on meanwhile.
  [[nodiscard]] bool goes_behind_steps() const;
  [[nodiscard]] bool is_save() const;
  // If not, a backup takes the primary's outcome in the place of running it.
  [[nodiscard]] bool changes_values() const;
  // Such as "writing a checkpoint".
  [[nodiscard]] const char* name() const;

  void run();
  // Gives the reply, from the outcome of `run`.
  Message finish(std::future<void>& outcome);

 private:
  class Work;

  std::unique_ptr<Work> work_;
};

}  // namespace cleave
