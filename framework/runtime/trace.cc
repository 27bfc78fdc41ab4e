#include "framework/runtime/trace.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <nlohmann/json.hpp>
#include <system_error>

namespace cleave {
namespace {

using Microseconds = std::chrono::duration<double, std::micro>;

// NOLINTNEXTLINE(concurrency-mt-unsafe): Cleave never sets a variable.
const char* trace_path() { return std::getenv("CLEAVE_TRACE"); }

std::string quoted(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// The format lets an array stay open, so processes can append to it without knowing who is last.
class TraceFile {
 public:
  // Never destroyed, because threads may still run while the process exits.
  static TraceFile& instance() {
    static auto* const file = [] {
      std::ignore = std::atexit(flush_trace);
      return new TraceFile;
    }();
    return *file;
  }

  void add(std::string_view fields) {
    if (getpid() != process_) return;
    const std::scoped_lock lock(mutex_);
    if (events_ == kMostEvents) return;
    held_ += fmt::format("{{\"pid\":{},\"tid\":{},{}}},\n", process_, gettid(), fields);
    if (++events_ == kMostEvents)
      warn(fmt::format("it has this process's first {} events", events_));
    if (held_.size() >= kHeldBytes) write_held();
  }

  void flush() {
    if (getpid() != process_) return;
    const std::scoped_lock lock(mutex_);
    if (!held_.empty()) write_held();
  }

  // Hosts share the time of day, but not the steady clock.
  [[nodiscard]] Microseconds steady_to_wall() const { return steady_to_wall_; }

 private:
  static constexpr int kMostEvents = 1'000'000;
  static constexpr size_t kHeldBytes = size_t{256} << 10U;

  static void warn(std::string_view cause) {
    fmt::print(stderr, "cleave: the trace {} (CLEAVE_TRACE) ends: {}\n", trace_path(), cause);
  }

  void write_held() {
    const int file = open(trace_path(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    const bool locked = file >= 0 && flock(file, LOCK_EX) == 0;
    if (locked && lseek(file, 0, SEEK_END) == 0) held_.insert(0, "[\n");
    if (!locked || write(file, held_.data(), held_.size()) != std::ssize(held_)) {
      warn(std::generic_category().message(errno));
      events_ = kMostEvents;
    }
    if (file >= 0) close(file);
    held_.clear();
  }

  pid_t process_ = getpid();
  Microseconds steady_to_wall_ = std::chrono::system_clock::now().time_since_epoch() -
                                 std::chrono::steady_clock::now().time_since_epoch();
  std::mutex mutex_;
  std::string held_;
  int events_ = 0;
};

}  // namespace

bool is_tracing() {
  static const bool tracing = trace_path() != nullptr && *trace_path() != '\0';
  return tracing;
}

void name_in_trace(std::string_view name) {
  if (!is_tracing()) return;
  TraceFile::instance().add(
      fmt::format(R"("ph":"M","name":"thread_name","args":{{"name":{}}})", quoted(name)));
}

void flush_trace() {
  if (is_tracing()) TraceFile::instance().flush();
}

void Span::end() const {
  const Clock::duration length = Clock::now() - start_;
  if (total_ != nullptr) *total_ += std::chrono::duration<double>(length).count();
  if (!is_tracing()) return;
  // Whole microseconds, since a double cannot hold finer ones of the time of day. Both ends round
  // alike, so spans still nest.
  const auto wall = [](Clock::time_point time) {
    return static_cast<int64_t>(
        Microseconds(time.time_since_epoch() + TraceFile::instance().steady_to_wall()).count());
  };
  TraceFile::instance().add(fmt::format(R"("ph":"X","name":{},"ts":{},"dur":{})", quoted(name_),
                                        wall(start_), wall(start_ + length) - wall(start_)));
}

}  // namespace cleave
