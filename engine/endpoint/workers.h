#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace cleave::endpoint {

// The threads that parse and compute requests, so that those of the network never wait.
class Workers {
 public:
  struct Leave {
    void operator()(Workers* workers) const { --workers->under_way_; }
  };
  // One request's place among those under way. It must not outlive the workers.
  using Ticket = std::unique_ptr<Workers, Leave>;

  Workers(int threads, int most_under_way);

  // Throws a Refusal if there is no place.
  [[nodiscard]] Ticket admit();
  [[nodiscard]] int under_way() const { return under_way_; }
  // In the order of the calls. The work must not throw.
  void run(std::function<void()> work);

 private:
  void work_until_stopped(const std::stop_token& stop);

  int most_under_way_;
  std::atomic<int> under_way_ = 0;
  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::deque<std::function<void()>> queue_;
  std::vector<std::jthread> threads_;  // last, so that they end first
};

}  // namespace cleave::endpoint
