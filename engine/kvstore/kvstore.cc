#include "engine/kvstore.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <map>

#include "engine/build/all_ops.h"
#include "engine/build/nn.h"
#include "engine/kvstore/key.h"
#include "framework/base/error.h"
#include "framework/runtime/interrupt.h"
#include "framework/runtime/variables.h"
#include "rpc/client/remote_state.h"
#include "rpc/client/save.h"
#include "rpc/wire/description.h"
#include "transpiler/pass.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

// Each key has its own step count and its own rate.
std::string rate_name(const std::string& key) { return key + "@RATE"; }

// The program from which a key is planned: one variable, and its optimizer. Without an optimizer,
// an update replaces the value.
// The loss is never computed. It only gives the variable a gradient of the right type.
Program key_source(const std::string& key, const Variable& used,
                   const std::optional<optim::Optimizer>& optimizer) {
  optimizer.value_or(optim::Optimizer("replace", 1, {}, {}, {})).minimize(nn::sum(used));
  const Program& built = used.builder().program();
  const auto own_name = [&](const std::string& name) {
    if (name == kStepVar) return key + kStepVar;
    return built.var(name).attrs.flag("rate") ? rate_name(key) : name;
  };
  Program program = change_variables(built, [&](Var var) {
    var.name = own_name(var.name);
    return var;
  });
  program.attrs.set("counter", key + kStepVar);
  for (Op& op : program.block(kUpdateBlock).ops) {
    for (std::string& name : op.inputs) name = own_name(name);
    for (std::string& name : op.outputs) name = own_name(name);
    // A push of some rows changes no others.
    if (op.outputs[0] == key && !built.var(key).is_table()) op.attrs.set("lazy", true);
  }
  return program;
}

Program array_source(const std::string& key, const Shape& shape,
                     const std::optional<optim::Optimizer>& optimizer) {
  return key_source(key, Builder().parameter(key, shape, {.init = 0.0}), optimizer);
}

Program table_source(const std::string& key, int64_t dim, const TableOptions& options, int64_t seed,
                     const std::optional<optim::Optimizer>& optimizer) {
  if (!options.trainable) fail("'{}' cannot be frozen: a key changes only if it is pushed to", key);
  Builder builder({.seed = seed});
  const Variable table = builder.table(key, dim, options);
  const Variable ids = builder.input(builder.new_name("", "ids"), {kBatch}, DType::kInt64);
  return key_source(key, nn::lookup(table, ids), optimizer);
}

std::shared_ptr<Job> job_for(KVStore::Kind kind, std::shared_ptr<Job> given) {
  const bool local = kind == KVStore::Kind::kLocal;
  if (local && given) fail("a local store has no part in a job");
  if (given) return given;
  return std::make_shared<Job>(local ? Cluster() : Cluster::from_environment());
}

JoinOptions join_options(const PlanOptions& options) {
  Attrs attrs = to_attrs(options);
  attrs.set("plan", fmt::format("a {} store", to_string(options.mode)));
  return {.plan_attrs = attrs, .pserver_program = [attrs](int pserver) {
            return idle_pserver_program(attrs, pserver, all_ops());
          }};
}

// Enough of a plan for workers to see that they differ.
std::string sketch(const KeyPlan& plan) {
  return fmt::format("{}, settings {:.8}", to_string(plan.var().type),
                     plan.attrs().get<std::string>("plan"));
}

void check_names_free(const Program& saved, const KeyPlan& plan) {
  for (const Var& var : plan.source().vars()) {
    if (!var.persistent() || !saved.has_var(var.name)) continue;
    fail("'{}' would be the name of both a key and an optimizer's slot", var.name);
  }
}

void declare(Program& saved, const KeyPlan& plan) {
  check_names_free(saved, plan);
  for (Var var : plan.source().vars()) {
    var.attrs.erase("minimizes");
    if (var.persistent()) saved.add_var(std::move(var));
  }
}

}  // namespace

struct KVStore::State {
  struct Entry {
    std::shared_ptr<Key> key;
    int first_pserver = 0;
    bool has_optimizer = false;
  };

  State(Kind kind, std::shared_ptr<Job> given)
      : job(job_for(kind, std::move(given))),
        options{.trainers = job->session().trainers(),
                .pservers = job->session().pservers(),
                .mode = kind == Kind::kDistAsync ? Mode::kAsync : Mode::kSync},
        client(job->session(), join_options(options)),
        collectives(std::make_shared<Collectives>(job, client.plan_number())) {
    job->note_own_batches();
  }

