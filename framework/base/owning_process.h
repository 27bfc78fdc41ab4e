#pragma once

#include <unistd.h>

#include "framework/base/error.h"

namespace cleave {

// The process that made an object. A fork has none of its threads, and must leave it alone.
class OwningProcess {
 public:
  [[nodiscard]] pid_t id() const { return id_; }
  [[nodiscard]] bool is_another() const { return getpid() != id_; }
  void check_is_this(const char* object) const {
    if (is_another()) fail("this process is a fork: only its parent can use the {}", object);
  }

 private:
  pid_t id_ = getpid();
};

}  // namespace cleave
