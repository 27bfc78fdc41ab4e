#include "tests/rpc/simulator/timeline.h"

#include <utility>

namespace cleave::sim {

Timeline::Timeline() : holder_(&strands_.emplace_back()) {}

Timeline::~Timeline() {
  for (Strand& strand : strands_) {
    if (strand.thread.joinable()) strand.thread.join();
  }
}

void Timeline::after(Seconds delay, std::function<void()> action) {
  due_.emplace(now_ + delay, std::move(action));
}

Timeline::Strand& Timeline::spawn(std::function<void()> body) {
  Strand& strand = strands_.emplace_back();
  strand.thread = std::thread([this, &strand, body = std::move(body)] {
    await_baton(strand);
    body();
    strand.has_ended = true;
    pass_baton();
  });
  wake(strand);
  return strand;
}

void Timeline::wake_after(Seconds delay, Strand& strand) {
  after(delay, [this, &strand, wakings = strand.wakings] {
    if (strand.has_ended || strand.wakings != wakings) return;
    ++strand.wakings;
    woken_ = &strand;
  });
}

void Timeline::wake(Strand& strand) { wake_after(0, strand); }

void Timeline::sleep(Seconds duration) {
  Strand& own = *holder_;
  wake_after(duration, own);
  pass_baton();
  await_baton(own);
}

void Timeline::run() {
  pass_baton();
  await_baton(strands_.front());
}

void Timeline::pass_baton() {
  while (woken_ == nullptr && !due_.empty()) {
    const auto next = due_.extract(due_.begin());
    now_ = next.key();
    next.mapped()();
  }
  Strand* next = woken_ != nullptr ? std::exchange(woken_, nullptr) : &strands_.front();
  {
    const std::scoped_lock lock(mutex_);
    holder_ = next;
  }
  next->has_baton.notify_one();
}

void Timeline::await_baton(Strand& strand) {
  std::unique_lock lock(mutex_);
  strand.has_baton.wait(lock, [&] { return holder_ == &strand; });
}

}  // namespace cleave::sim
