#include "formats/pipe.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>

#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/runtime/interrupt.h"

namespace cleave::data {
namespace {

bool is_standard_input(const std::string& path) { return path == "-" || path == "/dev/stdin"; }

class Pipe {
 public:
  explicit Pipe(const std::string& path)
      : name_(is_standard_input(path) ? "standard input" : path),
        // A FIFO that has no writer yet would block its opening, beyond any interrupt.
        descriptor_(is_standard_input(path)
                        ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                        : open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
    if (descriptor_ < 0) fail("cannot open {}: {}", name_, std::strerror(errno));
  }
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe() { close(descriptor_); }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool is_spent() const { return is_spent_; }

  void begin_pass() {
    if (is_spent_.exchange(true)) refuse();
  }

  size_t read(size_t offset, std::span<char> buffer, const Opening& opening) {
    const std::scoped_lock lock(mutex_);
    if (offset < start_.size()) return start_.copy(buffer.data(), buffer.size(), offset);
    if (offset != taken_) refuse();
    if (has_ended_) return 0;
    const size_t count = read_more(buffer, opening.stop);
    has_ended_ = count == 0;
    taken_ += count;
    if (!opening.is_pass) start_.append(buffer.data(), count);
    return count;
  }

 private:
  [[noreturn]] void refuse() const {
    fail("{} is a pipe, which can be read only once; save it as a file first", name_);
  }

  [[nodiscard]] size_t read_more(std::span<char> buffer, const std::stop_token& stop) const {
    constexpr int kPatienceMilliseconds = 50;
    while (true) {
      pollfd wanted{.fd = descriptor_, .events = POLLIN};
      if (poll(&wanted, 1, kPatienceMilliseconds) > 0) {
        const ssize_t count = ::read(descriptor_, buffer.data(), buffer.size());
        if (count >= 0) return count;
        if (errno != EINTR && errno != EAGAIN) {
          fail("cannot read {}: {}", name_, std::strerror(errno));
        }
      }
      if (stop.stop_requested()) fail("the pass over {} was abandoned", name_);
      if (!stop.stop_possible()) check_interrupt();
    }
  }

  std::string name_;
  int descriptor_;
  std::atomic<bool> is_spent_ = false;
  std::mutex mutex_;
  std::string start_;
  size_t taken_ = 0;
  bool has_ended_ = false;
};

// A schema is inferred from a pipe in one call, and the pipe is read in another.
std::shared_ptr<Pipe> shared_pipe(const std::string& path) {
  static std::mutex mutex;
  static std::map<std::string, std::shared_ptr<Pipe>> pipes;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Pipe>& pipe = pipes[is_standard_input(path) ? "-" : path];
  // A FIFO with a name of its own can have another writer.
  const bool can_reopen = path != "-" && !path.starts_with("/dev/");
  if (!pipe || (pipe->is_spent() && can_reopen)) pipe = std::make_shared<Pipe>(path);
  return pipe;
}

}  // namespace

bool is_pipe(const std::string& path) {
  std::error_code ignored;
  return is_standard_input(path) || std::filesystem::is_fifo(path, ignored);
}

Source pipe_source(const std::string& path) {
  const std::shared_ptr<Pipe> pipe = shared_pipe(path);
  constexpr size_t kStartBytes = 1 << 16;
  const auto open = [pipe](const Opening& opening) {
    if (opening.is_pass) pipe->begin_pass();
    return stored([=](int64_t offset, std::span<char> buffer) {
      return pipe->read(offset, buffer, opening);
    });
  };
  return {.name = pipe->name(),
          .open = open,
          .fingerprint = [open] { return hash_bytes(read_up_to(*open({}), kStartBytes)); },
          .is_pipe = true};
}

}  // namespace cleave::data
