#include "engine/predictor.h"

#include <mutex>
#include <set>

#include "engine/build/all_ops.h"
#include "engine/checkpoint.h"
#include "framework/base/error.h"
#include "framework/ir/prune.h"
#include "framework/runtime/compiled_program.h"
#include "transpiler/pass.h"
#include "transpiler/plan.h"

namespace cleave {
namespace {

Program forward_program(const Program& source, const Names& fetch) {
  if (fetch.empty()) fail("a predictor needs the name of at least one value to fetch");
  std::vector<Op> ops = ops_needed_for(source.ops(kForwardBlock), fetch);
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
    var.attrs.erase("minimizes");
    return var;
  });
  program.blocks = {{std::string(kForwardBlock), std::move(ops)}};
  return optimize(std::move(program), {.fetch = fetch}, all_ops());
}

}  // namespace

struct Predictor::State {
  State(const Checkpoint& checkpoint, Names wanted)
      : fetch(std::move(wanted)),
        step(checkpoint.step()),
        compiled(forward_program(checkpoint.program(), fetch), all_ops(), fetch),
        weights(compiled.program()) {
    checkpoint.load_into(weights);
  }

  // A scope that no other call uses, and whose parameters are those of `weights`.
  Scope take_scope() {
    if (const std::scoped_lock lock(mutex); !idle.empty()) {
      Scope scope = std::move(idle.back());
      idle.pop_back();
      return scope;
    }
    return weights.share_state();
  }

  Names fetch;
  int64_t step;
  CompiledProgram compiled;
  Scope weights;
  std::mutex mutex;
  std::vector<Scope> idle;
};

Predictor::Predictor(const std::filesystem::path& checkpoint, Names fetch)
    : state_(std::make_unique<State>(Checkpoint(checkpoint), std::move(fetch))) {}

Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;
Predictor::~Predictor() = default;

const Program& Predictor::program() const { return state_->compiled.program(); }
int64_t Predictor::step() const { return state_->step; }

Feed Predictor::predict(const Feed& feed) const {
  Scope scope = state_->take_scope();
  state_->compiled.bind(feed, scope);
  state_->compiled.run(0, scope, {.training = false});
  Feed results;
  for (const std::string& name : state_->fetch) {
    results.try_emplace(name, std::exchange(scope.at(name), {}));
  }
  const std::scoped_lock lock(state_->mutex);
  state_->idle.push_back(std::move(scope));
  return results;
}

}  // namespace cleave
