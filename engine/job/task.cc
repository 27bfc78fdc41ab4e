#include "engine/job/task.h"

#include <absl/strings/str_split.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <vector>

#include "engine/job/environment.h"
#include "framework/base/hash.h"
#include "rpc/transport/address.h"

namespace cleave {
namespace {

using environment::read_number;
using environment::variable;

// Above Ray's ports, and below torchrun's, Kubernetes' and those that Linux hands out by itself.
constexpr int kFirstPort = 20000;
constexpr int kPorts = 9000;
constexpr std::string_view kAdvice = "give CLEAVE_RENDEZVOUS, a free host:port of rank 0";

bool is_set(const char* name) { return !variable(name).empty(); }

std::string required(const char* name) {
  std::string value = variable(name);
  if (value.empty()) fail("the environment lacks {}: {}", name, kAdvice);
  return value;
}

int required_number(const char* name) {
  std::ignore = required(name);
  int number = 0;
  read_number(name, number);
  return number;
}

struct Engine {
  const char* name;
  const char* size;
  const char* rank;
  const char* local_rank;
  const char* local_size;
  std::array<const char*, 2> marks{size, rank};  // either shows that the engine is there
  // The same in all tasks, and different in another job on their hosts.
  std::string (*job_id)();
  bool (*spans_hosts)(const Task&);
  std::string (*first_host)(const Task&);
  // Whether the marks, though set, start no tasks of this engine's.
  bool (*is_idle)() = [] { return false; };
};

// The first address in "1234.0;tcp://10.0.0.1,172.17.0.1:40001".
std::string host_of_mpirun(const Task& task) {
  constexpr const char* kUri = "OMPI_MCA_orte_hnp_uri";
  constexpr std::string_view kScheme = "tcp://";
  const std::string uri = required(kUri);
  const size_t scheme = uri.find(kScheme);
  if (scheme == std::string::npos) fail("{} has no IPv4 address: {}", kUri, kAdvice);
  const std::string addresses = uri.substr(scheme + kScheme.size());
  const Address address{addresses.substr(0, addresses.find_first_of(",:")), kFirstPort};
  if (task.rank == 0 && address.own_host_towards() != address.host) {
    fail("rank 0 is not on mpirun's host, {}: {}", address.host, kAdvice);
  }
  return address.host;
}

// The first name in "rack[1-2]n[07,09-12],gpu3" is rack1n07.
std::string first_node_of_step(const Task& task) {
  constexpr const char* kList = "SLURM_STEP_NODELIST";
  const std::string list = required(kList);
  std::string node;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      node += list[at];
      continue;
    }
    const size_t end = list.find(']', at);
    if (end == std::string::npos) fail("{} must be a list of nodes, not '{}'", kList, list);
    node += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = end;
  }
  if (task.rank == 0 && required("SLURMD_NODENAME") != node) {
    fail("rank 0 is not on {}, the first of {}: {}", node, kList, kAdvice);
  }
  return node;
}

