#pragma once

#include <chrono>
#include <mutex>

#include "framework/base/interrupt.h"

namespace cleave {

// For a loop: checks no more often than a wait does, since a check may be slow.
class InterruptPoll {
 public:
  void operator()() {
    if (std::chrono::steady_clock::now() < checked_ + std::chrono::milliseconds(50)) return;
    checked_ = std::chrono::steady_clock::now();
    check_interrupt();
  }

 private:
  std::chrono::steady_clock::time_point checked_ = std::chrono::steady_clock::now();
};

// For a timed mutex whose holder may be in a long wait.
template <typename Mutex>
[[nodiscard]] std::unique_lock<Mutex> lock_interruptibly(Mutex& mutex) {
  constexpr std::chrono::milliseconds kPatience(50);
  std::unique_lock lock(mutex, std::try_to_lock);
  // The system clock, since ThreadSanitizer does not know the lock that the steady one takes.
  while (!lock && !lock.try_lock_until(std::chrono::system_clock::now() + kPatience)) {
    check_interrupt();
  }
  return lock;
}

}  // namespace cleave
