#include <algorithm>
#include <map>
#include <set>

#include "framework/ir/autodiff.h"
#include "framework/ir/prune.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/trainer/passes.h"

namespace cleave::trainer_passes {
namespace {

bool looks_up_table(const Program& program, const Op& op) {
  return op.type == ops::kLookup && program.var(op.inputs[0]).is_table();
}

// The outputs of the lookups that add to their table's gradient. The ids of any other must stay
// out of it, or momentum and decay would move their rows.
std::set<std::string> find_trained_lookups(const Program& trial, const Target& trainer) {
  const std::vector<Op>& forward = trial.ops(kComputeBlock);
  std::vector<Objective> objectives;
  for (const Op& op : forward) {
    if (!looks_up_table(trial, op) || !trainer->source.trains(op.inputs[0])) continue;
    const Attrs& attrs = trial.var(op.inputs[0]).attrs;
    if (!attrs.has("minimizes")) continue;
    add_target(objectives, attrs.get<std::string>("minimizes"), op.outputs[0]);
  }
  std::set<std::string> trained;
  for (const Objective& objective : objectives) {
    Program derived = trial;
    append_backward(derived, forward, {&objective, 1}, kBackwardBlock, *trainer->registry);
    std::ranges::copy_if(objective.targets, std::inserter(trained, trained.end()),
                         [&](const std::string& name) { return derived.has_var(grad_name(name)); });
  }
  return trained;
}

std::set<std::string> made_from_parameters(const Program& program) {
  std::set<std::string> late;
  for (const Op& op : program.ops(kComputeBlock)) {
    const auto is_late = [&](const std::string& name) {
      return late.contains(name) || program.var(name).persistent();
    };
    if (op.type == ops::kAllReduce || std::ranges::any_of(op.inputs, is_late))
      late.insert(op.outputs.begin(), op.outputs.end());
  }
  return late;
}

// Lookups in one table that share one list of distinct ids.
struct Group {
  Var table;
  bool trained = false;
  Names ids;

  // What the ops that serve the group have made.
  Op deduplicate;
  Names id_parts;
  std::string rows;
};

class Rewriter {
 public:
  Rewriter(Program& program, const Target& trainer) : program_(&program), trainer_(trainer) {}

  // Tables that are read with the same ids share this work.
  void route_ids(Group& group, std::string_view block) {
    Attrs attrs{{"table", group.table.name}};
    if (group.table.type.shape[0] > 0) attrs.set("num_rows", group.table.type.shape[0]);
    if (const auto padding = group.table.padding_id()) attrs.set("padding_id", *padding);
    for (const Group& other : routed_) {
      if (other.ids != group.ids || other.table.type.shape[0] != group.table.type.shape[0] ||
          other.table.padding_id() != group.table.padding_id() ||
          other.table.shards() != group.table.shards()) {
        continue;
      }
      group.deduplicate = other.deduplicate;
      group.id_parts = other.id_parts;
      return;
    }
    const std::string distinct = program_->unique_name(group.table.name + "@IDS");
    group.deduplicate = {ops::kDeduplicate, group.ids, {distinct}, attrs};
    for (const std::string& ids : group.ids) {
      group.deduplicate.outputs.push_back(program_->unique_name(ids + "@AT"));
    }
    append(block, group.deduplicate);
    group.id_parts = trainer_->on_each_pserver(distinct);
    append(block, {ops::kSplitIds,
                   {distinct},
                   group.id_parts,
                   routing(group.table, {{"parts", int64_t{trainer_->options.pservers}}})});
    routed_.push_back(group);
  }

  void ask_for_rows(Group& group, std::string_view block) {
    const Type type = dense({kDynamic, group.table.type.shape[1]});
    Var rows{.name = program_->unique_name(group.table.name + "@ROWS"), .type = type};
    if (group.trained) {
      rows.attrs = {{"minimizes", group.table.attrs.get<std::string>("minimizes")},
                    {kRowsOf, Names{group.table.name, group.deduplicate.outputs[0]}}};
    }
    group.rows = program_->add_var(std::move(rows)).name;
    for (int64_t pserver = 0; const std::string& part : trainer_->on_each_pserver(group.rows)) {
      program_->add_var({.name = part, .type = type});
      append(block, {ops::kPrefetch,
                     {group.id_parts[pserver]},
                     {part},
                     {{"pserver", pserver}, {"table", group.table.name}}});
      ++pserver;
    }
  }

  void join_rows(const Group& group, std::string_view block) {
    Names inputs = trainer_->on_each_pserver(group.rows);
    inputs.insert(inputs.begin(), group.deduplicate.outputs[0]);
    append(block, {ops::kMergeIds, std::move(inputs), {group.rows}, routing(group.table, {})});
  }

  void gather(const Group& group, const Op& lookup) {
    const auto input = std::ranges::find(group.ids, lookup.inputs[1]) - group.ids.begin();
    append(kComputeBlock,
           {ops::kGather, {group.rows, group.deduplicate.outputs[input + 1]}, lookup.outputs});
  }

  void append(std::string_view block, Op op) { trainer_.append(*program_, block, std::move(op)); }

 private:
  Program* program_;
  Target trainer_;
  std::vector<Group> routed_;
};

}  // namespace

Program prefetch_rows(Program program, const Target& trainer) {
  const std::set<std::string> trained = find_trained_lookups(program, trainer);
  const std::set<std::string> late = made_from_parameters(program);
  const std::vector<Op> forward = std::exchange(program.block(kComputeBlock).ops, {});

  std::vector<Group> early;
  const auto group_of = [&](const Op& lookup) {
    return Group{.table = program.var(lookup.inputs[0]),
                 .trained = trained.contains(lookup.outputs[0]),
                 .ids = {lookup.inputs[1]}};
  };
  const auto find_early = [&](const Group& group) {
    return std::ranges::find_if(early, [&](const Group& other) {
      return other.table.name == group.table.name && other.trained == group.trained;
    });
  };
  Names early_ids;
  for (const Op& op : forward) {
    if (!looks_up_table(program, op) || late.contains(op.inputs[1])) continue;
    early_ids.push_back(op.inputs[1]);
    const auto group = find_early(group_of(op));
    if (group == early.end()) {
      early.push_back(group_of(op));
    } else if (std::ranges::count(group->ids, op.inputs[1]) == 0) {
      group->ids.push_back(op.inputs[1]);
    }
  }

  Rewriter rewriter(program, trainer);
  const std::vector<Op> ahead = ops_needed_for(forward, early_ids);
  program.block(kPrepareBlock).ops = ahead;
  for (Group& group : early) rewriter.route_ids(group, kPrepareBlock);
  for (Group& group : early) rewriter.ask_for_rows(group, kPullBlock);
  rewriter.append(kPullBlock, {ops::kExchange});
  for (const Group& group : early) rewriter.join_rows(group, kPullBlock);

  for (const Op& op : forward) {
    if (!looks_up_table(program, op)) {
      if (std::ranges::count(ahead, op) == 0) rewriter.append(kComputeBlock, op);
    } else if (Group group = group_of(op); late.contains(op.inputs[1])) {
      rewriter.route_ids(group, kComputeBlock);
      rewriter.ask_for_rows(group, kComputeBlock);
      rewriter.append(kComputeBlock, {ops::kExchange});
      rewriter.join_rows(group, kComputeBlock);
      rewriter.gather(group, op);
    } else {
      rewriter.gather(*find_early(group), op);
    }
  }
  return change_variables(program, [](Var var) {
    return var.is_table() ? std::nullopt : std::optional(std::move(var));
  });
}

}  // namespace cleave::trainer_passes
