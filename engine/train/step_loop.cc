#include "engine/train/step_loop.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <deque>
#include <limits>
#include <thread>
#include <utility>

#include "framework/runtime/interrupt.h"
#include "framework/runtime/trace.h"
#include "rpc/protocol/remote_state.h"

namespace cleave {
namespace {

using Clock = std::chrono::steady_clock;

Seconds seconds_since(Clock::time_point start) {
  return std::chrono::duration<Seconds>(Clock::now() - start).count();
}

// Checks for an interrupt no more often than a wait does, since a check may be slow.
class InterruptPoll {
 public:
  void operator()() {
    if (seconds_since(checked_) < kTick) return;
    checked_ = Clock::now();
    check_interrupt();
  }

 private:
  Clock::time_point checked_ = Clock::now();
};

// One call of train. A batch's gradients travel with the next batch's ids, and the batch after
// that is read and prepared while the pservers work.
class StepLoop {
 public:
  StepLoop(TrainerState& state, BatchSource& batches, const TrainOptions& options,
           const std::atomic<bool>& stop_requested)
      : state_(&state),
        client_(&state.client),
        batches_(&batches),
        options_(&options),
        stop_requested_(&stop_requested),
        max_steps_(options.max_steps.value_or(std::numeric_limits<int64_t>::max())),
        totals_(state.plan.analysis(), state.measured),
        first_(client_->progress()),
        position_(find_position(state, batches.identity())) {
    if (!state.training_crew) {
      state.training_crew = state.make_crew(totals_.needs(), true, state.options.replicas);
    }
    crew_ = state.training_crew.get();
  }

  TrainResult run() {
    Ending ending;
    int64_t passes = 0;
    while (passes < options_->epochs && !ending.stop && steps() < max_steps_) {
      ending = run_pass();
      if (!ending.complete) break;
      ++passes;
    }
    const TrainResult result{steps() - first_.step(), samples(), seconds_since(started_),
                             passes < options_->epochs};
    // A save in a pass's last step does not know that the pass is complete.
    if (passes > 0 || client_->progress().saved_step() != steps()) state_->save_periodically();
    if (!ending.halt.empty()) throw Error(ending.halt);
    return result;
  }

 private:
  struct Slot {
    Crew::Batch batch;
    int64_t number = 0;
    std::exception_ptr error;             // thrown when its turn comes
    std::optional<int64_t> pulled_after;  // that many changes
    int64_t pulled_at = 0;
  };
  struct Push {
    int64_t samples;
    int64_t pulled_at;
  };
  // What all trainers agree on at the end of a pass.
  struct Ending {
    bool complete = true;
    bool stop = false;
    std::string halt;
  };

  [[nodiscard]] int64_t steps() const { return client_->progress().step(); }
  [[nodiscard]] int64_t samples() const { return client_->progress().samples() - first_.samples(); }
  [[nodiscard]] int64_t unanswered() const { return (queued_ ? 1 : 0) + (sent_ ? 1 : 0); }
  [[nodiscard]] int64_t next_step() const { return steps() + unanswered(); }

  Ending run_pass() {
    if (position_.source.empty()) position_.batch = 0;
    next_number_ = position_.batch;
    exhausted_ = told_to_stop_ = false;
    ahead_.clear();
    totals_.clear();
    batches_->start({position_.epoch, position_.rank, position_.world_size, position_.batch});
    try {
      while (take_step()) poll_();
      settle();
    } catch (...) {
      // What was computed before the error still counts.
      if (state_->job->is_open()) settle();
      throw;
    }
    return end_pass();
  }

  std::optional<Feed> read() {
    const Span span("read", &state_->times.input);
    return batches_->next();
  }

  // A source that cannot be resumed is read no further than max_steps needs.
  void read_ahead(int64_t first_step) {
    while (!exhausted_ && ahead_.size() < slots_.size() &&
           (ahead_.empty() || !ahead_.back()->error)) {
      const int64_t step = first_step + std::ssize(ahead_);
      if (position_.source.empty() && step >= max_steps_) return;
      Slot& slot = ahead_.empty() || ahead_.front() != slots_.data() ? slots_[0] : slots_[1];
      slot.error = nullptr;
      slot.pulled_after.reset();
      try {
        std::optional<Feed> feed = read();
        exhausted_ = !feed;
        if (!feed) return;
        slot.batch.step = step;
        crew_->prepare(slot.batch, std::move(*feed));
      } catch (...) {
        slot.error = std::current_exception();
      }
      slot.number = next_number_++;
      ahead_.push_back(&slot);
    }
  }

