#include "rpc/cluster/pass_ledger.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "rpc/wire/limits.h"
#include "rpc/wire/marks.h"

namespace cleave {
namespace {

bool has_begun(const wire::Deal& deal) {
  return std::ranges::any_of(deal.shares(), [](const auto& share) { return share.batch() > 0; });
}

bool is_cut_alike(const wire::Deal& a, const wire::Deal& b) {
  return a.batch_size() == b.batch_size() && a.even_end() == b.even_end();
}

int64_t value_in(const std::unordered_map<uint64_t, int64_t>& passes, uint64_t hash) {
  const auto at = passes.find(hash);
  return at == passes.end() ? 0 : at->second;
}

void resize(wire::Deal& deal, int shares) {
  for (int share = deal.shares_size(); share < shares; ++share) {
    deal.add_shares()->set_trainer(share);
  }
}

// Each trainer counts the passes over its own iterable.
int64_t epoch_of(const std::string& source, const wire::Pass& pass) {
  if (!source.empty() || pass.deals().empty()) return pass.epoch();
  return std::ranges::min(pass.deals(0).shares(), {}, &wire::Position::epoch).epoch();
}

void list(const std::string& source, const wire::Pass& pass, std::vector<DataPosition>& positions) {
  if (pass.deals().empty()) positions.push_back({.source = source, .epoch = pass.epoch()});
  for (int number = 0; const wire::Deal& deal : pass.deals()) {
    for (int rank = 0; const wire::Position& share : deal.shares()) {
      positions.push_back({source, rank++, deal.shares_size(),
                           source.empty() ? share.epoch() : pass.epoch(), share.batch(), number,
                           deal.batch_size(), deal.even_end(), share.first_hash(), share.hash(),
                           share.length()});
    }
    ++number;
  }
}

}  // namespace

PassLedger::PassLedger(const CheckpointInfo& saved) {
  for (size_t i = 0; i + 2 < saved.passes.size(); i += 3) {
    if (saved.passes[i + 1] > 0) completed_[saved.passes[i]] = saved.passes[i + 1];
    if (saved.passes[i + 2] > 0) earlier_[saved.passes[i]] = saved.passes[i + 2];
  }
  for (const DataPosition& position : saved.positions) {
    if (!position.marks.empty()) {
      streams_[position.source] = position.marks;
      continue;
    }
    wire::Pass& pass = open_[latest_ = position.source];
    pass.set_known(true);
    pass.set_epoch(std::max(pass.epoch(), position.epoch));
  }
  for (const DataPosition& position : saved.positions) {
    if (!position.marks.empty()) continue;
    wire::Pass& pass = open_[position.source];
    if (position.rank >= position.world_size || position.deal > pass.deals_size() ||
        std::cmp_greater(position.world_size, kMaxProcesses)) {
      fail("the checkpoint's position in '{}' is malformed", position.source);
    }
    if (!position.source.empty() && position.epoch < pass.epoch()) continue;
    wire::Deal& deal =
        position.deal == pass.deals_size() ? *pass.add_deals() : *pass.mutable_deals(position.deal);
    deal.set_batch_size(position.batch_size);
    deal.set_even_end(position.even_end);
    resize(deal, position.world_size);
    wire::Position& share = *deal.mutable_shares(position.rank);
    share.set_batch(position.batch);
    share.set_epoch(position.epoch);
    share.set_first_hash(position.first_hash);
    share.set_hash(position.hash);
    share.set_length(position.length);
  }
}

void PassLedger::describe(CheckpointInfo& info) const {
  for (const auto& [hash, passes] : completed_) {
    info.passes.insert(info.passes.end(),
                       {static_cast<int64_t>(hash), passes, value_in(earlier_, hash)});
  }
  for (const auto& [hash, passes] : earlier_) {
    if (completed_.contains(hash)) continue;
    info.passes.insert(info.passes.end(), {static_cast<int64_t>(hash), 0, passes});
  }
  for (const auto& [stream, marks] : streams_) {
    if (!marks.empty()) info.positions.push_back({.source = stream, .marks = marks});
  }
  for (const auto& [source, pass] : open_) {
    if (source != latest_) list(source, pass, info.positions);
  }
  if (open_.contains(latest_)) list(latest_, open_.at(latest_), info.positions);
}

void PassLedger::begin_run() {
  earlier_ = completed_;
  for (const auto& [source, pass] : open_) {
    if (const int64_t epoch = epoch_of(source, pass); epoch > 0)
      earlier_[hash_bytes(source)] = epoch;
  }
}

int64_t PassLedger::passes_of(uint64_t hash) const { return value_in(completed_, hash); }

wire::Pass& PassLedger::find(const std::string& source) {
  const auto [at, is_new] = open_.try_emplace(source);
  if (const auto done = completed_.find(hash_bytes(source)); is_new && done != completed_.end()) {
    at->second.set_epoch(done->second);
    at->second.set_known(true);
    completed_.erase(done);
  }
  at->second.set_earlier(value_in(earlier_, hash_bytes(source)));
  if (const auto last = open_.find(std::exchange(latest_, source));
      last != open_.end() && last != at && last->second.deals().empty()) {
    if (last->second.epoch() > 0) completed_[hash_bytes(last->first)] = last->second.epoch();
    open_.erase(last);
  }
  return at->second;
}

wire::Pass PassLedger::open(const wire::OpenPass& query) {
  const bool follows_interrupted = is_interrupted();
  wire::Pass pass = find(query.source());
  if (!pass.known() && !query.former_name().empty()) {
    pass = find(query.former_name());
    open_.erase(query.former_name());
    if (pass.earlier() > 0) earlier_[hash_bytes(query.source())] = pass.earlier();
    for (wire::Deal& deal : *pass.mutable_deals()) {
      deal.set_batch_size(query.cut().batch_size());
      deal.set_even_end(query.cut().even_end());
    }
    find(query.source()) = pass;
  }
  pass.set_follows_interrupted(follows_interrupted);
  return pass;
}

int64_t PassLedger::latest_epoch() const {
  return open_.contains(latest_) ? epoch_of(latest_, open_.at(latest_)) : 0;
}

bool PassLedger::is_interrupted() const {
  if (!open_.contains(latest_)) return false;
  const auto& deals = open_.at(latest_).deals();
  return std::ranges::any_of(deals, has_begun) && deals.rbegin()->id() == 0;
}

void PassLedger::add_deal(wire::Pass& pass, const wire::Deal& cut, std::span<const int> trainers) {
  wire::Deal deal;
  deal.set_batch_size(cut.batch_size());
  deal.set_even_end(cut.even_end());
  deal.set_id(++deals_);
  for (const int trainer : trainers) deal.add_shares()->set_trainer(trainer);
  if (!pass.deals().empty() && !has_begun(*pass.deals().rbegin())) {
    pass.mutable_deals()->RemoveLast();
  }
  *pass.add_deals() = std::move(deal);
}

const wire::Pass& PassLedger::deal(const wire::DealPass& query, int trainers,
                                   std::span<const int> living) {
  const auto& [source, cut] = std::tie(query.source(), query.cut());
  const bool restart = query.restart();
  wire::Pass& pass = find(source);
  pass.set_known(true);
  wire::Deal* last = pass.deals().empty() ? nullptr : &*pass.mutable_deals()->rbegin();
  if (last != nullptr && last->id() != 0 && is_cut_alike(*last, cut)) return pass;
  const bool fits = last != nullptr && is_cut_alike(*last, cut) && last->shares_size() == trainers;
  if (fits && (!restart || source.empty())) {
    last->set_id(++deals_);
    return pass;
  }
  const bool can_deal_the_rest =
      cut.batch_size() > 0 && (last == nullptr || last->batch_size() > 0);
  if (!restart && !can_deal_the_rest && last != nullptr && has_begun(*last)) {
    fail(
        "the checkpoint is in the middle of a pass that {} trainers made over batches of their "
        "own, so {} cannot go on with it. Use as many as before, or give restart_pass=True to "
        "train on this pass from its beginning",
        last->shares_size(), trainers);
  }
  pass.set_epoch(epoch_of(source, pass));
  if (!can_deal_the_rest || (restart && last != nullptr && last->id() == 0)) pass.clear_deals();
  std::vector<int> all(trainers);
  std::iota(all.begin(), all.end(), 0);
  add_deal(pass, cut, cut.batch_size() > 0 ? living : all);
  for (wire::Position& share : *pass.mutable_deals()->rbegin()->mutable_shares()) {
    share.set_epoch(pass.epoch());
  }
  return pass;
}

wire::Position PassLedger::marks_of(const std::string& stream) const {
  wire::Position position;
  if (streams_.contains(stream)) add_marks(streams_.at(stream), position);
  return position;
}

void PassLedger::record(const wire::Position& position) {
  if (!position.stream().empty()) {
    if (!position.marks().empty()) move_marks(position, streams_[position.stream()]);
    return;
  }
  const auto at = open_.find(position.source());
  const bool is_dealt = at != open_.end() && !at->second.deals().empty();
  wire::Deal* deal = is_dealt ? &*at->second.mutable_deals()->rbegin() : nullptr;
  if (deal == nullptr || deal->id() != position.deal() ||
      std::cmp_greater_equal(position.share(), deal->shares_size()) || position.batch() < 0 ||
      position.epoch() < 0 || position.length() < 0) {
    fail("the trainers cut one dataset into different batches: give all the same batch_size");
  }
  *deal->mutable_shares(static_cast<int>(position.share())) = position;
  for (const uint64_t hash : position.completed()) ++completed_[hash];
}

bool PassLedger::end_round(const std::string& source, std::vector<int> finished,
                           std::span<const int> stand_ins) {
  wire::Pass& pass = find(source);
  if (pass.deals().empty()) return false;
  wire::Deal& deal = *pass.mutable_deals()->rbegin();
  if (std::ranges::all_of(deal.shares(), &wire::Position::finished)) {
    pass.set_epoch(pass.epoch() + 1);
    pass.clear_deals();
    return false;
  }
  if (std::ranges::any_of(deal.shares(), [&](const wire::Position& share) {
        return !share.finished() && std::ranges::count(stand_ins, share.trainer()) > 0;
      })) {
    return true;
  }
  finished.insert(finished.end(), stand_ins.begin(), stand_ins.end());
  std::ranges::sort(finished);
  if (deal.batch_size() > 0) {
    add_deal(pass, deal, finished);
    return true;
  }
  for (size_t next = 0; wire::Position& share : *deal.mutable_shares()) {
    if (!share.finished()) share.set_trainer(finished[next++ % finished.size()]);
  }
  return true;
}

}  // namespace cleave
