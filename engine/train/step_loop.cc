#include <algorithm>
#include <array>
#include <chrono>
#include <deque>
#include <limits>
#include <utility>

#include "engine/train/data_cursor.h"
#include "engine/train/recent_totals.h"
#include "engine/train/stand_ins.h"
#include "framework/runtime/interrupt.h"
#include "framework/runtime/trace.h"
#include "rpc/client/remote_state.h"

namespace cleave {
namespace {

using Clock = std::chrono::steady_clock;
using Positions = std::vector<wire::Position>;

constexpr int64_t kEndless = int64_t{1} << 60;  // epochs

Seconds seconds_since(Clock::time_point start) {
  return std::chrono::duration<Seconds>(Clock::now() - start).count();
}

// One call of train. A batch's gradients travel with the next batch's ids, and the batch after
// that is read and prepared while the pservers work.
class StepLoop {
 public:
  StepLoop(TrainerState& state, BatchSource& batches, const TrainOptions& options,
           const std::atomic<bool>& stop_requested)
      : state_(&state),
        client_(&state.client),
        options_(&options),
        stop_requested_(&stop_requested),
        max_steps_(options.max_steps.value_or(std::numeric_limits<int64_t>::max())),
        totals_(state.plan.analysis(), state.measured_in_steps),
        first_(client_->progress()),
        cursor_(DataCursor::open(state, batches, options)),
        // Only a callback hears of the loss and the metrics.
        stand_ins_(state, *cursor_, options.on_event ? totals_.needs() : Names()) {
    choose_group();
  }

  TrainResult run() {
    check_epochs();
    client_->regroup_if_due();
    if (steps() < max_steps_ && (options_->until_epoch || epochs_ > 0)) cursor_->recognize();
    if (const std::optional<int64_t> done = cursor_->passes_in_run();
        done && !options_->until_epoch) {
      epochs_ = state_->replay.passes_left(cursor_->position().source(), epochs_, *done);
    }
    if (const std::optional<int64_t> last = state_->way_back.last_epoch()) {
      epochs_ = *last - cursor_->epoch();
    } else if (stand_ins_.goal() != 0 && state_->options.mode == Mode::kSync) {
      const int64_t own = cursor_->epoch() + std::min(epochs_, kEndless);
      remote::note_last_epoch(*client_, options_->until_epoch.value_or(own));
    }
    Ending ending;
    while (has_passes_left() && !ending.stop && steps() < max_steps_) {
      ending = run_round();
      if (!ending.complete && !ending.again) break;
    }
    const TrainResult result{steps() - first_.step(), samples(), seconds_since(started_),
                             has_passes_left()};
    // A save in a pass's last step does not know that the pass is complete.
    const wire::Progress& progress = client_->progress();
    if (passes_ > 0 || (rounds_ > 0 && progress.unsaved()) || progress.saved_step() != steps()) {
      state_->saver.save_jointly();
    }
    if (!ending.halt.empty()) throw Error(ending.halt);
    return result;
  }

 private:
  struct Slot {
    ReplicaGroup::Batch batch;
    Positions after;
    std::exception_ptr error;             // thrown when its turn comes
    std::optional<int64_t> pulled_after;  // that many changes
    int64_t pulled_at = 0;
  };
  struct Push {
    int64_t samples;
    int64_t pulled_at;
    int64_t number;  // in the pass, from 1
    BatchPart shown;
    Positions after;  // of the parts that it has
  };
  // What all trainers agree on at the end of a round.
  struct Ending {
    bool complete = true;
    bool again = false;
    bool stop = false;
    bool reports = false;  // it is time for a stream's next event
    std::string halt;
  };

  [[nodiscard]] int64_t steps() const { return client_->progress().step(); }
  [[nodiscard]] int64_t samples() const { return client_->progress().samples() - first_.samples(); }
  [[nodiscard]] int64_t unanswered() const { return (queued_ ? 1 : 0) + (sent_ ? 1 : 0); }
  [[nodiscard]] int64_t next_step() const { return steps() + unanswered(); }

  [[nodiscard]] bool is_time_to_report() const {
    return options_->on_event && seconds_since(reported_) >= options_->report_seconds;
  }

  [[nodiscard]] bool has_passes_left() const {
    return options_->until_epoch ? cursor_->epoch() < *options_->until_epoch : passes_ < epochs_;
  }

