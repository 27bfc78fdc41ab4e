#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "framework/ir/attrs.h"

namespace cleave {

// Where a job's processes are, and this one's place among them. Addresses are host:port.
// With no address at all, everything runs in this process.
struct Cluster {
  Names pservers;
  std::string rendezvous;  // or else pserver 0, from which the others are learnt
  int trainers = 1;        // processes
  int rank = 0;
  bool colocate = false;  // each trainer process holds the pserver of its own number
  std::string token;      // by default CLEAVE_TOKEN, or else the user's token file
  double stall_seconds = 30;
  double dead_seconds = 30;
  double timeout_seconds = 1800;
  // PEM files.
  std::filesystem::path tls_cert;
  std::filesystem::path tls_key;
  std::filesystem::path tls_ca;
  // Where pservers serve Prometheus metrics. Each takes the first free port from this one on.
  std::string metrics;
  // Whether to use TLS. By default, everywhere but on loopback.
  std::optional<bool> encrypt;
  // Whether processes of one host pass tensors through shared memory, and not over gRPC.
  bool shared_memory = true;
  // With 2, each pserver has a backup, which takes over when it dies.
  int copies = 1;
  // Cuts the values into so many places, which move among the pservers as those come and go.
  std::optional<int> max_pservers;
  // With either of those, the pservers keep the job's views in this folder, which all must see. A
  // Trainer gives its checkpoint_dir by default.
  std::filesystem::path views;

  // From the CLEAVE_ variables, and those of MPI, srun or torchrun. An error names the variable.
  static Cluster from_environment();
  // The same, but with no addresses, and as the only trainer.
  static Cluster settings_from_environment();

  [[nodiscard]] bool is_local() const { return pservers.empty() && rendezvous.empty(); }
  [[nodiscard]] bool has_views() const { return copies > 1 || max_pservers; }
  // This trainer's share of its host's cores, or CLEAVE_THREADS.
  [[nodiscard]] int default_threads() const;
  // Throws if a field is out of range, or the fields contradict one another.
  void check() const;

  bool operator==(const Cluster&) const = default;
};

}  // namespace cleave
