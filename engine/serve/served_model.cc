#include "engine/serve/served_model.h"

#include <mutex>
#include <set>
#include <shared_mutex>

#include "engine/build/all_ops.h"
#include "engine/checkpoint.h"
#include "engine/serve/forward_program.h"
#include "engine/serve/remote_tables.h"
#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/base/thread_pool.h"
#include "framework/checkpoints/followed_tables.h"
#include "framework/ir/binary.h"
#include "framework/runtime/compiled_program.h"
#include "framework/tables/spill.h"

namespace cleave {
namespace {

// The values of one save.
struct Version {
  Version(const CompiledProgram& compiled, const CheckpointReader& from,
          const PredictorMemory& memory, RemoteTables* remote, const Version* before)
      : spill(memory.spill ? std::make_unique<Spill>(*memory.spill, memory.limit) : nullptr),
        step(from.info().step),
        save(from.save()),
        weights(compiled.program()) {
    if (remote != nullptr) {
      remote_version = remote->open(save, weights);
    } else {
      tables = std::make_unique<FollowedTables>(
          compiled.program(), from,
          FollowOptions{
              .in_bytes = memory.int8, .memory_limit = memory.limit, .spill = spill.get()},
          before != nullptr ? before->tables.get() : nullptr);
    }
    Names dense;
    for (const Var& var : compiled.program().vars()) {
      if (!var.persistent()) continue;
      from.check_variable(var);
      if (!var.is_table()) dense.push_back(var.name);
      if (var.is_table() && tables) weights.at(var.name).table = &tables->at(var.name);
    }
    from.check_share({}, dense);
    load_scope(weights, {}, from, dense);
    compute_constants(compiled);
  }

  void compute_constants(const CompiledProgram& compiled) {
    compiled.run(0, weights, {.training = false});
    std::set<std::string> read;
    for (const Op& op : compiled.program().ops(kForwardBlock))
      read.insert(op.inputs.begin(), op.inputs.end());
    for (const Var& var : compiled.program().vars()) {
      if (!read.contains(var.name)) weights.at(var.name) = Value();
    }
  }

  // What one call at a time uses. Its parameters are those of `weights`.
  struct Call {
    explicit Call(const Scope& weights) : scope(weights.share_state()) {}

    Buffer::Cache buffers;
    Scope scope;
  };

  std::unique_ptr<Call> take_call() {
    if (const std::scoped_lock lock(mutex); !idle.empty()) {
      std::unique_ptr<Call> call = std::move(idle.back());
      idle.pop_back();
      return call;
    }
    return std::make_unique<Call>(weights);
  }

  std::unique_ptr<Spill> spill;
  int64_t step;
  std::filesystem::path save;
  std::unique_ptr<FollowedTables> tables;  // unless pservers hold them
  uint64_t remote_version = 0;
  Scope weights;
  std::shared_mutex in_use;  // by calls
  std::mutex mutex;
  std::vector<std::unique_ptr<Call>> idle;
};

}  // namespace

struct ServedModel::State {
  State(std::filesystem::path path, const Program& source, Names wanted, int threads,
        PredictorMemory room)
      : folder(std::move(path)),
        fetch(std::move(wanted)),
        memory(std::move(room)),
        pool(threads),
        source_hash(hash_bytes(to_binary(source))),
        compiled(forward_program(source, fetch), all_ops(), fetch) {
    if (!memory.cluster) return;
    if (memory.limit || memory.spill)
      fail("pservers hold the predictor's tables, so give any memory limit to them");
    remote = std::make_unique<RemoteTables>(*memory.cluster, memory.int8);
  }

  // Once no call uses an older version.
  void keep_version() const {
    remote ? remote->keep(version->remote_version) : version->tables->absorb_patches();
  }

  void check_is_same_model(const Checkpoint& checkpoint) {
    const uint64_t hash = hash_bytes(to_binary(checkpoint.program()));
    if (hash != source_hash && forward_program(checkpoint.program(), fetch) != compiled.program()) {
      fail("{} is a save of another model than the one that is served: make a new predictor",
           checkpoint.path().string());
    }
    source_hash = hash;
  }

  std::filesystem::path folder;
  Names fetch;
  PredictorMemory memory;
  ThreadPool pool;
  uint64_t source_hash;
  std::optional<std::string> job;  // of the last save that has passed the caller's check
  CompiledProgram compiled;
  std::unique_ptr<RemoteTables> remote;
  std::mutex refreshing;
  std::mutex mutex;  // of `version`, which only a refresh changes
  std::unique_ptr<Version> version;
};

ServedModel::ServedModel(const std::filesystem::path& checkpoint, Names fetch, int threads,
                         const PredictorMemory& memory) {
  const Checkpoint first(checkpoint);
  state_ = std::make_unique<State>(absolute_path(checkpoint), first.program(), std::move(fetch),
                                   threads, memory);
  state_->version = std::make_unique<Version>(state_->compiled, *first.files_, memory,
                                              state_->remote.get(), nullptr);
  state_->keep_version();
}

ServedModel::~ServedModel() = default;

const Program& ServedModel::program() const { return state_->compiled.program(); }

int64_t ServedModel::step() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->version->step;
}

ServedModel::Answer ServedModel::predict(const Feed& feed) const {
  std::unique_lock choosing(state_->mutex);
  Version& version = *state_->version;
  const std::shared_lock in_use(version.in_use);
  choosing.unlock();

  std::unique_ptr<Version::Call> call = version.take_call();
  Answer answer{.step = version.step};
  {
    const ThreadPool::Use threads(&state_->pool);
    const Buffer::Cache::Use buffers(call->buffers);
    state_->compiled.bind(feed, call->scope);
    state_->compiled.run(1, call->scope, {.training = false});
    if (version.spill) version.spill->check();
    for (const std::string& name : state_->fetch)
      answer.values.try_emplace(name, std::exchange(call->scope.at(name), {}));
  }
  const std::scoped_lock lock(version.mutex);
  version.idle.push_back(std::move(call));
  return answer;
}

bool ServedModel::is_whole() const { return !state_->remote || state_->remote->is_open(); }

int64_t ServedModel::refresh(const std::function<void()>& check) {
  State& own = *state_;
  const std::scoped_lock one_at_a_time(own.refreshing);
  own.keep_version();  // in case the last refresh ran out of memory
  const Names saves = read_manifest(own.folder).value_or(Manifest()).saves;
  if (!saves.empty() && saves.back() == own.version->save.filename()) return own.version->step;
  const Checkpoint checkpoint(own.folder);
  if (saves.empty() && checkpoint.step() == own.version->step) return own.version->step;
  own.check_is_same_model(checkpoint);
  const std::optional<std::string> job = job_of_save(checkpoint.path());
  if (!job || job != own.job) check();
  own.job = job;
  auto other = std::make_unique<Version>(own.compiled, *checkpoint.files_, own.memory,
                                         own.remote.get(), own.version.get());
  {
    const std::scoped_lock lock(own.mutex);
    own.version.swap(other);
  }
  {
    const std::scoped_lock no_calls(other->in_use);
  }
  other.reset();
  own.keep_version();
  return own.version->step;
}

}  // namespace cleave
