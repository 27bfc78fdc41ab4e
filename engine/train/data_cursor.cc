#include "engine/train/data_cursor.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "engine/train/stream_cursor.h"
#include "framework/base/hash.h"
#include "framework/runtime/interrupt.h"
#include "rpc/client/remote_state.h"

namespace cleave {
namespace {

constexpr const char* kStartsOther =
    "the checkpoint is in the middle of a pass over other data, or over this data with other "
    "options. This data starts at its beginning";

constexpr const char* kGoOnWithOthers = "start as earlier ones did, but go on otherwise";

// A source with an identity, which pserver 0 deals out.
class DatasetCursor final : public DataCursor {
 public:
  DatasetCursor(TrainerState& state, BatchSource& batches, const std::string& identity,
                bool restart)
      : DataCursor(batches),
        client_(&state.client),
        restart_(restart),
        has_stand_ins_(batches.can_fork() && state.can_stand_in()) {
    readers_.try_emplace(state.session().rank(), batches, has_stand_ins_);
    cut_.set_batch_size(batches.batching().batch_size);
    cut_.set_even_end(batches.batching().even_end);
    wire::Pass pass = remote::open_pass(*client_, identity);
    const bool follows_interrupted = pass.follows_interrupted();
    if (!pass.known() && state.has_loaded) {
      pass = remote::open_pass(*client_, identity, batches.former_identity(), cut_);
    }
    if (!pass.known() && follows_interrupted) state.session().report(kStartsOther);
    position_.set_source(identity);
    position_.set_epoch(pass.epoch());
    earlier_ = pass.earlier();
    position_.set_trainer(state.session().rank());
  }

  void begin_round() override {
    dealt_ = remote::deal(*client_, position_.source(), cut_, std::exchange(restart_, false));
    if (dealt_.deals().empty()) fail("the reply has no deal");
    position_ = share_of(static_cast<int>(position_.trainer()));
    std::vector<wire::Position> positions{position_};
    for (const int rank : others_) {
      if (wire::Position share = share_of(rank); share.deal() != 0) positions.push_back(share);
    }
    std::erase_if(readers_, [&](const auto& reader) {
      return std::ranges::count(positions, reader.first, &wire::Position::trainer) == 0;
    });
    go_back(positions);
  }

  std::vector<BatchPart> next_parts() override {
    std::vector<BatchPart> parts;
    parts.reserve(reading_.size());
    for (ShareReader* reader : reading_) parts.push_back(reader->next());
    position_.set_batch(reading_[0]->position().batch());
    if (std::ranges::none_of(parts, [](const BatchPart& part) { return part.feed.has_value(); }))
      parts.clear();
    return parts;
  }

  void complete_pass() override { position_.set_epoch(epoch() + 1); }

  [[nodiscard]] std::vector<wire::Position> positions() const override {
    std::vector<wire::Position> positions{position_};
    for (size_t i = 1; i < reading_.size(); ++i) positions.push_back(reading_[i]->position());
    return positions;
  }

  [[nodiscard]] bool has_stand_ins() const override { return has_stand_ins_; }
  void stand_in_for(std::vector<int> ranks) override { others_ = std::move(ranks); }

  void go_back(const std::vector<wire::Position>& positions) override {
    position_ = positions[0];
    reading_.clear();
    for (const wire::Position& position : positions)
      reading_.emplace_back(&reader_of(position))->seek(dealt_, position);
  }

  BatchPart read_again(const wire::Position& after) override {
    wire::Position before = after;
    before.set_batch(after.batch() - 1);
    const wire::Pass dealt = remote::deal(*client_, position_.source(), cut_, false);
    if (dealt.deals().empty() || dealt.deals().rbegin()->id() != after.deal()) return {};
    // In async mode, a reader that is in use may be in the middle of a round.
    std::optional<ShareReader> spare;
    ShareReader* reader = &reader_of(before);
    if (std::ranges::count(reading_, reader) > 0) reader = &spare.emplace(batches_->fork());
    reader->seek(dealt, before);
    return reader->next();
  }

