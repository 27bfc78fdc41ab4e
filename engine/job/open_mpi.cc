#include "engine/job/open_mpi.h"

#include "engine/job/environment.h"
#include "framework/base/hash.h"
#include "rpc/transport/address.h"

namespace cleave {
namespace {

using environment::read_number;
using environment::variable;

// Below the ports that Linux hands out by itself.
constexpr int kFirstPort = 20000;
constexpr int kPorts = 12000;

std::string required(const char* name) {
  std::string value = variable(name);
  if (value.empty()) {
    fail("this mpirun does not set {}: give CLEAVE_RENDEZVOUS, a free host:port of rank 0", name);
  }
  return value;
}

// The first address in "1234.0;tcp://10.0.0.1,172.17.0.1:40001".
std::string host_of_mpirun() {
  constexpr const char* kUri = "OMPI_MCA_orte_hnp_uri";
  constexpr std::string_view kScheme = "tcp://";
  const std::string uri = required(kUri);
  const size_t scheme = uri.find(kScheme);
  if (scheme == std::string::npos) fail("{} has no IPv4 address: give CLEAVE_RENDEZVOUS", kUri);
  const std::string addresses = uri.substr(scheme + kScheme.size());
  return addresses.substr(0, addresses.find_first_of(",:"));
}

void find_rendezvous(Cluster& cluster) {
  int on_this_host = 0;
  read_number("OMPI_COMM_WORLD_LOCAL_SIZE", on_this_host);
  const auto offset = static_cast<int>(hash_bytes(required("PMIX_NAMESPACE")) % kPorts);
  Address address{"127.0.0.1", kFirstPort + offset};
  if (on_this_host < cluster.trainers) {
    address.host = host_of_mpirun();
    if (cluster.rank == 0 && address.own_host_towards() != address.host) {
      fail("rank 0 is not on mpirun's host, {}: give CLEAVE_RENDEZVOUS, a free host:port of rank 0",
           address.host);
    }
    // Hosts need not share a token file, and mpirun draws this secret for each job.
    if (cluster.token.empty()) cluster.token = variable("OMPI_MCA_orte_precondition_transports");
  }
  cluster.rendezvous = address.text();
}

}  // namespace

bool read_open_mpi(Cluster& cluster) {
  constexpr const char* kSize = "OMPI_COMM_WORLD_SIZE";
  constexpr const char* kRank = "OMPI_COMM_WORLD_RANK";
  if (variable(kSize).empty() && variable(kRank).empty()) return false;
  if (variable(kSize).empty() || variable(kRank).empty())
    fail("{} and {} go together", kSize, kRank);
  read_number(kSize, cluster.trainers);
  read_number(kRank, cluster.rank);
  if (cluster.is_local() && cluster.trainers > 1) find_rendezvous(cluster);
  cluster.colocate = !cluster.rendezvous.empty();
  return true;
}

}  // namespace cleave
