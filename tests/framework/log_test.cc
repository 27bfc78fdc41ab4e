#include "framework/base/log.h"

#include <gtest/gtest.h>

#include <thread>
#include <vector>

namespace cleave {
namespace {

TEST(Log, HandsOneLineAtATimeToTheSinkUntilThatIsTakenAway) {
  std::vector<std::string> lines;
  set_log_sink([&](LogLevel level, const std::string& line) {
    lines.push_back((level == LogLevel::kInfo ? "info " : "warning ") + line);
  });
  const auto write = [] {
    for (int i = 0; i < 1000; ++i) log_line(LogLevel::kInfo, "same");
  };
  std::thread other(write);
  write();
  other.join();
  set_log_sink(nullptr);
  testing::internal::CaptureStderr();
  log_line(LogLevel::kWarning, "last");

  EXPECT_EQ(testing::internal::GetCapturedStderr(), "cleave: last\n");
  EXPECT_EQ(lines, std::vector<std::string>(2000, "info same"));
}

}  // namespace
}  // namespace cleave
