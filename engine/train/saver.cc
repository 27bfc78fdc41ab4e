#include "engine/train/saver.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/train/trainer_state.h"

namespace cleave {
namespace {

constexpr int kMostProbes = 4;
// Training has diverged once the probe's loss has grown so many times: by itself, and together
// with a step that failed.
constexpr double kMostGrowth = 1e6;
constexpr double kMostGrowthAtFailure = 100;

}  // namespace

double Saver::probe_loss() {
  constexpr double kNone = std::numeric_limits<double>::quiet_NaN();
  const Names& losses = state_->plan.analysis().merging.losses;
  if (!probe_ || losses.empty()) return kNone;
  try {
    double largest = -std::numeric_limits<double>::infinity();
    for (const auto& [name, value] : state_->run(*probe_, losses, false)) {
      const double loss = value.data.item<float>();
      if (!std::isfinite(loss)) return kNone;
      largest = std::max(largest, loss);
    }
    return largest;
  } catch (const Error&) {
    if (!state_->job->is_open()) throw;
    return kNone;  // a bad batch, of which its own step will tell
  }
}

void Saver::note_batch(const Feed& feed) {
  if (behind_ && behind_->has_ended()) settle();
  last_batch_was_bad_ = false;
  if (first_loss_ || probes_tried_ == kMostProbes) return;
  ++probes_tried_;
  probe_ = feed;
  // Otherwise there is no good save to protect until the job has made one.
  if (!state_->options.checkpoint_dir && !state_->has_loaded) return;
  if (const double loss = probe_loss(); std::isfinite(loss)) first_loss_ = loss;
}

void Saver::note_failure(const std::string& error, bool reports) {
  // Only the first is reported, since a full disk would fill the log.
  if (failed_saves_++ > 0) return;
  first_failure_ = error;
  if (reports) state_->session().report(first_failure_ + ". Training goes on");
}

void Saver::settle() {
  try {
    if (const auto save = std::exchange(behind_, nullptr)) save->finish();
  } catch (const Error& error) {
    if (!state_->job->is_open()) throw;
    note_failure(error.what(), true);
  }
}

void Saver::save(const std::filesystem::path& folder, bool periodic) {
  settle();
  const double loss = probe_loss();
  if (!first_loss_ && std::isfinite(loss)) first_loss_ = loss;
  const double growth = last_batch_was_bad_ ? kMostGrowthAtFailure : kMostGrowth;
  if (first_loss_ && (std::isnan(loss) || loss > growth * std::max(std::abs(*first_loss_), 1.0))) {
    fail(
        "cannot save to {}: training has diverged, and the loss of one of its first batches has "
        "gone from {:.4g} to {:.4g}. Any earlier save stands; try a lower learning rate",
        folder.native(), *first_loss_, loss);
  }
  auto save = std::make_unique<remote::Save>(state_->client, folder, state_->source(),
                                             state_->options.keep);
  if (!periodic || !save->is_large()) return save->finish();
  save->go_behind();
  behind_ = std::move(save);
}

void Saver::save_jointly(bool periodic) {
  if (!state_->options.checkpoint_dir) return;
  ++state_->changes;
  const auto task = [&](const PlanClient::Gathered&) {
    save(*state_->options.checkpoint_dir, periodic);
    return std::string();
  };
  state_->client.jointly("a periodic save", Urgency::kPeriodicSave, {}, task, periodic);
}

void Saver::save_periodically() {
  try {
    save_jointly(true);
  } catch (const Error& error) {
    if (!state_->job->is_open()) throw;
    // An idle trainer has pushed meanwhile, and the job will try again.
    if (state_->client.progress().save_due()) return;
    note_failure(error.what(), state_->session().rank() == 0);
  }
}

void Saver::leave() {
  PlanClient& client = state_->client;
  if (!state_->options.checkpoint_dir || !state_->job->is_open() || client.is_waiting_to_return()) {
    client.leave();
    return;
  }
  try {
    settle();
    while (!client.leave_if_saved(failed_saves_ == 0)) save_jointly();
  } catch (...) {
    client.leave();
    throw;
  }
  if (failed_saves_ > 0) {
    fail("{} of the job's periodic saves failed, though none of its steps is lost. The first: {}",
         failed_saves_, first_failure_);
  }
}

void Saver::fail_job(const std::string& cause) {
  PlanClient& client = state_->client;
  Session& session = client.session();
  try {
    if (state_->job->is_open()) state_->try_to_drain();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has left the job.
  }
  // The job goes on without a returning trainer that fails before its first step.
  const bool is_newcomer = client.is_returning() && state_->stats.steps == 0;
  if (state_->options.checkpoint_dir && state_->job->is_open() && !is_newcomer) {
    try {
      client.hold_job(fmt::format("trainer {} failed: {}", session.rank(), cause));
      if (client.progress().unsaved()) {
        save(*state_->options.checkpoint_dir);
        session.report(fmt::format("step {} is saved", client.progress().step()));
      }
    } catch (const Error& error) {
      if (state_->job->is_open()) session.report(error.what());
    }
  }
  state_->job->abort(cause);
}

}  // namespace cleave