  // Sends the queued push, if any, and pulls for that one of the batches ahead, if it is good.
  void send(size_t place) {
    Slot* slot = place < ahead_.size() && !ahead_[place]->error ? ahead_[place] : nullptr;
    if (slot == nullptr && !queued_) return;
    const ExchangeOptions options{
        .samples = queued_ ? queued_->samples : 0,
        .stop = *stop_requested_,
        .report = options_->on_event && seconds_since(reported_) >= options_->report_seconds};
    if (queued_) client_->set_position(position_);
    slot != nullptr ? crew_->begin_pull(slot->batch, options) : crew_->flush(flusher(), options);
    if (slot != nullptr) slot->pulled_after = state_->changes;
    pulling_ = slot;
    sent_ = std::exchange(queued_, std::nullopt);
  }

  // Any batch that has scopes will do, since the flush block reads none of their values.
  Crew::Batch& flusher() { return (slots_[0].batch.scopes.empty() ? slots_[1] : slots_[0]).batch; }

  void receive() {
    crew_->await_replies();
    if (Slot* slot = std::exchange(pulling_, nullptr)) slot->pulled_at = steps();
    if (const std::optional<Push> push = std::exchange(sent_, std::nullopt)) {
      state_->note_push(push->pulled_at);
      told_to_stop_ |= client_->last_step().stop();
      report_due_ |= client_->last_step().report();
    }
  }

  void settle() {
    receive();
    send(ahead_.size());
    receive();
  }

  [[nodiscard]] bool must_end() {
    if (next_step() >= max_steps_) settle();
    const bool alone = state_->session().trainers() == 1;
    return steps() >= max_steps_ || told_to_stop_ || (alone && *stop_requested_) ||
           !client_->progress().halt().empty();
  }

  // False at the end of this trainer's part of the pass.
  bool take_step() {
    if (must_end()) return false;
    if (ahead_.empty()) read_ahead(next_step());
    if (ahead_.empty()) return false;
    Slot& slot = *ahead_.front();
    if (slot.error) std::rethrow_exception(slot.error);
    if (slot.pulled_after != state_->changes) {
      send(0);
      read_ahead(next_step());
      receive();
      return true;
    }
    const bool overlap = state_->options.overlap;
    slot.batch.step = next_step();
    if (overlap) send(1);
    compute(slot);
    ahead_.pop_front();
    if (!overlap) send(0);
    // Before any reply, so that the order below changes no batch's random numbers.
    const int64_t first_step = next_step();
    if (pservers_fill_cores_) receive();
    read_ahead(first_step);
    receive();
    if (state_->is_save_due()) {
      settle();
      state_->save_periodically();
    }
    if (report_due_ && options_->on_event) {
      settle();
      tell(Event::kProgress, totals_);
    }
    return true;
  }

  void compute(Slot& slot) {
    const bool measures = static_cast<bool>(options_->on_event);
    try {
      crew_->compute(slot.batch, measures);
      queued_ = {slot.batch.samples, slot.pulled_at};
      for (int replica = 0; measures && replica < crew_->replicas(); ++replica) {
        totals_.add(slot.batch.scopes[replica], slot.batch.samples_of[replica]);
      }
    } catch (const BadBatch& bad) {
      if (!state_->options.skip_non_finite) {
        throw BadBatch(fmt::format("batch {} of the pass, {}", slot.number + 1, bad.what()),
                       bad.step(), bad.batch());
      }
      ++state_->stats.skipped_batches;
    }
    position_.batch = slot.number + 1;
  }

  void tell(Event::Kind kind, const Totals& totals) {
    report_due_ = false;
    reported_ = Clock::now();
    const int64_t epoch = position_.epoch - (kind == Event::kEpochEnd ? 1 : 0);
    const Event event{kind,
                      steps(),
                      epoch,
                      samples(),
                      seconds_since(started_),
                      to_metrics(totals, state_->measured)};
    state_->inside_pass = kind == Event::kProgress;
    options_->on_event(event);
    state_->inside_pass = false;
  }

  Ending end_pass() {
    const int64_t finished = exhausted_ && ahead_.empty() ? 1 : 0;
    const int64_t stop = *stop_requested_ ? 1 : 0;
    std::vector<Value> own{Tensor::of<int64_t>({2}, {finished, stop}),
                           Tensor::of_bytes(client_->progress().halt())};
    std::ranges::move(totals_.pack(), std::back_inserter(own));
    client_->set_position(position_);
    Ending ending;
    totals_.clear();
    // This trainer takes no more steps, which would carry its stop to the others.
    const auto pass_stop_on = [this, told = false]() mutable {
      if (*stop_requested_ && !std::exchange(told, true)) client_->stop_others();
    };
    for (const auto& [rank, values] :
         client_->meet("train", Urgency::kEndOfPass, std::move(own), false, pass_stop_on)) {
      check_value(values.at(0), dense({2}, DType::kInt64));
      ending.complete &= values[0].data.read<int64_t>()[0] != 0;
      ending.stop |= values[0].data.read<int64_t>()[1] != 0;
      if (ending.halt.empty()) ending.halt = values.at(1).data.as_bytes_view();
      totals_.add_packed(std::span(values).subspan(2));
    }
    ending.stop |= !ending.halt.empty();
    if (!ending.complete) return ending;
    ++position_.epoch;
    position_.batch = 0;
    client_->set_position(position_);
    if (options_->on_event) tell(Event::kEpochEnd, totals_);
    // A callback's stop needs no further step where no other trainer has to hear of it.
    ending.stop |= *stop_requested_ && state_->session().trainers() == 1;
    return ending;
  }

