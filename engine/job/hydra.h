#pragma once

#include <sys/types.h>

#include <string>

namespace cleave {

// The process by which Hydra, the mpiexec of MPICH and Intel MPI, started this host's ranks.
// Hydra puts nothing in their environment that names the job or mpiexec's host.
struct HydraProxy {
  pid_t process = 0;
  std::string control;  // mpiexec's host:port; Intel's proxy does not show it
};

HydraProxy find_hydra_proxy();

}  // namespace cleave
