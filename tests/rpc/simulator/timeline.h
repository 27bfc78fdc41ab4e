#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "rpc/wire/limits.h"

namespace cleave::sim {

// Virtual time. Code that blocks runs on strands: threads of which only the one with the baton
// moves. A strand that sleeps carries out the actions that are due, until one wakes a strand.
class Timeline {
 public:
  struct Strand;

  Timeline();
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  [[nodiscard]] Seconds now() const { return now_; }
  // Actions that are due together run in the order of these calls.
  void after(Seconds delay, std::function<void()> action);
  Strand& spawn(std::function<void()> body);
  // Only a strand can sleep.
  void sleep(Seconds duration);
  // Cuts its sleep short.
  void wake(Strand& strand);
  // Until there is nothing left to do.
  void run();

 private:
  void wake_after(Seconds delay, Strand& strand);
  void pass_baton();
  void await_baton(Strand& strand);

  Seconds now_ = 0;
  std::multimap<Seconds, std::function<void()>> due_;
  std::list<Strand> strands_;  // the first is the caller of `run`
  Strand* woken_ = nullptr;
  std::mutex mutex_;
  Strand* holder_;
};

struct Timeline::Strand {
  std::condition_variable has_baton;
  uint64_t wakings = 0;  // tells an alarm that is out of date
  bool has_ended = false;
  std::thread thread;
};

}  // namespace cleave::sim
