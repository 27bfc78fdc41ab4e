#include "framework/runtime/trace.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>

#include "framework/base/log.h"
#include "framework/base/owning_process.h"

namespace cleave {
namespace {

using Microseconds = std::chrono::duration<double, std::micro>;

// NOLINTNEXTLINE(concurrency-mt-unsafe): Cleave never sets a variable.
const char* trace_path() { return std::getenv("CLEAVE_TRACE"); }

std::string quoted(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

constexpr std::string_view kOpening = "[\n";
constexpr std::string_view kClosing = "\n]\n";

std::string read_at(int file, off_t offset, size_t bytes) {
  std::string text(bytes, '\0');
  text.resize(std::max<ssize_t>(pread(file, text.data(), bytes, offset), 0));
  return text;
}

// Where the last whole event ends, or 0 if there is none. A process that was killed as it wrote
// leaves part of one after that. Nothing if the file holds something else.
std::optional<off_t> end_of_events(int file) {
  constexpr off_t kTailBytes = off_t{64} << 10U;
  if (!kOpening.starts_with(read_at(file, 0, kOpening.size()))) return std::nullopt;
  const off_t start = std::max<off_t>(lseek(file, 0, SEEK_END) - kTailBytes, 0);
  const std::string tail = read_at(file, start, kTailBytes);
  // An event is one line, and npos + 1 is 0.
  const size_t end = std::max(tail.rfind("}\n") + 1, tail.rfind("},\n") + 1);
  if (end == 0 && start > 0) return std::nullopt;
  return start + static_cast<off_t>(end);
}

// Makes the text the end of the array.
bool write_ending(int file, off_t offset, std::string text) {
  if (offset == 0) text[0] = '[';  // in place of the first comma
  text += kClosing;
  errno = ENOSPC;  // which is why a write falls short
  return pwrite(file, text.data(), text.size(), offset) == std::ssize(text) &&
         ftruncate(file, offset + std::ssize(text)) == 0;
}

// Every write closes the array, so the file is JSON whichever process is the last to write.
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
    if (owner_.is_another()) return;
    const std::scoped_lock lock(mutex_);
    if (events_ == kMostEvents) return;
    held_ += fmt::format(",\n{{\"pid\":{},\"tid\":{},{}}}", owner_.id(), gettid(), fields);
    if (++events_ == kMostEvents)
      warn(fmt::format("it has this process's first {} events", events_));
    if (held_.size() >= kHeldBytes || std::chrono::steady_clock::now() >= due_) write_held();
  }

  void flush() {
    if (owner_.is_another()) return;
    const std::scoped_lock lock(mutex_);
    if (!held_.empty()) write_held();
  }

  // Hosts share the time of day, but not the steady clock.
  [[nodiscard]] Microseconds steady_to_wall() const { return steady_to_wall_; }

 private:
  static constexpr int kMostEvents = 1'000'000;
  static constexpr size_t kHeldBytes = size_t{256} << 10U;

  static void warn(std::string_view cause) {
    log_line(LogLevel::kWarning,
             fmt::format("the trace {} (CLEAVE_TRACE) ends: {}", trace_path(), cause));
  }

  void write_held() {
    const int file = open(trace_path(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    const bool locked = file >= 0 && flock(file, LOCK_EX) == 0;
    const std::optional<off_t> end = locked ? end_of_events(file) : std::nullopt;
    if (!end || !write_ending(file, *end, held_)) {
      warn(locked && !end ? "the file holds no trace" : std::generic_category().message(errno));
      events_ = kMostEvents;
      if (end) write_ending(file, *end, "");
    }
    if (file >= 0) close(file);
    held_.clear();
    due_ = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  }

  OwningProcess owner_;
  Microseconds steady_to_wall_ = std::chrono::system_clock::now().time_since_epoch() -
                                 std::chrono::steady_clock::now().time_since_epoch();
  std::mutex mutex_;
  std::string held_;
  std::chrono::steady_clock::time_point due_;  // so that a kill loses little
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
