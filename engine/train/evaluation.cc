#include <algorithm>

#include "engine/train/trainer_state.h"
#include "framework/runtime/interrupt.h"

namespace cleave {
namespace {

using Gathered = PlanClient::Gathered;

std::string_view identity_in(const Gathered::value_type& trainer) {
  return trainer.second.at(0).data.as_bytes_view();
}

// This trainer's part, if those who have started hold the identities of their batches.
std::vector<Pass> share_of(const Session& session, const BatchSource& batches,
                           const Gathered& started) {
  const std::string_view identity = identity_in(*started.find(session.rank()));
  if (identity.empty()) return {{.rank = session.rank(), .world_size = session.trainers()}};
  int readers = 0;
  int place = 0;
  for (const auto& trainer : started) {
    if (trainer.first == session.rank()) place = readers;
    if (identity_in(trainer) == identity) ++readers;
  }
  if (batches.batching().batch_size > 0) return {{.rank = place, .world_size = readers}};
  std::vector<Pass> shares;
  for (int rank = place; rank < session.trainers(); rank += readers) {
    shares.push_back({.rank = rank, .world_size = session.trainers()});
  }
  return shares;
}

// Gives every trainer's totals, of those that came to the end.
Gathered score(TrainerState& state, ReplicaGroup& group, BatchSource& batches,
               const Gathered& started, Totals& totals) {
  std::exception_ptr error;
  std::string cause;
  try {
    InterruptPoll poll;
    for (const Pass& share : share_of(state.session(), batches, started)) {
      batches.start(share);
      while (std::optional<Feed> feed = batches.next()) {
        group.run(std::move(*feed));
        group.batch().add_to(totals);
        poll();
        state.throw_if_preempted();
      }
    }
  } catch (const Error& thrown) {
    if (!state.job->is_open()) throw;
    // The others must not take the rest for the whole.
    error = std::current_exception();
    cause = thrown.what();
  }
  std::vector<Value> own = totals.pack();
  own.emplace_back(Tensor::of_bytes(cause));
  totals.clear();
  Gathered gathered = state.client.barrier("evaluate", Urgency::kConclusion, std::move(own));
  if (error) std::rethrow_exception(error);
  for (auto& [rank, values] : gathered) {
    const std::string_view failure = values.at(values.size() - 1).data.as_bytes_view();
    if (!failure.empty()) fail("trainer {} could not evaluate: {}", rank, failure);
    values.pop_back();
  }
  return gathered;
}

// Calls on different datasets can meet, when some trainers make one that the others do not.
void add_up(std::string_view identity, const Gathered& started, const Gathered& gathered,
            Totals& totals) {
  for (const auto& trainer : started) {
    if (identity_in(trainer) == identity) totals.add_packed(gathered.at(trainer.first));
  }
}

// Nobody can stand in for a trainer whose batches are its own.
void check_nobody_is_missed(const TrainerState& state, const Gathered& started) {
  if (const auto& lost = state.client.progress().lost(); !lost.empty()) {
    fail(
        "trainer {} is dead, so its batches cannot be scored. The others would take over a "
        "dataset's",
        lost[0]);
  }
  if (state.inside_pass && state.options.mode == Mode::kAsync &&
      std::ssize(started) < state.session().trainers()) {
    fail(
        "only {} of {} trainers called evaluate in this event, so the others' batches cannot be "
        "scored. Evaluate a dataset, or at the epoch's end",
        started.size(), state.session().trainers());
  }
}

}  // namespace

Metrics run_evaluation(TrainerState& state, BatchSource& batches) {
  if (!batches.stream_name().empty()) fail("a stream has no end, so it cannot be evaluated");
  Totals totals(state.plan.analysis(), state.measured);
  ReplicaGroup& group = state.group_for_pass(totals.needs(), false);
  ++state.changes;
  // With another batch size, a trainer would take other samples for its share.
  std::string identity = state.session().trainers() > 1 ? batches.identity() : "";
  if (const auto [size, even_end] = batches.batching(); !identity.empty()) {
    identity += fmt::format(" {} {}", size, even_end);
  }
  while (true) {
    const Gathered started = state.client.barrier("evaluate", state.urgency(Urgency::kEvaluation),
                                                  {Tensor::of_bytes(identity)});
    if (!started.contains(state.session().rank())) fail("the reply to evaluate lacks this trainer");
    const Gathered gathered = score(state, group, batches, started, totals);
    const auto iterables = std::ranges::count(started, "", identity_in);
    const auto missing = std::ranges::find_if(
        started, [&](const auto& trainer) { return !gathered.contains(trainer.first); });
    if (missing != started.end()) {
      if (iterables == 0) continue;
      fail("trainer {} died or gave up in the middle of evaluate", missing->first);
    }
    add_up(identity, started, gathered, totals);
    // A trainer with no batches of its own takes part in the others' dataset.
    const auto reader = std::ranges::find_if_not(started, &std::string_view::empty, identity_in);
    if (identity.empty() && totals.empty() && reader != started.end()) {
      add_up(identity_in(*reader), started, gathered, totals);
    }
    if (iterables == std::ssize(started) && !totals.empty()) check_nobody_is_missed(state, started);
    return to_metrics(totals, state.measured);
  }
}

}  // namespace cleave
