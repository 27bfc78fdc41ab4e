#include "rpc/transport/real_network.h"

#include <chrono>

namespace cleave {

std::optional<LinkEvent> RealNetwork::next(Seconds patience) {
  std::unique_lock lock(mutex_);
  if (!arrived_.wait_for(lock, std::chrono::duration<Seconds>(patience),
                         [&] { return !events_.empty(); })) {
    return std::nullopt;
  }
  LinkEvent event = std::move(events_.front());
  events_.pop_front();
  return event;
}

void RealNetwork::deliver(LinkEvent event) {
  {
    const std::scoped_lock lock(mutex_);
    events_.push_back(std::move(event));
  }
  arrived_.notify_one();
}

Seconds RealNetwork::now() {
  return std::chrono::duration<Seconds>(std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

}  // namespace cleave
