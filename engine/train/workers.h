#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "framework/runtime/device.h"

namespace cleave {

// One thread for each replica, the caller's among them. Whichever is free takes the next task, so a
// short one never waits for a thread to wake.
class Workers {
 public:
  // `first` is the first replica's number among all trainers.
  Workers(int count, const DeviceOptions& device, int first);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  // Null on the CPU.
  [[nodiscard]] Device* device(int replica) const { return devices_[replica].get(); }

  // Runs the task for replicas 0 to count - 1. Once all have ended, throws the lowest one's error.
  void run(int count, const std::function<void(int replica)>& task);

 private:
  void work();
  void take_tasks(std::unique_lock<std::mutex>& lock);

  std::vector<std::shared_ptr<Device>> devices_;
  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable finished_;
  const std::function<void(int)>* task_ = nullptr;
  int count_ = 0;
  int taken_ = 0;
  int unfinished_ = 0;
  bool closing_ = false;
  std::vector<std::exception_ptr> errors_;
  std::vector<std::thread> threads_;
};

}  // namespace cleave
