#pragma once

#include <cstdint>
#include <functional>
#include <string>

// What Cleave tells the user without failing: long waits, lost trainers, where it listens.
namespace cleave {

enum class LogLevel : uint8_t { kInfo, kWarning };

// It is called on any thread, for one line at a time, and must neither throw nor call Cleave.
using LogSink = std::function<void(LogLevel level, const std::string& line)>;

// With no sink, each line goes to stderr after "cleave: ". The old sink is not called again.
void set_log_sink(LogSink sink);
// The line should name the process that speaks.
void log_line(LogLevel level, const std::string& line);

}  // namespace cleave
