#pragma once

#include <chrono>
#include <string>
#include <string_view>

// With CLEAVE_TRACE set to a file, every process appends what it does there, as the JSON events
// that Perfetto opens.
namespace cleave {

[[nodiscard]] bool is_tracing();
// What the trace calls the calling thread, such as "pserver 0".
void name_in_trace(std::string_view name);
// Writes what has been held back. The end of the process does so too.
void flush_trace();

// Times its own life. The name must outlive it.
class Span {
 public:
  // Adds the seconds to `total`, traced or not.
  explicit Span(std::string_view name, double* total = nullptr) : name_(name), total_(total) {
    if (total != nullptr || is_tracing()) start_ = Clock::now();
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (start_ != Clock::time_point()) end();
  }

 private:
  using Clock = std::chrono::steady_clock;

  void end() const;

  std::string_view name_;
  double* total_;
  Clock::time_point start_;
};

}  // namespace cleave
