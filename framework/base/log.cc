#include "framework/base/log.h"

#include <pthread.h>

#include <cstdio>
#include <memory>
#include <mutex>
#include <tuple>

namespace cleave {
namespace {

struct Log {
  std::mutex mutex;
  LogSink sink;
};

// Never destroyed, because threads may still write while the process exits.
Log& the_log() {
  static Log* const log = [] {
    // The thread that held it may not be in the child.
    pthread_atfork(nullptr, nullptr, [] { std::construct_at(&the_log().mutex); });
    return new Log;
  }();
  return *log;
}

}  // namespace

void set_log_sink(LogSink sink) {
  const std::scoped_lock lock(the_log().mutex);
  the_log().sink = std::move(sink);
}

void log_line(LogLevel level, const std::string& line) {
  if (const std::scoped_lock lock(the_log().mutex); the_log().sink) {
    the_log().sink(level, line);
    return;
  }
  std::ignore = std::fputs(("cleave: " + line + "\n").c_str(), stderr);
}

}  // namespace cleave
