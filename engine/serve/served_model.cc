#include "engine/serve/served_model.h"

#include <map>
#include <mutex>
#include <set>
#include <shared_mutex>

#include "engine/build/all_ops.h"
#include "engine/checkpoint.h"
#include "engine/serve/forward_program.h"
#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/base/thread_pool.h"
#include "framework/checkpoints/follow.h"
#include "framework/ir/binary.h"
#include "framework/runtime/compiled_program.h"
#include "framework/tables/memory_watch.h"
#include "framework/tables/spill.h"

namespace cleave {
namespace {

// The values of one save. Its tables share their rows with the version before, where they can.
struct Version {
  Version(const CompiledProgram& compiled, const CheckpointReader& from,
          const PredictorMemory& memory, const Version* before)
      : spill(memory.spill ? std::make_unique<Spill>(*memory.spill, memory.limit) : nullptr),
        step(from.info().step),
        save(from.save()),
        places(chain_places(from)),
        weights(compiled.program()) {
    Names whole;
    for (const Var& var : compiled.program().vars()) {
      if (!var.persistent()) continue;
      from.check_variable(var);
      if (var.is_table()) {
        tables[var.name] = weights.at(var.name).table;
      } else {
        whole.push_back(var.name);
      }
    }
    make_tables(from, memory.int8);
    check_room(from, memory.limit, before);
    for (const auto& [name, table] : tables) {
      if (before != nullptr && !spill) {
        const Table& held = *before->tables.at(name);
        if (auto patch = read_patch(from, name, held, before->places)) {
          *table = held.patched(std::move(patch));
          continue;
        }
      }
      whole.push_back(name);
    }
    from.check_share({}, whole);
    load_scope(weights, {}, from, whole);
    compute_constants(compiled);
  }

  void make_tables(const CheckpointReader& from, bool int8) {
    const Program& program = weights.program();
    for (const auto& [name, table] : tables) {
      const Attrs& trained = from.variable(name).attrs;
      *table = Table(std::array{&program.var(name)}, program.seed(),
                     {.spill = spill.get(),
                      .in_bytes = int8,
                      .erases = trained.has("expire_after") || trained.has("max_rows")});
    }
  }

  void check_room(const CheckpointReader& from, std::optional<int64_t> limit,
                  const Version* before) const {
    int64_t held = 0;
    int64_t more = 0;
    for (const auto& [name, table] : before != nullptr && !spill ? before->tables : tables) {
      held += table->bytes();
      more += table->bytes_for(std::max<int64_t>(from.row_count(name) - table->rows_held(), 0));
    }
    if (const std::string shortage = MemoryWatch(limit).check(held, more); !shortage.empty()) {
      fail("with {:.1f} MiB of rows, the predictor {}. {}",
           static_cast<double>(held + more) / (1U << 20U), shortage, kSpillAdvice);
    }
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

  void absorb_patches() const {
    for (const auto& [name, table] : tables) table->absorb_patch();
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
  ChainPlaces places;
  Scope weights;
  std::map<std::string, Table*> tables;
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
        compiled(forward_program(source, fetch), all_ops(), fetch) {}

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
  CompiledProgram compiled;
  std::mutex refreshing;
  std::mutex mutex;  // of `version`, which only a refresh changes
  std::unique_ptr<Version> version;
};

ServedModel::ServedModel(const std::filesystem::path& checkpoint, Names fetch, int threads,
                         const PredictorMemory& memory) {
  const Checkpoint first(checkpoint);
  state_ = std::make_unique<State>(std::filesystem::absolute(checkpoint), first.program(),
                                   std::move(fetch), threads, memory);
  state_->version = std::make_unique<Version>(state_->compiled, *first.files_, memory, nullptr);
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

int64_t ServedModel::refresh() {
  State& own = *state_;
  const std::scoped_lock one_at_a_time(own.refreshing);
  own.version->absorb_patches();  // in case the last refresh ran out of memory
  const Names saves = read_manifest(own.folder).value_or(Manifest()).saves;
  if (!saves.empty() && saves.back() == own.version->save.filename()) return own.version->step;
  const Checkpoint checkpoint(own.folder);
  if (saves.empty() && checkpoint.step() == own.version->step) return own.version->step;
  own.check_is_same_model(checkpoint);
  auto other =
      std::make_unique<Version>(own.compiled, *checkpoint.files_, own.memory, own.version.get());
  {
    const std::scoped_lock lock(own.mutex);
    own.version.swap(other);
  }
  {
    const std::scoped_lock no_calls(other->in_use);
  }
  other.reset();
  own.version->absorb_patches();
  return own.version->step;
}

}  // namespace cleave