  // `N - trainer.epoch()` counts the passes over the data before this.
  void check_epochs() {
    const int64_t told = std::exchange(state_->told_epoch, 0);
    if (!options_->until_epoch && options_->epochs == 0 && told > cursor_->epoch()) {
      fail(
          "epochs is 0, but the {} passes that `epoch` counted were over other data: use "
          "until_epoch, which counts the passes over this data",
          told);
    }
  }

  void choose_group() {
    ReplicaGroup* group = &stand_ins_.group();
    if (std::exchange(group_, group) != group) slots_ = {};
    group_->overlaps = state_->options.overlap;
  }

  Ending run_round() {
    state_->replay.note_step(false);
    ++rounds_;
    exhausted_ = told_to_stop_ = false;
    ahead_.clear();
    positions_.clear();
    is_cut_short_ = !stand_ins_.are_dealt();
    if (is_cut_short_) return end_round();
    cursor_->begin_round();
    choose_group();
    positions_ = cursor_->positions();
    try {
      take_steps();
    } catch (const Regrouped& regrouped) {
      end_interrupted_step(regrouped.was_applied);
    }
    return end_round();
  }

  void take_steps() {
    try {
      while (take_step()) poll_();
      settle();
    } catch (const Regrouped&) {
      throw;
    } catch (...) {
      // What was computed before the error still counts.
      try {
        if (state_->job->is_open()) settle();
      } catch (const Regrouped&) {  // NOLINT(bugprone-empty-catch): the error matters more.
      }
      throw;
    }
  }

  // The coordinator knows where the next round begins.
  void end_interrupted_step(bool was_applied) {
    is_cut_short_ = true;
    positions_.clear();
    has_counted_next_ = !was_applied && (sent_ || queued_);
    queued_.reset();
    pulling_ = nullptr;
    group_->drop_queued();
    if (!was_applied) return sent_.reset();
    receive();
    follow_step();
  }

  std::vector<BatchPart> read() {
    const Span span("read", &state_->times.input);
    return cursor_->next_parts();
  }

  // A source that cannot be resumed is read no further than max_steps needs.
  void read_ahead(int64_t first_step) {
    while (!exhausted_ && ahead_.size() < slots_.size() &&
           (ahead_.empty() || !ahead_.back()->error)) {
      const int64_t step = first_step + std::ssize(ahead_);
      if (cursor_->is_iterable() && step >= max_steps_) return;
      Slot& slot = ahead_.empty() || ahead_.front() != slots_.data() ? slots_[0] : slots_[1];
      slot.error = nullptr;
      slot.pulled_after.reset();
      try {
        std::vector<BatchPart> parts = read();
        exhausted_ = parts.empty();
        if (exhausted_) return;
        slot.batch.step = step;
        group_->prepare(slot.batch, std::move(parts));
        // With overlap, or for a first batch, the pull itself follows at once.
        if (!ahead_.empty() && !queued_) group_->announce(slot.batch);
      } catch (...) {
        slot.error = std::current_exception();
      }
      slot.after = cursor_->positions();
      ahead_.push_back(&slot);
    }
  }

  // Sends the queued push, if any, and pulls for that one of the batches ahead, if it is good.
  void send(size_t place) {
    Slot* slot = place < ahead_.size() && !ahead_[place]->error ? ahead_[place] : nullptr;
    if (slot == nullptr && !queued_) return;
    const ExchangeOptions options{.samples = queued_ ? queued_->samples : 0,
                                  .stop = *stop_requested_,
                                  .report = is_time_to_report() && !cursor_->is_stream(),
                                  .positions = queued_ ? std::move(queued_->after) : Positions()};
    slot != nullptr ? group_->begin_pull(slot->batch, options) : group_->flush(flusher(), options);
    if (slot != nullptr) slot->pulled_after = state_->changes;
    pulling_ = slot;
    sent_ = std::exchange(queued_, std::nullopt);
  }

  // Any batch that has scopes will do, since the flush block reads none of their values.
  ReplicaGroup::Batch& flusher() {
    return (slots_[0].batch.scopes.empty() ? slots_[1] : slots_[0]).batch;
  }

  void receive() {
    group_->await_replies();
    if (Slot* slot = std::exchange(pulling_, nullptr)) slot->pulled_at = steps();
    if (const std::optional<Push> push = std::exchange(sent_, std::nullopt)) {
      state_->note_push(push->pulled_at);
      told_to_stop_ |= client_->last_step().stop();
      report_due_ |= client_->last_step().report();
      is_cut_short_ |= !client_->last_step().returning().empty();
      if (!client_->last_step().overflow().empty()) {
        skip_or_throw(group_->overflow_of(push->shown.feed.value(), push->shown.origins),
                      push->number);
      }
    }
  }

