#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "rpc/link/network.h"
#include "rpc/server/options.h"

namespace cleave {

class Pserver;
class MetricsPage;
class RealNetwork;

// A pserver at work on a thread of its own.
class PserverThread {
 public:
  // `metrics` is as in Cluster.
  PserverThread(std::unique_ptr<RealNetwork> network, PserverOptions options,
                const std::string& metrics = {});
  PserverThread(const PserverThread&) = delete;
  PserverThread& operator=(const PserverThread&) = delete;
  // Fails the job if it has not ended.
  ~PserverThread();

  [[nodiscard]] const std::string& address() const { return address_; }
  // The reason follows the pserver's name in the job's error.
  void stop(const std::string& reason = "was told to stop");
  // Until the job ends; gives its first error, or nothing. An interrupt stops the pserver.
  std::string wait();
  // False if the job has not ended.
  bool wait_at_most(Seconds patience);
  // Takes the message and serves it on the calling thread, if the pserver is idle and has handled
  // just that many events from its network. Otherwise returns false.
  bool handle_here(Link link, Message& message, int64_t after_events);

 private:
  void serve(RealNetwork& network, PserverOptions options);
  void join();

  std::string address_;
  std::unique_ptr<MetricsPage> metrics_;
  std::mutex pserver_mutex_;    // held by the thread that runs the pserver, and taken before mutex_
  Pserver* pserver_ = nullptr;  // while it serves
  int64_t events_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string stop_reason_;
  std::optional<std::string> failure_;  // set once the job has ended
  std::once_flag joining_;
  std::thread thread_;
};

}  // namespace cleave
