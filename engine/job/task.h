#pragma once

#include <optional>
#include <string>

#include "engine/cluster.h"

namespace cleave {

// This process as one of the tasks that MPI, srun or torchrun started.
struct Task {
  std::string engine;
  std::string size_variable;
  int size = 1;
  int rank = 0;
  std::optional<int> local_rank;  // among this host's, if the engine says
  int local_size = 1;             // at most; 1 if it does not say
};

// Where one engine has started another, the inner one counts. An error names the variable.
std::optional<Task> find_task();

// Makes each task a trainer. If the cluster lists no pservers, they are colocated, and by default
// meet on task 0's host. False if this process is no task.
bool read_task(Cluster& cluster);

// Over ssh, Open MPI passes on only the OMPI_ variables. Ranks on other hosts may thus lack the
// CLEAVE_TOKEN and CLEAVE_RENDEZVOUS that rank 0 has, and go by these two instead.
// Each is empty unless mpirun has spread this process's job over hosts.
std::string secret_of_mpirun();
std::string rendezvous_of_mpirun();
// Makes that secret the token, if the cluster's processes are just mpirun's ranks.
void take_secret_of_mpirun(Cluster& cluster);

}  // namespace cleave