  Entry find(const std::string& name) {
    const std::scoped_lock lock(entries_mutex);
    if (const auto at = entries.find(name); at != entries.end()) return at->second;
    Names known;
    for (const auto& [other, entry] : entries) known.push_back("'" + other + "'");
    fail("there is no key '{}': init it first{}", name,
         known.empty() ? "" : "; the keys are " + join_some(known, ", "));
  }

  std::shared_ptr<Key> find_for_push(const std::string& name) {
    const Entry entry = find(name);
    if (options.mode == Mode::kAsync && !entry.has_optimizer) {
      fail(
          "cannot push to '{}' without an optimizer: in a dist_async store the workers' values "
          "would only overwrite one another. Call set_optimizer first",
          name);
    }
    return entry.key;
  }

  [[nodiscard]] std::unique_lock<std::timed_mutex> begin_joint_call() {
    collectives->flush();
    auto turn = lock_interruptibly(joint_mutex);
    if (closed) fail("the store is closed");
    return turn;
  }

  // The leader of a joint call runs `task` while all workers stand still.
  void on_leader(const std::string& call, const std::function<void()>& task) {
    client.jointly(call, Urgency::kOrdinary, {}, [&](const PlanClient::Gathered&) {
      task();
      return std::string();
    });
  }

  // The same for a key's first value. A returning worker also passes through plans that the job has
  // since left behind, and is alone in those.
  void fill(const std::string& call, Key& key, const std::function<Tensor()>& value) {
    const auto write = [&] {
      remote::write(key.client(), key.name(), value(), key.plan().slices());
    };
    if (client.repeats_a_call() && !key.client().is_returning()) write();
    on_leader(call, write);
  }

  // Throws on every worker if their calls differ. Afterwards this one's pushes are all applied.
  void agree_and_settle(const std::string& call) {
    client.barrier(call, Urgency::kOrdinary);
    for (const auto& [name, entry] : entries) {
      if (options.merges()) entry.key->await_others();
    }
    settle();
  }

  // The same for one key, which the leader then changes.
  void change(const std::string& call, Key& key, const std::function<void()>& task) {
    client.barrier(call, Urgency::kOrdinary);
    if (options.merges()) key.await_others();
    key.settle();
    on_leader(call, task);
  }

  void settle() {
    for (const auto& [name, entry] : entries) entry.key->settle();
  }

  void add(const std::string& name, Program source, bool has_optimizer, const Tensor* value) {
    const auto turn = begin_joint_call();
    if (entries.contains(name)) fail("the key '{}' has been initialized before", name);
    const int first_pserver = static_cast<int>(entries.size()) % options.pservers;
    KeyPlan plan(std::move(source), name, options, first_pserver, all_ops());
    check_names_free(saved, plan);
    const std::string call = fmt::format("init('{}', {})", name, sketch(plan));
    client.barrier(call, Urgency::kOrdinary);
    const auto key = std::make_shared<Key>(std::move(plan), job, collectives);
    if (value != nullptr) fill(call, *key, [&] { return *value; });
    declare(saved, key->plan());
    const std::scoped_lock lock(entries_mutex);
    entries[name] = {key, first_pserver, has_optimizer};
  }

  [[nodiscard]] std::vector<uint64_t> plan_numbers() const {
    std::vector<uint64_t> numbers;
    numbers.reserve(entries.size());
    for (const auto& [name, entry] : entries) numbers.push_back(entry.key->client().plan_number());
    return numbers;
  }

  void leave() {
    closed = true;
    collectives->close();
    for (const auto& [name, entry] : entries) entry.key->leave();
    client.leave();
  }

  std::shared_ptr<Job> job;
  PlanOptions options;
  PlanClient client;
  std::shared_ptr<Collectives> collectives;
  std::atomic<bool> closed = false;
  std::timed_mutex joint_mutex;
  std::optional<optim::Optimizer> optimizer;
  Program saved;             // declares what a checkpoint holds
  std::mutex entries_mutex;  // a change needs both mutexes
  std::map<std::string, Entry> entries;
};

KVStore::KVStore(Kind kind, std::shared_ptr<Job> job)
    : state_(std::make_unique<State>(kind, std::move(job))),
      rank_(state_->job->session().rank()),
      num_workers_(state_->options.trainers) {}

