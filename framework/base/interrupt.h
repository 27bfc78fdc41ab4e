#pragma once

#include <stop_token>

namespace cleave {

// Every wait, and every loop over batches, calls check_interrupt several times a second with no
// lock held. A check cancels the call by throwing; Python's runs the signal handlers.
void set_interrupt_check(void (*check)());
void check_interrupt();

// While it lives, this thread's checks throw an Error once the token has been stopped.
class InterruptOnStop {
 public:
  explicit InterruptOnStop(std::stop_token stop);
  InterruptOnStop(const InterruptOnStop&) = delete;
  InterruptOnStop& operator=(const InterruptOnStop&) = delete;
  ~InterruptOnStop();

  // That part of check_interrupt alone.
  static void check();

 private:
  std::stop_token outer_;
};

}  // namespace cleave
