#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <utility>

#include "engine/cluster.h"
#include "framework/base/owning_process.h"

namespace cleave {

class Network;
class Session;
struct SessionOptions;

// This process's place in a job, which Trainers can share or hold one after another. The pservers
// end once every trainer process has left. It leaves when it is destroyed, or fails the job if an
// exception is on its way up.
class Job {
 public:
  // Waits until every pserver has admitted this trainer. A local cluster gets that many of its own.
  explicit Job(const Cluster& cluster, int local_pservers = 1);
  // Over a network of the caller's, which must outlive the job.
  Job(Network& network, const SessionOptions& options);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  // False once the job has failed or this process has left it, and in the child of a fork.
  [[nodiscard]] bool is_open() const;
  [[nodiscard]] bool is_inherited() const { return owner_.is_another(); }
  [[nodiscard]] int copies() const;
  // Throws in the child of a fork.
  [[nodiscard]] Session& session() const;
  // The bytes that this trainer has sent to other processes, and received from them.
  [[nodiscard]] std::pair<int64_t, int64_t> traffic() const;

  // That of its cluster.
  [[nodiscard]] int default_threads() const { return default_threads_; }

  // Tells `cleave launch` that no other trainer could take over this one's batches.
  void note_own_batches();
  // And that a new process could take this one's place.
  void note_replaceable();

  // A colocated pserver first serves the other trainers to their end.
  void leave();
  // Every other process fails with "trainer N failed: " and the cause. Once this has returned, no
  // more of this process's data sets out.
  void abort(const std::string& cause);

 private:
  struct Parts;

  OwningProcess owner_;
  int default_threads_ = 1;
  int exceptions_ = std::uncaught_exceptions();
  std::unique_ptr<Parts> parts_;
};

}  // namespace cleave
