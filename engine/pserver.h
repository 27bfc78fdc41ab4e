#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "engine/cluster.h"
#include "framework/ir/program.h"

namespace cleave {

struct ServeOptions {
  // By default the rendezvous for pserver 0, a free port on the route to it for the others, and
  // without one 127.0.0.1:0.
  std::string listen;
  // For trainers that are given only a rendezvous, which is pserver 0's address.
  int index = 0;
  int pservers = 1;
  std::string rendezvous;
  // The job's first plan, if the trainers do not bring it. It says which pserver this is.
  std::optional<Program> program;
  // The only folder in which checkpoints may be.
  std::optional<std::filesystem::path> storage;
  // Steps stop once the tables take this many bytes, unless they spill.
  std::optional<int64_t> memory_limit;
  std::function<void(const std::string& address)> on_listening;
  // By default its share of the host's cores. The count changes no bit.
  std::optional<int> threads;
  // A folder on a local disk, for the rows beyond the memory limit. With it, that limit is by
  // default this pserver's share of half of the memory that is free.
  std::optional<std::filesystem::path> spill;
  // Lets `index` be `pservers` or more. Such a pserver joins a job with views once that has begun.
  bool spare = false;
  // Called, on another thread, if it ends because it was drained and the job goes on without it.
  std::function<void()> on_drained;
};

// Is a pserver until the job's trainers have left, or throws the job's first error.
// Of the cluster, it uses the token, the time limits, `encrypt`, the certificates,
// `shared_memory` and `metrics`.
void serve(const ServeOptions& options,
           const Cluster& cluster = Cluster::settings_from_environment());

// What a running pserver is doing: who waits for whom, its tables, and each trainer's step.
std::string status(const std::string& address,
                   const Cluster& cluster = Cluster::settings_from_environment());

// Has a running job go on with so many processes, and says what it will do. It drains those that it
// has too many of. Others must be started, as `cleave launch` does by itself.
std::string resize(const std::string& address, std::optional<int> pservers,
                   std::optional<int> trainers,
                   const Cluster& cluster = Cluster::settings_from_environment());

}  // namespace cleave