 private:
  [[nodiscard]] wire::Position share_of(int rank) const {
    const wire::Deal& deal = *dealt_.deals().rbegin();
    const auto own = std::ranges::find_if(deal.shares(), [&](const wire::Position& share) {
      return std::cmp_equal(share.trainer(), rank) && !share.finished();
    });
    wire::Position position;
    position.set_source(position_.source());
    position.set_epoch(dealt_.epoch());
    position.set_trainer(rank);
    if (own == deal.shares().end()) return position;
    position.set_deal(deal.id());
    position.set_share(own - deal.shares().begin());
    position.set_batch(own->batch());
    return position;
  }

  ShareReader& reader_of(const wire::Position& position) {
    const auto rank = static_cast<int>(position.trainer());
    if (!readers_.contains(rank)) readers_.try_emplace(rank, batches_->fork());
    return readers_.at(rank);
  }

  PlanClient* client_;
  bool restart_;
  bool has_stand_ins_;
  wire::Deal cut_;
  wire::Pass dealt_;
  std::vector<int> others_;
  std::map<int, ShareReader> readers_;  // by trainer
  std::vector<ShareReader*> reading_;   // in this round
};

// Never 0. The elements of an array on a GPU are left out, since they would have to be fetched.
uint64_t hash_of(const std::optional<Feed>& feed) {
  uint64_t hash = 0;
  if (!feed) return 1;
  for (const auto& [name, value] : *feed) {
    hash = hash_bytes(name, hash + value.data.size());
    for (const Tensor* part : {&value.data, &value.index}) {
      if (part->defined() && part->buffer().deferred() == nullptr) hash = hash_of(*part, hash);
    }
  }
  return hash | 2U;
}

// A trainer's own batches, which are known again by their hashes. Pserver 0 has the position in the
// latest iterable, and counts the passes over all by their first batch, their length and their
// whole.
class IterableCursor final : public DataCursor {
 public:
  IterableCursor(TrainerState& state, BatchSource& batches, const TrainOptions& options)
      : DataCursor(batches),
        state_(&state),
        options_(&options),
        pass_(remote::open_pass(state.client, "")) {
    const int rank = state.session().rank();
    if (!pass_.deals().empty() && pass_.deals(0).shares_size() == state.session().trainers()) {
      position_ = pass_.deals(0).shares(rank);
    } else {
      position_.set_epoch(remote::latest_epoch(state.client));
    }
    position_.set_share(rank);
    position_.set_trainer(rank);
    position_.set_finished(false);
    position_.clear_completed();
    if (options.restart_pass || (!state.resumes_iterable && !options.until_epoch)) rewind();
  }

  void recognize() override {
    const bool unfinished = position_.batch() > 0;
    const bool counts_passes = options_->until_epoch && pass_.known();
    if (options_->restart_pass) earlier_ = pass_.earlier();
    if (options_->restart_pass ||
        (!unfinished && !counts_passes && !state_->replay.is_replaying())) {
      return;
    }
    start();
    first_.emplace(batches_->next());
    const uint64_t first = hash_of(*first_);
    if (unfinished && first == position_.first_hash()) {
      earlier_ = pass_.earlier();
      skip_what_was_applied();
      return;
    }
    const int64_t passes = count(kFirstBatch, first);
    if (passes > 0) {
      earlier_ = pass_.earlier();
    } else if ((unfinished || counts_passes) && may_be_reordered(counts_passes)) {
      refuse("start with another batch");
    }
    leaves_unfinished_ = unfinished;
    rewind();
    if (options_->until_epoch) position_.set_epoch(passes > 0 ? count_passes(passes) : 0);
  }

  void begin_round() override {
    if (std::exchange(leaves_unfinished_, false)) state_->session().report(kStartsOther);
    const wire::Pass pass = remote::deal(state_->client, "", {}, options_->restart_pass);
    if (pass.deals().empty()) fail("the reply has no deal");
    position_.set_deal(pass.deals(0).id());
    state_->resumes_iterable = false;
    if (!started_) start();
    if (const int64_t left = options_->until_epoch.value_or(0) - epoch();
        left > 1 && !batches_->rewinds()) {
      fail("an iterator can be read once, not for {} epochs: pass a list", left);
    }
  }

  std::optional<Feed> next() override {
    if (exhausted_) return std::nullopt;
    std::optional<Feed> feed = first_ ? *std::exchange(first_, std::nullopt) : batches_->next();
    const uint64_t hash = hash_of(feed);
    if (position_.batch() == 0) position_.set_first_hash(hash);
    position_.set_length(length_);
    exhausted_ = !feed;
    if (exhausted_) return feed;
    position_.set_hash(mix_bits(position_.hash()) + hash);
    position_.set_batch(position_.batch() + 1);
    return feed;
  }

