#include "engine/cluster.h"

#include <absl/strings/str_split.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "engine/job/cores.h"
#include "engine/job/environment.h"
#include "engine/job/task.h"
#include "framework/base/error.h"
#include "framework/base/host.h"
#include "framework/base/thread_pool.h"
#include "rpc/cluster/placement.h"
#include "rpc/transport/address.h"
#include "rpc/wire/limits.h"

namespace cleave {
namespace {

using environment::read_number;
using environment::variable;

Address parse_field(const char* field, const std::string& address) {
  try {
    return Address::parse(address);
  } catch (const Error& error) {
    fail("{}: {}", field, error.what());
  }
}

void check_address(const char* field, const std::string& address) {
  if (parse_field(field, address).port != 0) return;
  fail("{}: no one can reach port 0 of '{}'", field, address);
}

// A process that is told its rank goes on even if an engine's variables make no sense.
std::optional<Task> task_if_known() try { return find_task(); } catch (const Error&) {
  return std::nullopt;
}

bool is_on_loopback(const std::string& text) {
  const Address address = Address::parse(text);
  return address.host == "localhost" || (address.is_numeric() && address.is_loopback());
}

std::optional<bool> read_switch(const char* name) {
  const std::string text = variable(name);
  if (text.empty()) return std::nullopt;
  if (text != "0" && text != "1") fail("{} must be 0 or 1, not '{}'", name, text);
  return text == "1";
}

void check_seconds(const char* field, double seconds) {
  if (std::isnan(seconds) || seconds < kLeastTimeLimit) {
    fail("{} must be {} or more, not {}", field, kLeastTimeLimit, seconds);
  }
}

}  // namespace

Cluster Cluster::settings_from_environment() {
  Cluster cluster;
  cluster.token = variable("CLEAVE_TOKEN");
  read_number("CLEAVE_STALL_SECONDS", cluster.stall_seconds);
  read_number("CLEAVE_DEAD_SECONDS", cluster.dead_seconds);
  read_number("CLEAVE_TIMEOUT_SECONDS", cluster.timeout_seconds);
  cluster.tls_cert = variable("CLEAVE_TLS_CERT");
  cluster.tls_key = variable("CLEAVE_TLS_KEY");
  cluster.tls_ca = variable("CLEAVE_TLS_CA");
  cluster.metrics = variable("CLEAVE_METRICS");
  cluster.encrypt = read_switch("CLEAVE_ENCRYPT");
  cluster.shared_memory = read_switch("CLEAVE_SHARED_MEMORY").value_or(true);
  return cluster;
}

Cluster Cluster::from_environment() {
  Cluster cluster = settings_from_environment();
  cluster.rendezvous = variable("CLEAVE_RENDEZVOUS");
  const std::string listed = cluster.rendezvous.empty() ? variable("CLEAVE_PSERVERS") : "";
  for (const auto address : absl::StrSplit(listed, ',', absl::SkipWhitespace())) {
    cluster.pservers.emplace_back(absl::StripAsciiWhitespace(address));
  }
  read_number("CLEAVE_TRAINERS", cluster.trainers);
  read_number("CLEAVE_RANK", cluster.rank);
  if (variable("CLEAVE_RANK").empty() && !read_task(cluster) && cluster.trainers > 1) {
    fail("CLEAVE_TRAINERS is {}, so CLEAVE_RANK must say which one this is", cluster.trainers);
  }
  read_number("CLEAVE_COPIES", cluster.copies);
  if (!variable("CLEAVE_MAX_PSERVERS").empty())
    read_number("CLEAVE_MAX_PSERVERS", cluster.max_pservers.emplace());
  cluster.views = variable("CLEAVE_VIEWS");
  int colocate = cluster.colocate ? 1 : 0;
  read_number("CLEAVE_COLOCATE", colocate);
  cluster.colocate = colocate != 0;
  take_secret_of_mpirun(cluster);
  cluster.check();
  return cluster;
}

int Cluster::default_threads() const {
  return share_of_cores(
      is_local() ? 1 : peers_on_this_host(rendezvous.empty() ? pservers[0] : rendezvous, trainers));
}

int peers_on_this_host(const std::string& address, int peers) {
  return !address.empty() && is_on_loopback(address) ? peers : 1;
}

int share_of_cores(int peers) {
  const std::optional<Task> task = task_if_known();
  const int neighbours = std::max(task ? task->local_size : 1, peers);
  // An engine that binds each task to cores of its own is not bound itself.
  const int own = usable_cores();
  const int shared = task ? usable_cores(getppid()) : own;
  int threads = std::clamp(shared / neighbours, 1, own);
  read_number("CLEAVE_THREADS", threads);
  if (threads < 1 || threads > ThreadPool::kMostThreads) {
    fail("CLEAVE_THREADS must be from 1 to {}, not {}", ThreadPool::kMostThreads, threads);
  }
  return threads;
}

void Cluster::check() const {
  if (trainers < 1 || std::cmp_greater(trainers, kMaxProcesses)) {
    fail("trainers (CLEAVE_TRAINERS) must be from 1 to {}, not {}", kMaxProcesses, trainers);
  }
  if (rank < 0 || rank >= trainers) {
    fail("rank (CLEAVE_RANK) must be from 0 to {}, not {}: a job of {} has no trainer {}",
         trainers - 1, rank, trainers, rank);
  }
  if (is_local() && trainers > 1) {
    fail("{} trainers need a rendezvous (CLEAVE_RENDEZVOUS) or pservers (CLEAVE_PSERVERS)",
         trainers);
  }
  if (!rendezvous.empty() && !pservers.empty()) fail("give a rendezvous or pservers, not both");
  if (!rendezvous.empty()) check_address("rendezvous (CLEAVE_RENDEZVOUS)", rendezvous);
  for (const std::string& address : pservers) {
    check_address("pservers (CLEAVE_PSERVERS)", address);
    if (std::ranges::count(pservers, address) > 1) fail("the pserver {} is listed twice", address);
  }
  if (colocate && !pservers.empty() && std::ssize(pservers) != trainers) {
    fail("{} colocated trainers need as many pservers, not {}", trainers, pservers.size());
  }
  if (copies < 1 || copies > 2) fail("copies (CLEAVE_COPIES) must be 1 or 2, not {}", copies);
  if (copies > 1 && (is_local() || colocate)) {
    fail("copies=2 needs two pserver processes or more, as `cleave launch --pservers 2` starts");
  }
  if (max_pservers && (*max_pservers < 1 || *max_pservers > kMaxPlaces)) {
    fail("max_pservers (CLEAVE_MAX_PSERVERS) must be from 1 to {}, not {}", kMaxPlaces,
         *max_pservers);
  }
  if (max_pservers && (is_local() || colocate)) fail("max_pservers needs pserver processes");
  if (!metrics.empty()) parse_field("metrics (CLEAVE_METRICS)", metrics);
  check_seconds("stall_seconds (CLEAVE_STALL_SECONDS)", stall_seconds);
  check_seconds("dead_seconds (CLEAVE_DEAD_SECONDS)", dead_seconds);
  check_seconds("timeout_seconds (CLEAVE_TIMEOUT_SECONDS)", timeout_seconds);
  if (tls_cert.empty() != tls_key.empty()) {
    fail("tls_cert (CLEAVE_TLS_CERT) and tls_key (CLEAVE_TLS_KEY) go together");
  }
  if (!encrypt.value_or(true) && !(tls_cert.empty() && tls_ca.empty())) {
    fail("encrypt (CLEAVE_ENCRYPT) is off, so there is no use for certificates (CLEAVE_TLS_...)");
  }
}

}  // namespace cleave
