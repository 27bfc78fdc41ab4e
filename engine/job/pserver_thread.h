#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <mutex>
#include <string>

#include "engine/job/metrics_page.h"

namespace cleave {

class PserverProcess;
class ThreadPool;

// A pserver at work on a thread of its own.
class PserverThread {
 public:
  // The pool, which may be null, must outlive it. `metrics` is as in Cluster.
  PserverThread(std::unique_ptr<RealNetwork> network, PserverOptions options,
                ThreadPool* pool = nullptr, const std::string& metrics = {});
  PserverThread(const PserverThread&) = delete;
  PserverThread& operator=(const PserverThread&) = delete;
  // Fails the job if it has not ended.
  ~PserverThread();

  // The reason follows the pserver's name in the job's error.
  void stop(const std::string& reason = "was told to stop");
  // Until the job ends; gives its first error, or nothing. An interrupt stops the pserver.
  // With `may_drain`, it is passed on only if the pserver then fails.
  std::string wait(bool may_drain = false);
  // False if the job has not ended.
  bool wait_at_most(Seconds patience);
  // For the pserver's only caller, which offers it every message, and sends those that it declines.
  // A small exchange is served on the calling thread, since waking the pserver's and being woken by
  // it would cost more than the two gain by working side by side. Messages keep their order.
  bool handle_here(Link link, Message& message);

 private:
  std::string serve(std::unique_ptr<RealNetwork> network, PserverOptions options);
  // Unless the pserver is in use.
  bool try_to_handle(LinkEvent& event, bool is_in_order);

  ThreadPool* pool_;
  PublishMetrics publish_;
  std::mutex pserver_mutex_;  // held by the thread that runs the pserver, and taken before mutex_
  PserverProcess* pserver_ = nullptr;  // while it serves
  std::atomic<int64_t> queued_ = 0;    // the messages declined, less the events handled
  std::mutex mutex_;
  std::string stop_reason_;
  std::shared_future<std::string> failure_;  // last, since its thread uses the others
};

}  // namespace cleave