  void complete_pass() override {
    const std::array hashes{key(kFirstBatch, position_.first_hash()), key(kLength, length_),
                            key(kWhole, position_.hash())};
    position_.set_epoch(epoch() + 1);
    rewind();
    started_ = exhausted_ = false;
    wire::Position told = position_;
    told.mutable_completed()->Add(hashes.begin(), hashes.end());
    state_->client.set_positions({std::move(told)});
  }

 private:
  enum Aspect : uint8_t { kFirstBatch, kLength, kWhole };

  [[nodiscard]] uint64_t key(Aspect aspect, uint64_t value) const {
    const Session& session = state_->session();
    return hash_bytes(fmt::format("{} {} {}", +aspect, session.rank(), session.trainers()), value);
  }
  [[nodiscard]] int64_t count(Aspect aspect, uint64_t value) const {
    return remote::passes_of(state_->client, key(aspect, value));
  }

  // Whether batches that start as no earlier ones did can still be some of those.
  [[nodiscard]] bool may_be_reordered(bool or_finished) const {
    // Passes with no hashes were made by other trainers, or by a release that took none.
    if (or_finished && epoch() > 0 && position_.first_hash() == 0) return true;
    if (!batches_->rewinds()) return false;
    const bool as_long = length_ == 0 || position_.length() == 0 || length_ == position_.length();
    return (position_.batch() > 0 && as_long) || (or_finished && count(kLength, length_) > 0);
  }

  // Of batches that start as so many passes did.
  int64_t count_passes(int64_t at_most) {
    // An iterator cannot be both checked and trained on.
    if (!batches_->rewinds() && at_most < *options_->until_epoch) return at_most;
    skip(std::numeric_limits<int64_t>::max());
    const int64_t passes = count(kWhole, position_.hash());
    if (!batches_->rewinds() && passes < *options_->until_epoch) refuse(kGoOnWithOthers);
    rewind();
    started_ = exhausted_ = false;
    return passes;
  }

  void start() {
    batches_->start({epoch(), state_->session().rank(), state_->session().trainers()});
    length_ = batches_->length();
    started_ = true;
  }

  void rewind() {
    position_.set_batch(0);
    position_.set_hash(0);
  }

  void skip(int64_t batches) {
    for (InterruptPoll poll; position_.batch() < batches && next(); poll()) {
      state_->throw_if_preempted();
    }
  }

  void skip_what_was_applied() {
    const wire::Position saved = position_;
    rewind();
    skip(saved.batch());
    if (position_.hash() != saved.hash()) refuse(kGoOnWithOthers);
  }

  [[noreturn]] static void refuse(std::string_view finding) {
    fail(
        "cannot tell which of these batches the job has trained on: they {}. Pass a dataset, which "
        "is always known again. Or, if this is the same data as last time, give restart_pass=True, "
        "which trains on an unfinished pass from its beginning. If it is new data, give that with "
        "epochs, not until_epoch",
        finding);
  }

  TrainerState* state_;
  const TrainOptions* options_;
  wire::Pass pass_;
  bool leaves_unfinished_ = false;  // a pass over other batches, if these are trained on
  bool started_ = false;
  bool exhausted_ = false;
  int64_t length_ = 0;
  std::optional<std::optional<Feed>> first_;  // read, to recognize it, but not yet given
};

}  // namespace

std::vector<BatchPart> DataCursor::next_parts() {
  std::optional<Feed> feed = next();
  std::vector<BatchPart> parts;
  if (feed) parts.push_back({std::move(feed), batches_->origins()});
  return parts;
}

std::unique_ptr<DataCursor> DataCursor::open(TrainerState& state, BatchSource& batches,
                                             const TrainOptions& options) {
  if (!batches.stream_name().empty())
    return std::make_unique<StreamCursor>(state, batches, options);
  const std::string identity = batches.identity();
  if (identity.empty()) return std::make_unique<IterableCursor>(state, batches, options);
  return std::make_unique<DatasetCursor>(state, batches, identity, options.restart_pass);
}

}  // namespace cleave
