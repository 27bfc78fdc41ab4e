#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <utility>

namespace cleave {

// Owns a descriptor, which is negative if the system gave none.
class Socket {
 public:
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(int family, int type) : Socket(socket(family, type | SOCK_CLOEXEC, 0)) {}
  Socket(Socket&& other) noexcept : Socket(other.release()) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  [[nodiscard]] int descriptor() const { return descriptor_; }
  int release() { return std::exchange(descriptor_, -1); }
  void set(int level, int option, int value) const {
    setsockopt(descriptor_, level, option, &value, sizeof value);
  }

 private:
  int descriptor_;
};

}  // namespace cleave