KVStore::~KVStore() {
  if (state_->job->is_inherited()) {
    std::ignore = state_.release();  // its locks may have been held at the fork
  } else if (!state_->closed && std::uncaught_exceptions() == 0) {
    state_->leave();
  } else if (!state_->closed) {
    state_->job->abort("an exception ended its work");
  }
}

KVStore::State& KVStore::state() const {
  if (state_->job->is_inherited()) {
    fail(
        "this process is a fork, such as a DataLoader's worker: only its parent can use the store");
  }
  Session::check_not_in_wait();
  if (state_->closed) fail("the store is closed");
  return *state_;
}

bool KVStore::is_returning() const { return state().client.is_returning(); }

bool KVStore::contains(const std::string& key) const {
  const std::scoped_lock lock(state().entries_mutex);
  return state_->entries.contains(key);
}

Type KVStore::type_of(const std::string& key) const {
  return state().find(key).key->plan().var().type;
}

void KVStore::check_ids(const std::string& key, std::span<const int64_t> ids) const {
  cleave::check_ids(ids, state().find(key).key->plan().var());
}

void KVStore::check_can_push(const std::string& key) const { state().find_for_push(key); }

void KVStore::init(const std::string& key, const Tensor& value) {
  if (value.dtype() != DType::kFloat32) {
    fail("a key holds float32, but the value for '{}' is {}", key, to_string(value.dtype()));
  }
  check_finite(key, value);
  State& own = state();
  own.add(key, array_source(key, value.shape(), own.optimizer), own.optimizer.has_value(), &value);
}

void KVStore::init_table(const std::string& key, int64_t dim,
                         const std::optional<optim::Optimizer>& optimizer,
                         const TableOptions& options, int64_t seed) {
  state().add(key, table_source(key, dim, options, seed, optimizer), optimizer.has_value(),
              nullptr);
}

// The optimizer is part of a key's plan, so each key moves to a new one.
void KVStore::set_optimizer(const optim::Optimizer& optimizer) {
  State& own = state();
  const auto turn = own.begin_joint_call();
  const KeyPlan sample(array_source("w", {}, optimizer), "w", own.options, 0, all_ops());
  Program saved;
  std::vector<KeyPlan> plans;
  for (const auto& [name, entry] : own.entries) {
    const KeyPlan& old = entry.key->plan();
    declare(saved, old.var().is_table()
                       ? old
                       : plans.emplace_back(array_source(name, old.var().type.shape, optimizer),
                                            name, own.options, entry.first_pserver, all_ops()));
  }
  const std::string call =
      fmt::format("set_optimizer(settings {:.8})", sample.attrs().get<std::string>("plan"));
  own.agree_and_settle(call);
  for (KeyPlan& plan : plans) {
    const auto key = std::make_shared<Key>(std::move(plan), own.job, own.collectives);
    State::Entry& entry = own.entries.at(key->name());
    own.fill(call, *key, [&] { return entry.key->pull().wait(); });
    entry.key->leave();
    const std::scoped_lock lock(own.entries_mutex);
    entry = {key, entry.first_pserver, true};
  }
  own.optimizer = optimizer;
  own.saved = std::move(saved);
}

void KVStore::set_rate(const std::string& key, double rate) {
  State& own = state();
  const auto turn = own.begin_joint_call();
  const State::Entry entry = own.find(key);
  if (!entry.has_optimizer) fail("'{}' has no optimizer, and so no rate", key);
  if (rate < 0 || !std::isfinite(static_cast<float>(rate))) {
    fail("a rate must be a finite number of 0 or more, got {}", rate);
  }
  own.change(fmt::format("set_rate('{}', {})", key, rate), *entry.key, [&] {
    remote::write(entry.key->client(), rate_name(key), Tensor::scalar(static_cast<float>(rate)),
                  entry.key->plan().slices());
  });
}

void KVStore::write_rows(const std::string& table, const Tensor& rows,
                         std::span<const int64_t> ids) {
  State& own = state();
  const auto turn = own.begin_joint_call();
  const std::shared_ptr<Key> key = own.find(table).key;
  const Var& var = key->plan().var();
  if (!var.is_table()) fail("'{}' is not a table", table);
  variables::check_rows(var, rows, ids);
  own.change(fmt::format("write_rows('{}')", table), *key, [&] {
    const auto [own_ids, own_rows] =
        variables::unite(var, {{rank_, {Tensor::of<int64_t>({std::ssize(ids)}, ids), rows}}});
    remote::write_rows(key->client(), var, own_ids, own_rows);
  });
}

