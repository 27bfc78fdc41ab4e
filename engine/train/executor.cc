#include "engine/executor.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "engine/bad_batch.h"
#include "engine/build/all_ops.h"
#include "engine/job.h"
#include "engine/pserver.h"
#include "engine/train/replica_group.h"
#include "framework/runtime/overflow_guard.h"
#include "framework/runtime/variables.h"
#include "rpc/client/remote_state.h"
#include "transpiler/plan.h"

namespace cleave {
namespace {

struct LocalRun {
  LocalRun(const Program& given, Device* device, bool bfloat16)
      : device(device),
        bfloat16(bfloat16),
        program(given),
        compiled(local_program(given, all_ops()), all_ops()),
        scope(compiled.program()),
        guard(scope) {}

  Feed step(const Feed& feed, const Names& fetch) {
    for (const std::string& name : fetch) {
      const Var& var = program.var(name);
      if (var.is_table()) fail("'{}' is a table: read its rows instead", name);
      if (var.role == Role::kTemporary) scope.at(name) = {};
    }
    compiled.keep(fetch);
    const bool is_empty = compiled.bind(feed, scope) == 0 && has_batch(program, feed);
    const int64_t steps = program.has_var(kStepVar) ? scope.at(kStepVar).data.item<int64_t>() : 0;
    // An empty batch launches nothing.
    RunOptions options{.random_key = random_key(program.seed(), steps, 0),
                       .device = is_empty ? nullptr : device,
                       .updates = guard.watch(),
                       .bfloat16 = bfloat16};
    std::string fault;
    try {
      fault = run_blocks(options);
    } catch (const NotFinite&) {
      options.trace_non_finite = true;
      try {
        run_blocks(options);
      } catch (const NotFinite& first) {
        fault = first.what();
      }
    }
    if (!fault.empty()) {
      throw BadBatch(fmt::format("step {}: {}. No weight was changed", steps + 1, fault), steps + 1,
                     feed);
    }
    if (options.device != nullptr) options.device->finish();
    Feed results;
    for (const std::string& name : fetch) {
      if (!scope.at(name).present()) fail("'{}' has no value in this step", name);
      results[name] = scope.at(name);
    }
    return results;
  }

  // Says what would have overflowed, if the update was left out for that.
  std::string run_blocks(const RunOptions& options) {
    for (int block = 0; block < std::ssize(compiled.program().blocks); ++block) {
      if (guard.has_met_huge_values() && compiled.program().blocks[block].name == kUpdateBlock) {
        // Only the CPU's optimizers tell what they write.
        std::string overflow =
            guard.try_out(scope, [&] { compiled.run(block, scope, {.updates = guard.watch()}); });
        if (!overflow.empty()) return overflow;
      }
      if (!compiled.run(block, scope, options)) break;
    }
    guard.check();
    return {};
  }

  Device* device;
  bool bfloat16;
  Program program;
  CompiledProgram compiled;
  Scope scope;
  OverflowGuard guard;
};

struct TrainerRun {
  TrainerRun(const Program& given, Job& job, const DeviceOptions& device)
      : program(given),
        workers(1, job.default_threads(), device, job.session().rank()),
        client(job.session(), {.plan_attrs = given.attrs}) {}

  Feed step(Feed feed, const Names& fetch) {
    if (!group || fetch != kept) {
      group = std::make_unique<ReplicaGroup>(std::vector{program}, fetch, true, workers, client);
      kept = fetch;
    }
    if (!client.progress().halt().empty()) throw Error(client.progress().halt());
    group->run(std::move(feed));
    Feed results;
    for (const std::string& name : fetch) results[name] = group->batch().scopes[0].at(name);
    return results;
  }

  // A trainer program declares no table.
  Tensor read_rows(const std::string& name, std::span<const int64_t> ids) {
    if (!program.has_var(name) || program.var(name).type.shape.rank() == 0) {
      return remote::read_table(client, name, ids);
    }
    check_ids(ids, program.var(name));
    return variables::pick_rows(remote::read(client, name), ids);
  }

