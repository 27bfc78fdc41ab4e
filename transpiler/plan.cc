#include "transpiler/plan.h"

#include <algorithm>
#include <array>

#include "framework/base/error.h"
#include "framework/ir/prune.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "framework/ir/verifier.h"
#include "transpiler/inspect/plan_verifier.h"
#include "transpiler/optimize/passes.h"
#include "transpiler/pserver/passes.h"
#include "transpiler/trainer/passes.h"

namespace cleave {
namespace {

constexpr std::array<NamedPass, 9> kTrainerPasses{{
    {"drop_updates", trainer_passes::drop_updates},
    {"join_batches", trainer_passes::join_batches},
    {"count_weight", trainer_passes::count_weight},
    {"prefetch_rows", trainer_passes::prefetch_rows},
    {"receive_parameters", trainer_passes::receive_parameters},
    {"reduce_batch_sums", trainer_passes::reduce_batch_sums},
    {"derive_gradients", trainer_passes::derive_gradients},
    {"send_gradients", trainer_passes::send_gradients},
    {"defer_reports", trainer_passes::defer_reports},
}};

constexpr std::array kInferencePasses{kTrainerPasses[0], kTrainerPasses[3], kTrainerPasses[4]};

struct OptimizePass {
  std::string_view name;
  Program (*rewrite)(Program, const Names& fetch, const OpRegistry&);
  bool on_gpu = true;
  bool in_bfloat16 = true;
};

// A GPU has multiplications to spare, takes a whole batch at once, and finds the distinct ids by
// sorting.
constexpr std::array<OptimizePass, 11> kOptimizePasses{{
    {"join_slices", optimize_passes::join_slices},
    {"size_tiles", optimize_passes::size_tiles, false},
    {"recognize", optimize_passes::recognize, false},
    {"factor", optimize_passes::factor, false, false},
    {"fuse", optimize_passes::fuse},
    {"route_once", optimize_passes::route_once, false},
    {"prune_reports", optimize_passes::prune_reports},
    {"pack_weights", optimize_passes::pack_weights, false},
    {"tile", optimize_passes::tile, false},
    {"send_early", optimize_passes::send_early, false},
    {"schedule", optimize_passes::schedule},
}};

}  // namespace

struct Plan::Programs {
  std::vector<Program> trainers;
  std::vector<Program> pservers;
};

Plan::Plan(Program source, const PlanOptions& options, const OpRegistry& registry,
           const PassObserver& observer)
    : analysis_(std::make_shared<Analysis>(std::move(source), options, registry)) {
  if (observer) {
    std::ignore = optimized_program(0, {}, observer);
    std::ignore = pserver_program(0, observer);
  }
  if (options.is_small()) {
    programs_ = std::make_shared<Programs>(make_verified_programs());
    return;
  }
  // A small plan of the same program shows what only a pass can find wrong.
  PlanOptions small = options;
  small.trainers = std::min(options.trainers, 2);
  small.pservers = std::min(options.pservers, 2);
  std::ignore = Plan(this->source(), small, registry);
}

const Program& Plan::source() const { return analysis_->source; }
const PlanOptions& Plan::options() const { return analysis_->options; }

Plan::Programs Plan::make_verified_programs() const {
  std::vector<Program> trainers(options().trainers);
  std::vector<Program> pservers(options().pservers);
  for (int i = 0; i < options().trainers; ++i) trainers[i] = trainer_program(i);
  for (int i = 0; i < options().pservers; ++i) pservers[i] = pserver_program(i);
  verify_plan(source(), trainers, pservers);
  return {std::move(trainers), std::move(pservers)};
}

void Plan::verify() const { std::ignore = make_verified_programs(); }

Target Plan::target(const char* role, int number, int count) const {
  if (number < 0 || number >= count) {
    fail("the plan's {}s are numbered from 0 to {}, not {}", role, count - 1, number);
  }
  return {analysis_.get(), number};
}

Program Plan::trainer_program(int trainer, const PassObserver& observer) const {
  const Target role = target("trainer", trainer, options().trainers);
  if (programs_ && !observer) return programs_->trainers[trainer];
  return run_passes(source(), kTrainerPasses, "trainer", role, observer);
}

Program Plan::optimized_program(int trainer, const OptimizeOptions& options,
                                const PassObserver& observer) const {
  return optimize(trainer_program(trainer, observer), options, *analysis_->registry, observer);
}

Program Plan::pserver_program(int pserver, const PassObserver& observer) const {
  const Target role = target("pserver", pserver, options().pservers);
  if (programs_ && !observer) return programs_->pservers[pserver];
  return run_passes(source(), pserver_passes::kAll, "pserver", role, observer);
}

Program Plan::inference_program(const Names& fetch) const {
  Program pruned = change_variables(source(), [](Var var) {
    var.attrs.erase("minimizes");
    return var;
  });
  pruned.blocks = {{std::string(kForwardBlock),
                    ops_needed_for(in_mode(source().ops(kForwardBlock), false), fetch)}};
  // A trainer receives only what an op reads, and binds only such inputs.
  for (const std::string& name : fetch) {
    if (source().var(name).role == Role::kTemporary) continue;
    append_op(pruned, kForwardBlock, {ops::kIdentity, {name}, {pruned.unique_name("@FETCHED")}},
              *analysis_->registry);
  }
  return run_passes(std::move(pruned), kInferencePasses, "trainer", {analysis_.get(), 0}, {});
}

bool Plan::trains_table(const std::string& table) const {
  if (!source().has_var(table) || !source().var(table).is_table()) {
    fail("the program has no table '{}'", table);
  }
  return source().trains(table);
}

Names Plan::trainer_side_table_grad_list(const std::string& table, int trainer) const {
  const Target role = target("trainer", trainer, options().trainers);
  return trains_table(table) ? trainer_passes::table_grad_list(role, table) : Names();
}

Names Plan::pserver_side_table_grad_list(const std::string& table, int pserver) const {
  const Target role = target("pserver", pserver, options().pservers);
  return trains_table(table) ? pserver_passes::table_grad_list(role, table) : Names();
}

Program optimize(Program program, const OptimizeOptions& options, const OpRegistry& registry,
                 const PassObserver& observer) {
  verify(program, registry);
  for (const std::string& name : options.fetch) {
    if (!program.has_var(name)) fail("cannot fetch '{}': no trainer computes it", name);
  }
  const std::string device = options.on_gpu ? "cuda" : "cpu";
  if (program.attrs.has(kOptimizedFor)) {
    const auto& made_for = program.attrs.get<std::string>(kOptimizedFor);
    if (made_for != device) fail("the program is optimized for {}, not {}", made_for, device);
    return program;
  }
  const std::string role = fmt::format("trainer {}", program.attrs.get_or<int64_t>("trainer", 0));
  for (const OptimizePass& pass : kOptimizePasses) {
    if ((options.on_gpu && !pass.on_gpu) || (options.bfloat16 && !pass.in_bfloat16)) continue;
    run_pass(
        program, fmt::format("{}: {}", role, pass.name),
        [&](Program before) { return pass.rewrite(std::move(before), options.fetch, registry); },
        &registry, observer);
  }
  program.attrs.set(kOptimizedFor, device);
  return program;
}

Program local_program(Program source, const OpRegistry& registry) {
  verify(source, registry);
  if (source.ops(kUpdateBlock).empty()) return source;
  const BatchFlow flow(source, source.ops(kForwardBlock), registry);
  const Merging merging = find_merging(source, flow, registry);
  order_blocks(source, {kForwardBlock, kBackwardBlock, kUpdateBlock});
  append_weight(source, kBackwardBlock, merging, registry);
  Op check{ops::kCheckFinite, {kWeightVar}};
  for (const Var& var : source.vars()) {
    if (source.trains(var.name)) check.inputs.push_back(grad_name(var.name));
  }
  if (std::ranges::any_of(source.vars(), &Var::is_float16)) check.attrs.set("float16", true);
  append_op(source, kBackwardBlock, std::move(check), registry);
  append_op(source, kBackwardBlock, {ops::kSkipIfZero, {kWeightVar}}, registry);
  return source;
}

}  // namespace cleave
