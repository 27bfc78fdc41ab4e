// All that a pserver knows but the rows of its tables, on its way to a joining copy.
#include "framework/ir/binary.h"
#include "rpc/server/pserver.h"

namespace cleave {

void BlockRunner::transfer(Archive& archive) {
  // Between two phases of a step, temporaries are state too.
  for (const Var& var : program().vars()) {
    if (!var.is_table()) archive(scope_.at(var.name));
  }
  archive(taken_, guard_.watch()->huge);
}

std::vector<Table*> BlockRunner::tables() {
  std::vector<Table*> tables;
  for (const Var& var : program().vars()) {
    const Value& value = scope_.at(var.name);
    if (var.persistent() && var.is_table() && value.column == 0) tables.push_back(value.table);
  }
  return tables;
}

void Combiner::transfer(Archive& archive) { archive(trainers_, gone_, waiting_); }

void ServedPlan::Member::transfer(Archive& archive) {
  archive(state, request, applied_at, steps, async_steps, queue, longest_queue, leaves, tried,
          overflow, answered_at, idle, had_event_after, incarnation, goal, told, told_before,
          last_push);
}

void ServedPlan::transfer(Archive& archive) {
  archive(blocks_, members_, applies_, combiner_, ledger_, leader_, schedule_, save_, idle_after_,
          idle_in_, calls_made_, frozen_, roll_call_, saves_, stopping_, halt_, is_closing_,
          is_call_open_, goal_, goals_differ_, calls_, returning_, last_step_, unapplied_,
          last_of_lost_);
  if (members_.size() != ranked_at_.size()) fail("the plan has another number of trainers");
  for (const Member& member : members_) file(member);
}

void Pserver::transfer(Archive& archive) {
  archive(options_.index, options_.pservers, knows_place_, members_, changes_, leavers_);
  std::map<uint64_t, std::pair<Tensor, std::string>> programs;
  for (const auto& [number, plan] : plans_)
    programs[number] = {Tensor::of_bytes(to_binary(plan->blocks().program())), plan->description()};
  archive(programs);
  for (const auto& [number, program] : programs) {
    if (archive.is_reading())
      add_plan(number, parse_binary(program.first.as_bytes_view()), program.second);
    archive(*plans_.at(number));
  }
  std::vector<uint64_t> changed(changed_.begin(), changed_.end());
  archive(changed, held_, looked_at_, cut_off_at_, progress_at_, reported_at_, stop_at_,
          stop_reason_, stop_is_failure_, ended_, latecomers_, failure_);
  changed_ = {changed.begin(), changed.end()};
}

std::vector<Table*> Pserver::tables() {
  std::vector<Table*> tables;
  for (const auto& [number, plan] : plans_)
    std::ranges::copy(plan->blocks().tables(), std::back_inserter(tables));
  return tables;
}

}  // namespace cleave