  TrainerState* state_;
  PlanClient* client_;
  BatchSource* batches_;
  const TrainOptions* options_;
  const std::atomic<bool>* stop_requested_;
  int64_t max_steps_;
  Totals totals_;
  wire::Progress first_;  // before any request, whose reply would hold async peers' first steps
  DataPosition position_;
  Crew* crew_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point reported_ = started_;
  InterruptPoll poll_;
  // Work beside them would hold one up, and all would then wait for that one.
  bool pservers_fill_cores_ =
      state_->session().is_embedded() &&
      std::cmp_greater_equal(state_->session().pservers(), std::thread::hardware_concurrency());

  std::array<Slot, 2> slots_;
  std::deque<Slot*> ahead_;
  int64_t next_number_ = 0;
  bool exhausted_ = false;
  std::optional<Push> queued_;
  std::optional<Push> sent_;
  Slot* pulling_ = nullptr;
  bool told_to_stop_ = false;
  bool report_due_ = false;
};

}  // namespace

DataPosition find_position(TrainerState& state, const std::optional<std::string>& identity) {
  const std::vector<DataPosition> all = remote::positions(state.client);
  DataPosition own{.source = identity.value_or(all.empty() ? "" : all.back().source),
                   .rank = state.session().rank(),
                   .world_size = state.session().trainers()};
  std::optional<int64_t> least_epoch;
  for (const DataPosition& saved : all) {
    if (saved.source != own.source) continue;
    if (saved.rank == own.rank && saved.world_size == own.world_size) return saved;
    least_epoch = std::min(saved.epoch, least_epoch.value_or(saved.epoch));
  }
  // Another number of trainers shards the data otherwise, so the pass starts again.
  own.epoch = least_epoch.value_or(0);
  return own;
}

TrainResult run_training(TrainerState& state, BatchSource& batches, const TrainOptions& options,
                         const std::atomic<bool>& stop_requested) {
  return StepLoop(state, batches, options, stop_requested).run();
}

Metrics run_evaluation(TrainerState& state, BatchSource& batches) {
  Totals totals(state.plan.analysis(), state.measured);
  if (!state.evaluation_crew) {
    state.evaluation_crew = state.make_crew(totals.needs(), false, state.options.replicas);
  }
  Crew& crew = *state.evaluation_crew;
  ++state.changes;
  const auto started = state.client.meet("evaluate", state.urgency(Urgency::kEvaluation));
  const int64_t earlier_losses = state.client.progress().losses();
  std::exception_ptr error;
  std::string cause;
  try {
    InterruptPoll poll;
    batches.start({.rank = state.session().rank(), .world_size = state.session().trainers()});
    while (std::optional<Feed> feed = batches.next()) {
      crew.run(std::move(*feed));
      for (int replica = 0; replica < crew.replicas(); ++replica) {
        totals.add(crew.batch().scopes[replica], crew.batch().samples_of[replica]);
      }
      poll();
    }
  } catch (const Error& thrown) {
    if (!state.job->is_open()) throw;
    // The others must not take the rest for the whole.
    error = std::current_exception();
    cause = thrown.what();
  }
  std::vector<Value> own = totals.pack();
  own.emplace_back(Tensor::of_bytes(cause));
  const auto gathered = state.client.meet("evaluate", Urgency::kConclusion, std::move(own));
  if (error) std::rethrow_exception(error);
  // An async job has said that it goes on without a dead trainer and its data.
  int64_t excused = state.client.progress().losses() - earlier_losses;
  for (const auto& [rank, nothing] : started) {
    if (!gathered.contains(rank) && excused-- <= 0)
      fail("trainer {} gave up in the middle of evaluate", rank);
  }
  totals.clear();
  for (const auto& [rank, values] : gathered) {
    const std::string_view failure = values.at(values.size() - 1).data.as_bytes_view();
    if (!failure.empty()) fail("trainer {} could not evaluate: {}", rank, failure);
    totals.add_packed(std::span(values).first(values.size() - 1));
  }
  return to_metrics(totals, state.measured);
}

}  // namespace cleave
