#pragma once

#include "engine/cluster.h"

namespace cleave {

// Under Open MPI's mpirun, gives the cluster its size and this process's rank. If it lists no
// pservers, the ranks are colocated trainers, and by default meet on mpirun's host.
// False if no mpirun started this process.
bool read_open_mpi(Cluster& cluster);

}  // namespace cleave
