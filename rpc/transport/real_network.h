#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "framework/base/log.h"
#include "rpc/link/network.h"

namespace cleave {

// Bytes of headers and values, without gRPC's and TCP's own framing.
struct Traffic {
  int64_t sent = 0;
  int64_t received = 0;
};

// What the transports have in common: the steady clock, the log, and a queue of events.
class RealNetwork : public Network {
 public:
  std::optional<LinkEvent> next(Seconds patience) override;
  [[nodiscard]] Seconds now() final;
  void report(const std::string& line) final { log_line(LogLevel::kWarning, line); }

  // Where it listens, with the port that it got; or empty.
  [[nodiscard]] virtual std::string address() const = 0;
  [[nodiscard]] virtual Traffic traffic() { return {}; }

  // Whether, within that time, closed links have delivered what they owe, or have given up.
  virtual bool drain(Seconds /*patience*/) { return true; }

  void deliver(LinkEvent event);

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<LinkEvent> events_;
};

}  // namespace cleave
