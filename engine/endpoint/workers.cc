#include "engine/endpoint/workers.h"

#include "engine/endpoint/refusal.h"

namespace cleave::endpoint {

Workers::Workers(int threads, int most_under_way) : most_under_way_(most_under_way) {
  while (std::ssize(threads_) < threads)
    threads_.emplace_back([this](const std::stop_token& stop) { work_until_stopped(stop); });
}

Workers::Ticket Workers::admit() {
  for (int count = under_way_; count < most_under_way_;) {
    if (under_way_.compare_exchange_weak(count, count + 1)) return Ticket(this);
  }
  refuse(Status::kUnavailable, "the server has {} requests under way, its limit (--max-requests)",
         most_under_way_);
}

void Workers::run(std::function<void()> work) {
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
  }
  has_work_.notify_one();
}

void Workers::work_until_stopped(const std::stop_token& stop) {
  while (true) {
    std::unique_lock lock(mutex_);
    if (!has_work_.wait(lock, stop, [&] { return !queue_.empty(); })) return;
    const std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    work();
  }
}

}  // namespace cleave::endpoint
