#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "rpc/protocol/host_options.h"
#include "rpc/protocol/network.h"

namespace cleave {

class Host;
class MetricsPage;
class RealNetwork;

// A pserver at work on a thread of its own.
class HostThread {
 public:
  // `metrics` is as in Cluster.
  HostThread(std::unique_ptr<RealNetwork> network, HostOptions options,
             const std::string& metrics = {});
  HostThread(const HostThread&) = delete;
  HostThread& operator=(const HostThread&) = delete;
  // Fails the job if it has not ended.
  ~HostThread();

  [[nodiscard]] const std::string& address() const { return address_; }
  // The reason follows the pserver's name in the job's error.
  void stop(const std::string& reason = "was told to stop");
  // Until the job ends; gives its first error, or nothing. An interrupt stops the pserver.
  std::string wait();
  void wait_at_most(Seconds patience);
  // Takes the message and serves it on the calling thread, if the pserver is idle and has handled
  // just that many events from its network. Otherwise returns false.
  bool handle_here(Link link, Message& message, int64_t after_events);

 private:
  void serve(RealNetwork& network, HostOptions options);

  std::string address_;
  std::unique_ptr<MetricsPage> metrics_;
  std::mutex host_mutex_;  // held by the thread that runs the host, and taken before mutex_
  Host* host_ = nullptr;   // while it serves
  int64_t events_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string stop_reason_;
  std::optional<std::string> failure_;  // set once the job has ended
  std::thread thread_;
};

}  // namespace cleave
