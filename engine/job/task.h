#pragma once

#include <optional>
#include <string>

#include "engine/cluster.h"

namespace cleave {

// This process as one of the tasks that mpirun, srun or torchrun started.
struct Task {
  std::string engine;
  std::string size_variable;
  int size = 1;
  int rank = 0;
  int local_rank = 0;  // among this host's
};

// Where one engine has started another, the inner one counts. An error names the variable.
std::optional<Task> find_task();

// Makes each task a trainer. If the cluster lists no pservers, they are colocated, and by default
// meet on task 0's host. False if this process is no task.
bool read_task(Cluster& cluster);

}  // namespace cleave