  void skip_or_throw(const BadBatch& bad, int64_t number) {
    state_->saver.note_bad_batch();
    if (state_->options.skip_non_finite) {
      ++state_->stats.skipped_batches;
      return;
    }
    // With overlap, the next batch's push would carry a position beyond this batch.
    if (std::exchange(queued_, std::nullopt)) group_->drop_queued();
    throw BadBatch(fmt::format("batch {} of the pass, {}", number, bad.what()), bad.step(),
                   bad.batch());
  }

  void settle() {
    receive();
    send(ahead_.size());
    receive();
  }

  [[nodiscard]] bool must_end() {
    if (next_step() >= max_steps_) settle();
    const bool alone = state_->session().trainers() == 1;
    is_cut_short_ |= !stand_ins_.are_dealt();
    return is_cut_short_ || steps() >= max_steps_ || told_to_stop_ || (alone && *stop_requested_) ||
           !state_->halt().empty();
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
    state_->saver.note_batch(slot.batch.feed());
    const bool overlap = state_->options.overlap;
    slot.batch.step = next_step();
    if (overlap) send(1);
    if (!compute(slot)) return true;
    ahead_.pop_front();
    if (!overlap) send(0);
    // Before any reply, so that the order below changes no batch's random numbers.
    const int64_t first_step = next_step();
    if (pservers_fill_cores_) receive();
    read_ahead(first_step);
    receive();
    follow_step();
    return true;
  }

  void follow_step() {
    if (client_->progress().save_due()) {
      settle();
      state_->saver.save_periodically();
    }
    if (report_due_ && options_->on_event) {
      settle();
      tell(Event::kProgress, totals_);
    }
  }

  // False if the batches ahead are to be read again.
  bool compute(Slot& slot) {
    ReplicaGroup::Batch& batch = slot.batch;
    try {
      group_->compute(batch);
      queued_ = {batch.samples, slot.pulled_at, slot.after[batch.shown].batch(),
                 batch.parts[batch.shown]};
      for (size_t part = 0; part < batch.parts.size(); ++part) {
        if (batch.parts[part].feed) queued_->after.push_back(slot.after[part]);
      }
      if (options_->on_event && !std::exchange(has_counted_next_, false)) batch.add_to(totals_);
    } catch (const BadBatch& bad) {
      skip_or_throw(bad, slot.after[batch.shown].batch());
      if (batch.parts.size() > 1) {
        // Only that trainer goes on to its next batch.
        positions_[batch.shown] = slot.after[batch.shown];
        cursor_->go_back(positions_);
        ahead_.clear();
        exhausted_ = false;
        return false;
      }
    }
    positions_ = slot.after;
    return true;
  }

  void tell(Event::Kind kind, const Totals& totals) {
    report_due_ = false;
    reported_ = Clock::now();
    reported_step_ = steps();
    const int64_t epoch = cursor_->epoch() - (kind == Event::kEpochEnd ? 1 : 0);
    const Event event{kind,
                      steps(),
                      epoch,
                      samples(),
                      seconds_since(started_),
                      to_metrics(totals, state_->measured_in_steps)};
    state_->inside_pass = kind == Event::kProgress && !cursor_->is_stream();
    client_->set_goal(0);  // a step of the callback's own has no stand-in
    options_->on_event(event);
    client_->set_goal(stand_ins_.goal());
    state_->inside_pass = false;
  }

  PlanClient::Gathered barrier_at_end(bool finished) {
    for (wire::Position& position : positions_) position.set_finished(finished);
    while (true) {
      // A stop that no step has carried yet still has one to take, as in an undisturbed run.
      const bool stops = told_to_stop_ || (*stop_requested_ && !is_cut_short_);
      const bool reports = is_time_to_report() && steps() > reported_step_;
      std::vector<Value> own{
          Tensor::of<int64_t>({3}, {finished ? 1 : 0, stops ? 1 : 0, reports ? 1 : 0}),
          Tensor::of_bytes(state_->halt())};
      std::ranges::move(totals_.pack(), std::back_inserter(own));
      client_->set_positions(positions_);
      // This trainer takes no more steps, which would carry its stop to the others.
      const auto pass_stop_on = [this, told = false]() mutable {
        if (*stop_requested_ && !is_cut_short_ && !std::exchange(told, true))
          client_->stop_others();
      };
      auto gathered = client_->barrier("train", Urgency::kEndOfPass, std::move(own), pass_stop_on);
      if (!gathered.empty()) return gathered;
      if (options_->on_event) tell(Event::kProgress, totals_);
    }
  }

