#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "framework/base/log.h"
#include "rpc/link/network.h"

namespace cleave {

// Bytes of headers and values, without the transport's own framing.
struct Traffic {
  int64_t sent = 0;
  int64_t received = 0;
};

// What the transports have in common: the steady clock, the log, and a queue of events.
class RealNetwork : public Network {
 public:
  using Handler = std::function<bool(LinkEvent& event)>;

  // For one thread at a time.
  std::optional<LinkEvent> next(Seconds patience) override;
  [[nodiscard]] Seconds now() final;
  void report(const std::string& line) final { log_line(LogLevel::kWarning, line); }

  // Where it listens, with the port that it got; or empty.
  [[nodiscard]] virtual std::string address() const = 0;
  [[nodiscard]] virtual Traffic traffic() { return {}; }

  // Whether, within that time, closed links have delivered what they owe, or have given up.
  virtual bool drain(Seconds /*patience*/) { return true; }

  void deliver(LinkEvent event);
  // Makes `next` return, at its next wait if it is not waiting.
  virtual void wake();
  // To wake a thread can cost more than an event's work. So while `next` waits with none queued,
  // the thread that has read an event offers it to the handler, which says whether it has taken it.
  // This call waits for a handler that is running.
  virtual void offer_to(Handler handler);

 protected:
  void offer(LinkEvent event);
  // Waits at most that long for `rouse`, without the lock.
  virtual void await(std::unique_lock<std::mutex>& lock, Seconds patience);
  virtual void rouse() { arrived_.notify_one(); }

 private:
  void rouse_waiter(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<LinkEvent> events_;
  std::thread::id waiter_;
  bool is_woken_ = false;
  std::mutex handler_mutex_;
  Handler handler_;
};

}  // namespace cleave
