#include "engine/serve/served_model.h"

#include <mutex>
#include <set>

#include "engine/build/all_ops.h"
#include "engine/checkpoint.h"
#include "framework/base/error.h"
#include "framework/base/thread_pool.h"
#include "framework/ir/prune.h"
#include "framework/runtime/compiled_program.h"
#include "framework/tables/memory_watch.h"
#include "framework/tables/spill.h"
#include "transpiler/pass.h"
#include "transpiler/plan.h"

namespace cleave {
namespace {

// Moves the ops that depend on no input, such as the packing of weights, to a block before the
// rest.
Program with_constants_first(Program program, const Names& fetch) {
  std::set<std::string> constants;
  for (const Var& var : program.vars()) {
    if (var.persistent()) constants.insert(var.name);
  }
  Block first{"constants", {}};
  std::vector<Op>& rest = program.block(kForwardBlock).ops;
  for (Op& op : std::exchange(rest, {})) {
    const bool is_constant =
        !op.outputs.empty() && std::ranges::find_first_of(op.outputs, fetch) == op.outputs.end() &&
        std::ranges::all_of(op.inputs, [&](const auto& name) { return constants.contains(name); });
    if (is_constant) constants.insert(op.outputs.begin(), op.outputs.end());
    (is_constant ? first.ops : rest).push_back(std::move(op));
  }
  program.blocks.insert(program.blocks.begin(), std::move(first));
  return program;
}

Program forward_program(const Program& source, const Names& fetch) {
  if (fetch.empty()) fail("a predictor needs the name of at least one value to fetch");
  std::vector<Op> ops = ops_needed_for(in_mode(source.ops(kForwardBlock), false), fetch);
  std::set<std::string> read;
  std::set<std::string> written;
  for (const Op& op : ops) {
    read.insert(op.inputs.begin(), op.inputs.end());
    written.insert(op.outputs.begin(), op.outputs.end());
  }
  for (const std::string& name : fetch) {
    if (written.contains(source.var(name).name)) continue;
    fail("cannot fetch '{}': the forward pass does not compute it", name);
  }
  Program program = change_variables(source, [&](Var var) -> std::optional<Var> {
    if (var.role != Role::kInput && !read.contains(var.name) && !written.contains(var.name)) {
      return std::nullopt;
    }
    // No row is made or dropped any more.
    for (const char* name : {"minimizes", "admit_after", "expire_after", "max_rows"})
      var.attrs.erase(name);
    return var;
  });
  program.blocks = {{std::string(kForwardBlock), std::move(ops)}};
  return with_constants_first(optimize(std::move(program), {.fetch = fetch}, all_ops()), fetch);
}

void check_room(const Checkpoint& checkpoint, const Scope& weights, std::optional<int64_t> limit) {
  int64_t bytes = 0;
  for (const Var& var : weights.program().vars()) {
    if (var.is_table())
      bytes += weights.at(var.name).table->bytes_for(checkpoint.row_count(var.name));
  }
  if (const std::string shortage = MemoryWatch(limit).check(0, bytes); !shortage.empty()) {
    fail("with {:.1f} MiB of rows, the predictor {}. {}", static_cast<double>(bytes) / (1U << 20U),
         shortage, kSpillAdvice);
  }
}

struct Version {
  Version(const Checkpoint& checkpoint, Names wanted, int threads, const PredictorMemory& memory)
      : pool(threads),
        spill(memory.spill ? std::make_unique<Spill>(*memory.spill, memory.limit) : nullptr),
        fetch(std::move(wanted)),
        step(checkpoint.step()),
        save(checkpoint.path()),
        compiled(forward_program(checkpoint.program(), fetch), all_ops(), fetch),
        weights(compiled.program(), {.spill = spill.get()}) {
    check_room(checkpoint, weights, memory.limit);
    checkpoint.load_into(weights);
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

  Feed run(const Feed& feed, Call& call) {
    const ThreadPool::Use threads(&pool);
    const Buffer::Cache::Use buffers(call.buffers);
    compiled.bind(feed, call.scope);
    compiled.run(1, call.scope, {.training = false});
    if (spill) spill->check();
    Feed results;
    for (const std::string& name : fetch)
      results.try_emplace(name, std::exchange(call.scope.at(name), {}));
    return results;
  }

  ThreadPool pool;
  std::unique_ptr<Spill> spill;
  Names fetch;
  int64_t step;
  std::filesystem::path save;
  CompiledProgram compiled;
  Scope weights;
  std::mutex mutex;
  std::vector<std::unique_ptr<Call>> idle;
};

}  // namespace

struct ServedModel::State {
  std::shared_ptr<Version> current() {
    const std::scoped_lock lock(mutex);
    return version;
  }

  std::filesystem::path folder;
  int threads;
  PredictorMemory memory;
  std::shared_ptr<Version> version;
  Program program = version->compiled.program();
  std::mutex mutex;
};

ServedModel::ServedModel(const std::filesystem::path& checkpoint, Names fetch, int threads,
                         const PredictorMemory& memory)
    : state_(new State{
          checkpoint, threads, memory,
          std::make_shared<Version>(Checkpoint(checkpoint), std::move(fetch), threads, memory)}) {}

ServedModel::~ServedModel() = default;

const Program& ServedModel::program() const { return state_->program; }
int64_t ServedModel::step() const { return state_->current()->step; }

ServedModel::Answer ServedModel::predict(const Feed& feed) const {
  const std::shared_ptr<Version> version = state_->current();
  std::unique_ptr<Version::Call> call = version->take_call();
  Feed results = version->run(feed, *call);
  const std::scoped_lock lock(version->mutex);
  version->idle.push_back(std::move(call));
  return {std::move(results), version->step};
}

int64_t ServedModel::refresh() {
  const Checkpoint checkpoint(state_->folder);
  const std::shared_ptr<Version> old = state_->current();
  if (checkpoint.path() == old->save) return old->step;
  auto next = std::make_shared<Version>(checkpoint, old->fetch, state_->threads, state_->memory);
  const std::scoped_lock lock(state_->mutex);
  state_->version = std::move(next);
  return checkpoint.step();
}

}  // namespace cleave
