#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace cleave {

using Seconds = double;

struct TimeLimits {
  Seconds stall = 30;      // a wait this long is reported
  Seconds dead = 30;       // a peer that is silent for this long is dead
  Seconds timeout = 1800;  // a job that makes no progress for this long fails

  // A process that the job can do without is given up after this much silence: 4 s by default.
  [[nodiscard]] Seconds failover() const { return std::max(std::min(dead / 2, 4.0), dead / 7.5); }
};

inline constexpr uint32_t kProtocolVersion = 6;

// How long any wait goes without looking at the clock and at interrupts.
inline constexpr Seconds kTick = 0.05;
// How long a process that fails, or is interrupted, waits for its last messages to leave.
inline constexpr Seconds kLinger = 2;
inline constexpr Seconds kLeastTimeLimit = 0.1;

inline constexpr uint32_t kMaxProcesses = 65536;  // of either role
inline constexpr uint32_t kLongestQueue = 64;     // of one trainer's calls for one plan
inline constexpr int kMaxTensorPieces = 4096;     // in one message
inline constexpr size_t kMaxHeaderBytes = size_t{4} << 20U;
inline constexpr size_t kMaxMessageBytes = size_t{64} << 30U;
inline constexpr size_t kWirePieceBytes = size_t{2} << 20U;

}  // namespace cleave