Handle KVStore::push(const std::string& key, const Tensor& value) {
  return state().find_for_push(key)->push(value);
}

Handle KVStore::push_rows(const std::string& key, const ArrayView& rows,
                          std::span<const int64_t> ids) {
  return state().find_for_push(key)->push_rows(rows, ids);
}

Handle KVStore::sit_out(const std::string& key) { return state().find(key).key->sit_out(); }

Handle KVStore::pull(const std::string& key) { return state().find(key).key->pull(); }

Handle KVStore::pull_rows(const std::string& key, std::span<const int64_t> ids, bool inference) {
  return state().find(key).key->pull_rows(ids, inference);
}

Tensor KVStore::read_slot(const std::string& key, const std::string& slot,
                          std::optional<std::span<const int64_t>> ids) {
  State& own = state();
  const auto turn = own.begin_joint_call();
  const std::shared_ptr<Key> found = own.find(key).key;
  const std::string name = key + "." + slot;
  if (!own.saved.has_var(name) || !own.saved.var(name).attrs.has("slot_of")) {
    fail("the optimizer of '{}' has no slot '{}'", key, slot);
  }
  found->settle();
  if (ids) return remote::read_rows(found->client(), own.saved, name, *ids);
  return remote::read(found->client(), variables::persistent(own.saved, name, false).name);
}

int64_t KVStore::row_count(const std::string& table) {
  const auto turn = state().begin_joint_call();
  const std::shared_ptr<Key> found = state().find(table).key;
  if (!found->plan().var().is_table()) fail("'{}' is not a table", table);
  found->settle();
  return remote::row_count(found->client(), table);
}

void KVStore::combine(const Collective& call, const ArrayView& value, std::span<std::byte> out) {
  state().collectives->run(call, value, out);
}

Handle KVStore::begin_combine(const Collective& call, const ArrayView& value) {
  return state().collectives->begin(call, value);
}

void KVStore::flush() { state().collectives->flush(); }

// A sync push is applied before any worker's later pull, so only async ones need waiting for.
void KVStore::barrier() {
  State& own = state();
  const auto turn = own.begin_joint_call();
  if (own.options.mode == Mode::kAsync) own.settle();
  own.client.barrier("barrier()", Urgency::kOrdinary);
}

void KVStore::save(const fs::path& folder, std::string_view attachment) {
  State& own = state();
  const auto turn = own.begin_joint_call();
  const fs::path path = remote::absolute_folder(folder);
  const std::string call = fmt::format("save('{}')", folder.native());
  own.agree_and_settle(call);
  own.on_leader(call, [&] {
    remote::Save(own.client, path, own.saved, 1, own.plan_numbers(), attachment).finish();
  });
}

std::string KVStore::load(const fs::path& folder) {
  State& own = state();
  const auto turn = own.begin_joint_call();
  const fs::path path = remote::absolute_folder(folder);
  const std::string call = fmt::format("load('{}')", folder.native());
  own.agree_and_settle(call);
  std::string attachment = own.client.jointly(call, Urgency::kOrdinary, {}, [&](const auto&) {
    const remote::FoundSave save = remote::latest_save(own.client, path);
    for (const Var& var : save.source.vars()) {
      if (!var.persistent() || own.saved.has_var(var.name)) continue;
      fail(
          "the checkpoint {} has '{}', which the store lacks: init the same keys and set the same "
          "optimizer before load",
          path.native(), var.name);
    }
    std::string bytes = remote::read_attachment(own.client, save.path);
    remote::load(own.client, save, own.saved, {}, own.plan_numbers());
    return bytes;
  });
  // A restarted worker is alone in a call that the job has passed.
  if (attachment.empty() && is_returning()) return remote::read_attachment(own.client, path);
  return attachment;
}

void KVStore::close() {
  if (state_->job->is_inherited() || state_->closed) return;
  const auto turn = lock_interruptibly(state().joint_mutex);
  if (state_->closed) return;
  state_->leave();
  if (state_->job->is_open()) state_->settle();
  const std::scoped_lock lock(state_->entries_mutex);
  state_->entries.clear();
}

void KVStore::abort(const std::string& cause) {
  if (state_->job->is_inherited() || state_->closed) return;
  state_->job->abort(cause);
  close();
}

}  // namespace cleave