constexpr Engine kTorchrun{
    .name = "torchrun",
    .size = "WORLD_SIZE",
    .rank = "RANK",
    .local_rank = "LOCAL_RANK",
    .local_size = "LOCAL_WORLD_SIZE",
    .marks = {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_MAX_RESTARTS"},
    .job_id = [] { return required("TORCHELASTIC_RUN_ID") + ":" + required("MASTER_PORT"); },
    .spans_hosts = [](const Task& task) { return required_number("LOCAL_WORLD_SIZE") < task.size; },
    .first_host = [](const Task&) { return required("MASTER_ADDR"); },
};

constexpr Engine kOpenMpi{
    .name = "mpirun",
    .size = "OMPI_COMM_WORLD_SIZE",
    .rank = "OMPI_COMM_WORLD_RANK",
    .local_rank = "OMPI_COMM_WORLD_LOCAL_RANK",
    .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
    .job_id = [] { return required("PMIX_NAMESPACE"); },
    .spans_hosts =
        [](const Task& task) { return required_number("OMPI_COMM_WORLD_LOCAL_SIZE") < task.size; },
    .first_host = host_of_mpirun,
};

// The process by which Hydra, the mpiexec of MPICH and Intel MPI, started this host's ranks.
// Hydra puts nothing in their environment that names the job or mpiexec's host.
struct HydraProxy {
  pid_t process = 0;
  std::string control;  // mpiexec's host:port; Intel's proxy does not show it
};

// None if the file cannot be read.
std::vector<std::string> proc_entries(pid_t process, const char* name, char separator) {
  std::ifstream file(fmt::format("/proc/{}/{}", process, name));
  std::vector<std::string> entries;
  for (std::string entry; std::getline(file, entry, separator);) entries.push_back(entry);
  return entries;
}

pid_t parent_of(pid_t process) {
  constexpr std::string_view kLabel = "PPid:";
  for (const std::string& line : proc_entries(process, "status", '\n')) {
    if (line.starts_with(kLabel)) return std::stoi(line.substr(kLabel.size()));
  }
  return 0;
}

bool is_part_of_rank(pid_t process) {
  return std::ranges::any_of(proc_entries(process, "environ", '\0'), [](const std::string& entry) {
    return entry.starts_with("MPI_LOCALRANKID=");
  });
}

// Hydra would also tell through PMI_FD, but only one library of a process can speak there, and
// that may have to be MPI.
HydraProxy find_hydra_proxy() {
  HydraProxy proxy{.process = getppid()};
  while (is_part_of_rank(proxy.process)) proxy.process = parent_of(proxy.process);
  const std::vector<std::string> words = proc_entries(proxy.process, "cmdline", '\0');
  const auto option = std::ranges::find(words, "--control-port");
  if (words.end() - option > 1) proxy.control = option[1];
  return proxy;
}

std::string host_of_mpiexec(const Task& task) {
  const std::string control = find_hydra_proxy().control;
  if (control.empty()) fail("this mpiexec does not say on which host it runs: {}", kAdvice);
  const Address address{Address::parse(control).host, 0};
  try {  // only its own host can listen there
    if (task.rank == 0) std::ignore = address.listen();
  } catch (const Error&) {
    fail("rank 0 is not on mpiexec's host, {}: {}", address.host, kAdvice);
  }
  return address.host;
}

// Of MPICH and Intel MPI. `srun --mpi=pmi2` sets PMI_RANK too, but not MPI_LOCALNRANKS.
constexpr Engine kHydra{
    .name = "mpiexec",
    .size = "PMI_SIZE",
    .rank = "PMI_RANK",
    .local_rank = "MPI_LOCALRANKID",
    .local_size = "MPI_LOCALNRANKS",
    .job_id =
        [] {
          const HydraProxy proxy = find_hydra_proxy();
          return proxy.control.empty() ? std::to_string(proxy.process) : proxy.control;
        },
    .spans_hosts = [](const Task& task) { return required_number("MPI_LOCALNRANKS") < task.size; },
    .first_host = host_of_mpiexec,
    .is_idle = [] { return is_set("SLURM_STEP_NUM_TASKS") && !is_set("MPI_LOCALNRANKS"); },
};

// Some launchers give a rank, but no size. Rank 0 cannot tell whether it is alone.
constexpr Engine with_rank_only(const char* name, const char* rank, bool (*is_idle)()) {
  return {.name = name,
          .size = "CLEAVE_TRAINERS",
          .rank = rank,
          .local_rank = "MPI_LOCALRANKID",
          .local_size = "MPI_LOCALNRANKS",
          .marks = {rank, rank},
          .job_id = [] { return std::string(); },
          .spans_hosts = [](const Task&) { return true; },
          .first_host = [](const Task&) -> std::string {
            fail("the launcher names no host: {}", kAdvice);
          },
          .is_idle = is_idle};
}

bool may_be_alone(const char* rank) { return variable(rank) == "0" && !is_set("CLEAVE_TRAINERS"); }

constexpr Engine kHydraOnPort =
    with_rank_only("mpiexec", "PMI_ID", [] { return may_be_alone("PMI_ID"); });
constexpr Engine kPmix =
    with_rank_only("the PMIx launcher", "PMIX_RANK", [] { return may_be_alone("PMIX_RANK"); });

// `srun -n 4 --pty bash` is a step of four tasks, of which only the shell runs. The tasks of an
// srun in that shell inherit the variable, but not the terminal.
bool is_in_shell_of_srun() {
  return is_set("SLURM_PTY_PORT") && std::ifstream("/dev/tty").is_open();
}

// The script of an sbatch has SLURM_PROCID and SLURM_NTASKS too, but is no step, and runs alone.
constexpr Engine kSlurm{
    .name = "srun",
    .size = "SLURM_STEP_NUM_TASKS",
    .rank = "SLURM_PROCID",
    .local_rank = "SLURM_LOCALID",
    .local_size = "SLURM_STEP_TASKS_PER_NODE",
    .marks = {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"},
    .job_id = [] { return required("SLURM_JOB_ID") + "." + required("SLURM_STEP_ID"); },
    .spans_hosts = [](const Task&) { return required_number("SLURM_STEP_NUM_NODES") > 1; },
    .first_host = first_node_of_step,
    .is_idle = is_in_shell_of_srun,
};

// In the order in which they nest, innermost first. Most of the others set PMIx's variables too.
constexpr std::array kEngines{&kTorchrun, &kOpenMpi, &kHydra, &kHydraOnPort, &kSlurm, &kPmix};

const Engine* find_engine() {
  for (const Engine* engine : kEngines) {
    const auto* mark = std::ranges::find_if(engine->marks, is_set);
    if (mark == engine->marks.end() || engine->is_idle()) continue;
    for (const char* name : {engine->size, engine->rank}) {
      if (!is_set(name)) fail("{} and {} go together, but the second is not set", *mark, name);
    }
    return engine;
  }
  return nullptr;
}

Task task_of(const Engine& engine) {
  Task task{.engine = engine.name, .size_variable = engine.size};
  read_number(engine.size, task.size);
  read_number(engine.rank, task.rank);
  if (task.rank < 0 || task.rank >= task.size) {
    fail("{} must be from 0 and below {}, which is {}, not {}", engine.rank, engine.size, task.size,
         task.rank);
  }
  if (is_set(engine.local_rank)) read_number(engine.local_rank, task.local_rank.emplace());
  // Slurm lists all nodes', as "4(x2),3".
  for (const auto count : absl::StrSplit(variable(engine.local_size), ',')) {
    int tasks = 0;
    std::from_chars(count.begin(), count.end(), tasks);
    task.local_size = std::max(task.local_size, tasks);
  }
  return task;
}

std::string rendezvous_of(const Engine& engine, const Task& task) {
  const auto port = kFirstPort + static_cast<int>(hash_bytes(engine.job_id()) % kPorts);
  return Address{engine.spans_hosts(task) ? engine.first_host(task) : "127.0.0.1", port}.text();
}

}  // namespace

std::optional<Task> find_task() {
  const Engine* engine = find_engine();
  return engine == nullptr ? std::nullopt : std::optional(task_of(*engine));
}

bool read_task(Cluster& cluster) {
  const Engine* engine = find_engine();
  if (engine == nullptr) return false;
  const Task task = task_of(*engine);
  cluster.trainers = task.size;
  cluster.rank = task.rank;
  if (cluster.is_local() && task.size > 1) cluster.rendezvous = rendezvous_of(*engine, task);
  cluster.colocate = !cluster.rendezvous.empty();
  return true;
}

std::string secret_of_mpirun() {
  const bool spans_hosts = variable("OMPI_COMM_WORLD_LOCAL_SIZE") != variable(kOpenMpi.size);
  return spans_hosts ? variable("OMPI_MCA_orte_precondition_transports") : "";
}

std::string rendezvous_of_mpirun() try {
  return secret_of_mpirun().empty() ? "" : rendezvous_of(kOpenMpi, task_of(kOpenMpi));
} catch (const Error&) {
  return {};  // and then every rank needs CLEAVE_RENDEZVOUS
}

void take_secret_of_mpirun(Cluster& cluster) {
  const bool is_whole_job = cluster.colocate && !cluster.rendezvous.empty() &&
                            variable(kOpenMpi.size) == std::to_string(cluster.trainers);
  if (is_whole_job && !secret_of_mpirun().empty()) cluster.token = secret_of_mpirun();
}

}  // namespace cleave
