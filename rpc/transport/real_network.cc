#include "rpc/transport/real_network.h"

#include <chrono>

namespace cleave {

std::optional<LinkEvent> RealNetwork::next(Seconds patience) {
  std::unique_lock lock(mutex_);
  if (events_.empty()) {
    waiter_ = std::this_thread::get_id();
    const Seconds end = now() + patience;
    while (events_.empty() && !is_woken_) {
      await(lock, patience);
      patience = end - now();
      if (patience <= 0) break;
    }
    waiter_ = {};
    is_woken_ = false;
    if (events_.empty()) return std::nullopt;
  }
  LinkEvent event = std::move(events_.front());
  events_.pop_front();
  return event;
}

void RealNetwork::await(std::unique_lock<std::mutex>& lock, Seconds patience) {
  arrived_.wait_for(lock, std::chrono::duration<Seconds>(patience));
}

void RealNetwork::rouse_waiter(std::unique_lock<std::mutex>& lock) {
  const bool is_another = waiter_ != std::thread::id() && waiter_ != std::this_thread::get_id();
  // The thread that this wakes will want the lock at once.
  lock.unlock();
  if (is_another) rouse();
}

void RealNetwork::deliver(LinkEvent event) {
  std::unique_lock lock(mutex_);
  events_.push_back(std::move(event));
  if (events_.size() == 1) rouse_waiter(lock);
}

void RealNetwork::wake() {
  std::unique_lock lock(mutex_);
  is_woken_ = true;
  rouse_waiter(lock);
}

void RealNetwork::offer_to(Handler handler) {
  const std::scoped_lock lock(handler_mutex_);
  handler_ = std::move(handler);
}

void RealNetwork::offer(LinkEvent event) {
  std::unique_lock lock(mutex_);
  const bool is_next = events_.empty() && waiter_ != std::thread::id();
  lock.unlock();
  if (const std::scoped_lock turn(handler_mutex_); is_next && handler_ && handler_(event)) return;
  deliver(std::move(event));
}

Seconds RealNetwork::now() {
  return std::chrono::duration<Seconds>(std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

}  // namespace cleave
