#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "framework/checkpoints/shard_saver.h"
#include "framework/ir/program.h"
#include "framework/tables/spill.h"
#include "rpc/cluster/coordinator.h"

namespace cleave {

struct PserverOptions {
  // Where others reach this pserver.
  std::string address;
  // These matter only to a rendezvous. Otherwise the first trainer says which pserver this is.
  int index = 0;
  int pservers = 1;
  std::string rendezvous;  // the coordinator's address, for all others
  // The job's first plan, if the trainers do not bring it.
  std::optional<Program> program;
  // The only folder in which checkpoints may be.
  std::optional<std::filesystem::path> storage;
  // Steps stop once the tables take this many bytes, unless they spill.
  std::optional<int64_t> memory_limit;
  std::shared_ptr<Spill> spill;
  int threads = 1;  // that parallel_for will have
  // Runs work with files, as a rule on another thread, and then has `tick` called. Such work can
  // call it too.
  std::function<void(std::function<void()>)> in_background = ShardSaverOptions().in_background;
  int64_t small_save_bytes = ShardSaverOptions().small_bytes;
  TimeLimits limits;
  // Only for a copy of a view's place: the bytes of all that its process holds.
  std::function<int64_t()> all_table_bytes;
  uint64_t pieces_under_way = 16;  // of rows, to a joining copy
  // In a trainer's own process, which does the reporting and the timing out.
  bool embedded = false;
  // Called if the job ends because another process has failed or is lost.
  std::function<void()> on_others_failure;
  std::function<void()> on_drained = [] {};
  // The words are those of Roll, in python/cleave/_launcher/roles.py.
  std::function<void(const char* what, const char* whom, int number)> tell_launcher =
      [](const char*, const char*, int) {};
  bool is_launched = false;  // by one that can start the whole job again

  // Gives the reason with which to stop.
  [[nodiscard]] std::string announce_restart(int with_pservers) const {
    tell_launcher("restarts", "pservers", with_pservers);
    return fmt::format("stops the job, which resumes with {} pservers", with_pservers);
  }
  // It joins a job that has begun, and is none of those that the job waits for.
  [[nodiscard]] bool is_spare() const { return index >= pservers; }
  [[nodiscard]] bool is_coordinator() const { return index == Coordinator::kPserver; }
  // Before any trainer has said which pserver this is.
  [[nodiscard]] bool knows_place() const { return pservers > 1 || program; }
  [[nodiscard]] std::string name(bool with_index) const {
    return with_index ? fmt::format("pserver {} ({})", index, address)
                      : fmt::format("the pserver at {}", address);
  }
};

}  // namespace cleave