  Program program;
  Workers workers;
  PlanClient client;
  Names kept;
  std::unique_ptr<ReplicaGroup> group;
};

void serve_program(const Program& program, const Cluster& cluster) {
  const int64_t pserver = program.attrs.get<int64_t>("pserver");
  const int64_t pservers = program.attrs.get<int64_t>("pservers");
  if (pservers != std::ssize(cluster.pservers) || pserver < 0 || pserver >= pservers) {
    fail("the program is for pserver {} of {}, but the cluster lists {} pservers", pserver,
         pservers, cluster.pservers.size());
  }
  serve({.listen = cluster.pservers[pserver], .program = program}, cluster);
}

}  // namespace

struct Executor::State {
  std::unique_lock<std::mutex> lock_if_open() {
    std::unique_lock lock(mutex);
    if (closed) fail("the executor is closed");
    return lock;
  }

  LocalRun& local_run(const Program& program) {
    const auto known = std::ranges::find(local_runs, program, &LocalRun::program);
    return known == local_runs.end()
               ? local_runs.emplace_back(program, device.get(), device_options.is_bfloat16())
               : *known;
  }

  TrainerRun& trainer_run(const Program& program) {
    const auto known = std::ranges::find(trainer_runs, program, &TrainerRun::program);
    if (known != trainer_runs.end()) return *known;
    if (cluster.is_local()) fail("a trainer program needs an Executor with a Cluster");
    const int64_t trainer = program.attrs.get<int64_t>("trainer");
    const int64_t trainers = program.attrs.get<int64_t>("trainers");
    if (trainers != cluster.trainers) {
      fail("the program is for {} trainers, but the cluster has {}", trainers, cluster.trainers);
    }
    if (job && trainer != cluster.rank) {
      fail("this executor is trainer {}: trainer {} needs one of its own", cluster.rank, trainer);
    }
    cluster.rank = static_cast<int>(trainer);
    if (!job) job = std::make_unique<Job>(cluster);
    job->note_own_batches();
    return trainer_runs.emplace_back(program, *job, device_options);
  }

  std::mutex mutex;
  OwningProcess owner;
  Cluster cluster;
  DeviceOptions device_options;
  std::shared_ptr<Device> device;
  std::unique_ptr<Job> job;
  std::list<LocalRun> local_runs;
  std::list<TrainerRun> trainer_runs;
  bool closed = false;
};

Executor::Executor(Cluster cluster, DeviceOptions device) : state_(std::make_unique<State>()) {
  cluster.check();
  state_->device = open_device(device, cluster.rank);
  state_->device_options = std::move(device);
  state_->cluster = std::move(cluster);
}

Executor::~Executor() = default;

Executor::State& Executor::state() {
  if (!state_->cluster.is_local()) state_->owner.check_is_this("executor");
  Session::check_not_in_wait();
  return *state_;
}

Feed Executor::run(const Program& program, Feed feed, const Names& fetch) {
  auto lock = state().lock_if_open();
  if (program.attrs.has("trainer"))
    return state_->trainer_run(program).step(std::move(feed), fetch);
  if (!program.attrs.has("pserver")) return state_->local_run(program).step(feed, fetch);
  if (!feed.empty() || !fetch.empty()) fail("a pserver program takes no feed and gives no values");
  const Cluster cluster = state_->cluster;
  lock.unlock();
  serve_program(program, cluster);
  return {};
}

Tensor Executor::read(const Program& program, const std::string& name) {
  const auto lock = state().lock_if_open();
  if (program.attrs.has("trainer")) return remote::read(state_->trainer_run(program).client, name);
  return state_->local_run(program).scope.at(variables::persistent(program, name, false).name).data;
}

Tensor Executor::read(const Program& program, const std::string& name,
                      std::span<const int64_t> ids) {
  const auto lock = state().lock_if_open();
  if (program.attrs.has("trainer")) return state_->trainer_run(program).read_rows(name, ids);
  return variables::read_rows(state_->local_run(program).scope, name, ids);
}

void Executor::close() {
  if (state_->owner.is_another()) return;
  const std::scoped_lock lock(state().mutex);
  state_->closed = true;
  state_->local_runs.clear();
  state_->trainer_runs.clear();
  state_->device.reset();
  if (const std::unique_ptr<Job> job = std::move(state_->job)) job->leave();
}

void Executor::abort(const std::string& cause) {
  if (state_->owner.is_another()) return;
  {
    const std::scoped_lock lock(state().mutex);
    if (state_->job) state_->job->abort(cause);
  }
  close();
}

}  // namespace cleave
