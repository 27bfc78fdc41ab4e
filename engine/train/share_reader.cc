#include "engine/train/share_reader.h"

namespace cleave {

void ShareReader::seek(const wire::Pass& pass, const wire::Position& position) {
  const bool is_same = position.deal() == position_.deal() && position.share() == position_.share();
  position_ = position;
  if (is_same && position.batch() <= read_ && position.batch() >= read_ - std::ssize(recent_))
    return;
  read_ = -1;
  recent_.clear();
  if (position.deal() == 0) return;
  Pass own{pass.epoch(), static_cast<int>(position.share()), pass.deals().rbegin()->shares_size(),
           position.batch()};
  for (int number = 0; number + 1 < pass.deals_size(); ++number) {
    const wire::Deal& earlier = pass.deals(number);
    Deal& used = own.earlier.emplace_back(Deal{{earlier.batch_size(), earlier.even_end()}});
    for (const wire::Position& share : earlier.shares()) used.batches.push_back(share.batch());
  }
  batches_->start(own);
  read_ = position.batch();
}

BatchPart ShareReader::next() {
  if (position_.deal() == 0) return {};
  if (const int64_t ahead = read_ - position_.batch(); ahead > 0) {
    position_.set_batch(position_.batch() + 1);
    return *(recent_.end() - ahead);
  }
  const int64_t read = std::exchange(read_, -1);  // in case it throws
  BatchPart part{batches_->next()};
  read_ = read;
  if (!part.feed) return part;
  part.origins = batches_->origins();
  position_.set_batch(++read_);
  constexpr size_t kUnderWay = 4;
  if (remembers_) recent_.push_back(part);
  if (recent_.size() > kUnderWay) recent_.pop_front();
  return part;
}

}  // namespace cleave
