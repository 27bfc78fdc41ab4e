#include "rpc/cluster/save_schedule.h"

#include <algorithm>
#include <utility>

namespace cleave {
namespace {

constexpr Seconds kShortest = 1;
constexpr Seconds kLongest = 600;
constexpr Seconds kOfAStream = 0.5;
constexpr double kStreamPerPause = 10;
constexpr double kRunPerSave = 50;
constexpr double kBytesPerSecond = 500e6;  // a guess, until a save has been timed

}  // namespace

Seconds SaveSchedule::interval() const {
  if (follows_stream_)
    return seconds_ > 0 ? seconds_ : std::max(kOfAStream, kStreamPerPause * pause_);
  const auto grown = static_cast<double>(std::max<int64_t>(bytes_ - saved_bytes_, 0));
  const Seconds cost = duration_.value_or(0) + (grown / kBytesPerSecond);
  const Seconds longest = seconds_ > 0 ? seconds_ : kLongest;
  const Seconds doubling = std::min(std::max(ended_at_ - *first_step_at_, kShortest), longest);
  const Seconds cheap = std::max(doubling, kRunPerSave * cost);
  return seconds_ > 0 ? std::min(cheap, seconds_) : cheap;
}

void SaveSchedule::note_steps(int64_t before, int64_t after, int64_t bytes, Seconds now) {
  if (!first_step_at_) first_step_at_ = ended_at_ = now;
  bytes_ = bytes;
  due_ |= steps_ > 0 && after / steps_ > before / steps_;
  due_ |= seconds_ != kNever && !began_at_ && now - ended_at_ >= interval();
}

void SaveSchedule::transfer(Archive& archive) {
  archive(steps_, seconds_, due_, follows_stream_, first_step_at_, began_at_, paused_at_, ended_at_,
          bytes_, duration_, pause_, saved_bytes_);
}

void SaveSchedule::begin_save(Seconds now) {
  due_ = false;
  began_at_ = paused_at_ = now;
}

void SaveSchedule::end_pause(Seconds now) {
  if (paused_at_) pause_ = now - *std::exchange(paused_at_, std::nullopt);
}

void SaveSchedule::end_save(Seconds now) {
  if (!began_at_) return;
  duration_ = now - *began_at_;
  began_at_.reset();
  ended_at_ = now;
  saved_bytes_ = bytes_;
}

}  // namespace cleave
