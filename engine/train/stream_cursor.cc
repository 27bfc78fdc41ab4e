#include "engine/train/stream_cursor.h"

#include <algorithm>
#include <utility>

#include "rpc/client/remote_state.h"
#include "rpc/wire/marks.h"

namespace cleave {
namespace {

// A trainer that has sat a round out takes up new data after at most this time.
constexpr Seconds kLongestRound = 0.25;
constexpr size_t kMarksThatEndARound = 1000;

}  // namespace

StreamCursor::StreamCursor(TrainerState& state, BatchSource& batches, const TrainOptions& options)
    : DataCursor(batches),
      client_(&state.client),
      round_time_(options.on_event ? std::min(kLongestRound, options.report_seconds)
                                   : kLongestRound) {
  if (options.epochs != 1 || options.until_epoch || options.restart_pass) {
    fail("a stream has no passes, so it takes no epochs, until_epoch or restart_pass");
  }
  if (options.window < 1) fail("window must be 1 or more, not {}", options.window);
  position_.set_source(batches.identity());
  position_.set_stream(batches.stream_name());
  position_.set_deal(1);  // the coordinator ignores a position without one
}

void StreamCursor::note_readers(const std::vector<int>& ranks) {
  has_new_readers_ |= std::exchange(readers_, ranks) != ranks;
}

void StreamCursor::begin_round() {
  moved_.clear();
  position_.clear_marks();
  first_batch_at_.reset();
  if (!std::exchange(has_new_readers_, false)) return;
  // Every push was answered before the last round ended, so the marks tell all that was applied.
  std::optional<Marks> marks = remote::read_marks(*client_, position_.stream());
  const Session& session = client_->session();
  const auto place = std::ranges::find(readers_, session.rank()) - readers_.begin();
  if (!marks && place == 0) {
    session.report(fmt::format("the job has followed another stream, so {} starts at its beginning",
                               position_.stream()));
  }
  batches_->start({.rank = static_cast<int>(place),
                   .world_size = static_cast<int>(readers_.size()),
                   .marks = std::move(marks).value_or(Marks())});
}

std::optional<Feed> StreamCursor::next() {
  if (readers_.empty() || moved_.size() >= kMarksThatEndARound ||
      (first_batch_at_ && Clock::now() - *first_batch_at_ >= round_time_)) {
    return std::nullopt;
  }
  std::optional<Feed> feed = batches_->next();
  if (!feed) return feed;
  if (!first_batch_at_) first_batch_at_ = Clock::now();
  for (const auto& [part, mark] : batches_->moved_marks()) moved_[part] = mark;
  position_.clear_marks();
  add_marks(moved_, position_);
  position_.set_batch(position_.batch() + 1);
  return feed;
}

}  // namespace cleave
