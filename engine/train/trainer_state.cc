#include "engine/train/trainer_state.h"

#include <algorithm>
#include <limits>

#include "framework/ir/roles.h"
#include "framework/ir/text.h"
#include "rpc/cluster/save_schedule.h"

namespace cleave {
namespace {

constexpr size_t kMostFetchers = 8;

std::string preemption_of(const Session& session) {
  return fmt::format("trainer {} was told to stop", session.rank());
}

Names without_evaluated(Names names, const Program& source) {
  std::erase_if(names, [&](const std::string& name) {
    return source.var(name).attrs.flag("only_evaluated");
  });
  return names;
}

Names find_measured(const Analysis& analysis) {
  Names names = analysis.merging.losses;
  std::erase_if(names, [](const std::string& name) { return name.starts_with('_'); });
  for (const Var& var : analysis.source.vars()) {
    const bool is_loss = var.name == "loss" && var.type == dense({});
    if ((is_loss || var.attrs.flag("metric")) && std::ranges::count(names, var.name) == 0) {
      names.push_back(var.name);
    }
  }
  return names;
}

Fetcher make_fetcher(TrainerState& state, const Names& fetch, bool training) {
  const Analysis& analysis = state.plan.analysis();
  // A prediction is of the whole batch, also where an op mixes its samples.
  const int replicas = training ? state.options.replicas : 1;
  Names kept;
  Names summed;
  for (const std::string& name : fetch) {
    const Var& var = analysis.source.var(name);
    const bool forward = var.role != Role::kTemporary || analysis.flow.writer(name) != nullptr;
    if (!forward && (!training || replicas > 1)) {
      fail("cannot fetch '{}': it is not a value of the forward pass", name);
    }
    (replicas == 1 || var.type.shape.has_batch() ? kept : summed).push_back(name);
  }
  Fetcher fetcher{.fetch = fetch, .training = training};
  if (!summed.empty()) {
    std::ranges::copy(fetcher.totals.emplace(analysis, summed).needs(), std::back_inserter(kept));
  }
  fetcher.group = state.make_group(kept, training, replicas);
  return fetcher;
}

}  // namespace

TrainerState::TrainerState(Plan transpiled, TrainerOptions given, std::shared_ptr<Job> joined,
                           const std::atomic<bool>& preempted)
    : plan(std::move(transpiled)),
      options(std::move(given)),
      job(std::move(joined)),
      workers(options.replicas,
              options.threads.value_or(std::max(job->default_threads(), options.replicas)),
              options.device, job->session().rank() * options.replicas),
      client(job->session(),
             {.plan_attrs = plan.analysis().plan_attrs,
              .pserver_program = [&](int pserver) { return plan.pserver_program(pserver); },
              .source_text = [&] { return to_text(source()); },
              .roll_call = true,
              .saves = options.checkpoint_dir.has_value(),
              .save_steps = options.checkpoint_every.value_or(0),
              .save_seconds = options.checkpoint_seconds.value_or(
                  options.checkpoint_every ? SaveSchedule::kNever : 0),
              .bfloat16 = options.bfloat16_wire}),
      measured(find_measured(plan.analysis())),
      measured_in_steps(without_evaluated(measured, plan.source())),
      preempted_(&preempted) {
  client.while_waiting([this](Seconds in_step) {
    halt();
    // Nothing can be saved in mid-step, and a stuck trainer must not keep this one from ending.
    if (!*preempted_ || in_step <= session().limits().dead) return;
    const std::string cause = preemption_of(session()) + ", and its step does not end";
    const bool has_heirs = session().drains() && session().trainers() > 1 && client.has_stand_ins();
    has_heirs ? session().withdraw(cause) : session().abort_and_throw(cause);
  });
}

std::unique_ptr<ReplicaGroup> TrainerState::make_group(const Names& kept, bool for_training,
                                                       int replicas, std::vector<int> ranks) {
  if (ranks.empty()) ranks = {session().rank()};
  std::vector<Program> programs;
  programs.reserve(ranks.size() * replicas);
  for (const int rank : ranks) {
    for (int replica = 0; replica < replicas; ++replica) {
      programs.push_back(for_training ? plan.trainer_program((rank * replicas) + replica)
                                      : plan.inference_program(kept));
    }
  }
  std::optional<ReplicaMerge> merge;
  // On a wire that rounds, a merged gradient would round otherwise than its terms.
  if (for_training && replicas > 1 && ranks.size() == 1 && plan.analysis().options.merges() &&
      !session().is_embedded() && !client.rounds_on_wire()) {
    merge.emplace(ranks[0] * replicas, [&analysis = plan.analysis()](const std::string& sent) {
      return analysis.is_weighted(sent.substr(0, sent.rfind(grad_name(""))));
    });
  }
  return std::make_unique<ReplicaGroup>(std::move(programs), kept, for_training, workers, client,
                                        for_training ? &times : nullptr, std::move(merge));
}

ReplicaGroup& TrainerState::group_for_pass(const Names& kept, bool training) {
  std::unique_ptr<ReplicaGroup>& group = pass_groups_[{kept, training}];
  if (!group) group = make_group(kept, training, options.replicas);
  return *group;
}

Feed TrainerState::run(Feed feed, const Names& fetch, bool as_step) {
  const auto known = std::ranges::find_if(fetchers, [&](const Fetcher& fetcher) {
    return fetcher.fetch == fetch && fetcher.training == as_step;
  });
  if (known == fetchers.end()) {
    fetchers.push_front(make_fetcher(*this, fetch, as_step));
    if (fetchers.size() > kMostFetchers) fetchers.pop_back();
  } else {
    fetchers.splice(fetchers.begin(), fetchers, known);
  }
  Fetcher& fetcher = fetchers.front();
  fetcher.group->run(std::move(feed));
  const ReplicaGroup::Batch& batch = fetcher.group->batch();
  if (as_step) note_push(batch.step);

  Feed results;
  if (fetcher.totals) {
    fetcher.totals->clear();
    batch.add_to(*fetcher.totals);
    results = fetcher.totals->finish();
  }
  for (const std::string& name : fetch) {
    if (results.contains(name)) continue;
    std::vector<Value> parts;
    for (const Scope& scope : batch.scopes) {
      if (!parts.emplace_back(scope.at(name)).present()) fail("the feed lacks '{}'", name);
    }
    results[name] = parts.size() == 1 ? parts[0] : join_samples(parts);
  }
  return results;
}

void TrainerState::note_push(int64_t pulled_at) {
  const int64_t staleness = std::max<int64_t>(client.last_step().applied_at() - pulled_at, 0);
  stats.max_staleness = std::max(stats.max_staleness, staleness);
  stats.mean_staleness +=
      (static_cast<double>(staleness) - stats.mean_staleness) / static_cast<double>(++stats.steps);
}

std::string TrainerState::jointly(
    const std::string& call, const std::vector<Value>& values,
    const std::function<std::string(const PlanClient::Gathered&)>& task) {
  ++changes;
  saver.settle();
  return client.jointly(call, urgency(), values, task);
}

std::string TrainerState::halt() {
  if (!*preempted_ || !client.progress().halt().empty()) return client.progress().halt();
  // A trainer that is alone can go on later. Several must all halt after the same step.
  if (session().trainers() == 1 || client.is_waiting_to_return()) return preemption_of(session());
  if (std::exchange(has_halted_, true)) return {};
  session().drains() ? client.drain(preemption_of(session()))
                     : client.halt(preemption_of(session()));
  return {};
}

void TrainerState::try_to_drain() {
  if (!*preempted_ || !session().drains() || client.is_waiting_to_return()) return;
  has_halted_ = true;
  if (client.progress().halt().empty()) client.await_drain(preemption_of(session()));
}

void TrainerState::throw_if_preempted() {
  try_to_drain();
  if (*preempted_) throw Error(preemption_of(session()));
}

std::string TrainerState::with_preemption(const std::string& cause) const {
  const std::string preemption = preemption_of(session());
  if (!has_halted_ || cause.find(preemption) != std::string::npos) return cause;
  return fmt::format("{} ({})", cause, preemption);
}

Metrics to_metrics(const Totals& totals, const Names& measured) {
  Metrics metrics;
  for (const std::string& name : measured) metrics[name] = std::numeric_limits<double>::quiet_NaN();
  for (const auto& [name, value] : totals.report()) {
    metrics[name] = value.data.dtype() == DType::kInt64
                        ? static_cast<double>(value.data.item<int64_t>())
                        : value.data.item<float>();
  }
  return metrics;
}

}  // namespace cleave
