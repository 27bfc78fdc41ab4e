#include "framework/base/interrupt.h"

#include <atomic>

namespace cleave {
namespace {

std::atomic<void (*)()>& installed_check() {
  static std::atomic<void (*)()> check = nullptr;
  return check;
}

}  // namespace

void set_interrupt_check(void (*check)()) { installed_check() = check; }

void check_interrupt() {
  if (const auto check = installed_check().load()) check();
}

}  // namespace cleave