  Ending end_round() {
    const PlanClient::Gathered gathered =
        barrier_at_end(exhausted_ && ahead_.empty() && !positions_.empty());
    const wire::Progress progress = client_->last_meeting();
    Ending ending{.again = progress.dealt_again()};
    for (const auto& [rank, values] : gathered) {
      check_value(values.at(0), dense({3}, DType::kInt64));
      ending.complete &= values[0].data.read<int64_t>()[0] != 0 && !ending.again;
      ending.stop |= values[0].data.read<int64_t>()[1] != 0;
      ending.reports |= values[0].data.read<int64_t>()[2] != 0;
      if (ending.halt.empty()) ending.halt = values.at(1).data.as_bytes_view();
    }
    if (ending.halt.empty()) ending.halt = client_->progress().halt();
    if (ending.complete && cursor_->is_iterable() && !progress.lost().empty()) {
      ending.complete = false;
      ending.halt = fmt::format(
          "trainer {} is dead, and the rest of its batches were not trained on. The others would "
          "take over a dataset's",
          progress.lost(0));
    }
    ending.stop |= !ending.halt.empty();
    ending.again |= stand_ins_.goal() != 0 && !ending.complete;
    stand_ins_.note_meeting(gathered, ending.again && !ending.stop && steps() < max_steps_);
    if (cursor_->is_stream()) end_round_of_stream(gathered, ending);
    if (!ending.complete || cursor_->is_stream()) return ending;
    ++passes_;
    cursor_->complete_pass();
    totals_.clear();
    for (const auto& [rank, values] : gathered) totals_.add_packed(std::span(values).subspan(2));
    if (options_->on_event && ending.halt.empty()) tell(Event::kEpochEnd, totals_);
    totals_.clear();
    // A callback's stop needs no further step where no other trainer has to hear of it.
    ending.stop |= *stop_requested_ && state_->session().trainers() == 1;
    return ending;
  }

  // A stream's events come here, where every trainer is present with its part of the metrics.
  void end_round_of_stream(const PlanClient::Gathered& gathered, const Ending& ending) {
    std::vector<int> ranks;
    std::vector<std::span<const Value>> packs;
    for (const auto& [rank, values] : gathered) {
      ranks.push_back(rank);
      packs.push_back(std::span(values).subspan(2));
    }
    cursor_->note_readers(ranks);
    totals_.clear();
    if (options_->on_event) recent_.add(packs);
    if (!ending.halt.empty()) return;
    const bool is_last = ending.stop || !ending.complete || steps() >= max_steps_;
    const bool reports = ending.reports || (is_last && steps() > reported_step_);
    if (client_->progress().save_due()) state_->saver.save_periodically();
    if (reports && options_->on_event) tell(Event::kProgress, recent_.sum());
  }

  TrainerState* state_;
  PlanClient* client_;
  const TrainOptions* options_;
  const std::atomic<bool>* stop_requested_;
  int64_t max_steps_;
  Totals totals_;
  RecentTotals recent_{totals_, options_->window};
  wire::Progress first_;  // before any request, whose reply would hold async peers' first steps
  int64_t reported_step_ = first_.step();
  std::unique_ptr<DataCursor> cursor_;
  StandIns stand_ins_;
  Positions positions_;  // after the last batch that was computed
  int64_t epochs_ = options_->epochs;
  int64_t passes_ = 0;
  int64_t rounds_ = 0;
  ReplicaGroup* group_ = nullptr;
  Clock::time_point started_ = Clock::now();
  Clock::time_point reported_ = started_;
  InterruptPoll poll_;
  // Work beside them would hold one up, and all would then wait for that one.
  bool pservers_fill_cores_ = state_->session().is_embedded() &&
                              state_->session().pservers() >= state_->job->default_threads();

  std::array<Slot, 2> slots_;
  std::deque<Slot*> ahead_;
  bool exhausted_ = false;
  std::optional<Push> queued_;
  std::optional<Push> sent_;
  Slot* pulling_ = nullptr;
  bool told_to_stop_ = false;
  bool is_cut_short_ = false;  // the round, since the trainers must meet
  bool report_due_ = false;
  bool has_counted_next_ = false;  // in the metrics, before its step was interrupted
};

}  // namespace

TrainResult run_training(TrainerState& state, BatchSource& batches, const TrainOptions& options,
                         const std::atomic<bool>& stop_requested) {
  return StepLoop(state, batches, options, stop_requested).run();
}

}  // namespace cleave
