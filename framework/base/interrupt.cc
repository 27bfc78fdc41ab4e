#include "framework/base/interrupt.h"

#include <atomic>
#include <utility>

#include "framework/base/error.h"

namespace cleave {
namespace {

std::atomic<void (*)()>& installed_check() {
  static std::atomic<void (*)()> check = nullptr;
  return check;
}

std::stop_token& stop_of_thread() {
  thread_local std::stop_token stop;
  return stop;
}

}  // namespace

InterruptOnStop::InterruptOnStop(std::stop_token stop)
    : outer_(std::exchange(stop_of_thread(), std::move(stop))) {}

InterruptOnStop::~InterruptOnStop() { stop_of_thread() = std::move(outer_); }

void InterruptOnStop::check() {
  if (stop_of_thread().stop_requested()) fail("the wait was cancelled");
}

void set_interrupt_check(void (*check)()) { installed_check() = check; }

void check_interrupt() {
  InterruptOnStop::check();
  if (const auto check = installed_check().load()) check();
}

}  // namespace cleave
