#pragma once

#include <memory>
#include <vector>

#include "framework/base/thread_pool.h"
#include "framework/runtime/device.h"

namespace cleave {

// What a trainer process computes on: its threads, and a device for each replica.
class Workers {
 public:
  // `first` is the first replica's number among all trainers.
  Workers(int replicas, int threads, const DeviceOptions& device, int first)
      : pool_(threads), bfloat16_(device.is_bfloat16()) {
    for (int replica = 0; replica < replicas; ++replica) {
      devices_.push_back(open_device(device, first + replica));
    }
  }

  [[nodiscard]] ThreadPool* pool() { return &pool_; }
  [[nodiscard]] bool is_bfloat16() const { return bfloat16_; }
  // Null on the CPU.
  [[nodiscard]] Device* device(int replica) const {
    return devices_[replica % devices_.size()].get();
  }

 private:
  std::vector<std::shared_ptr<Device>> devices_;
  ThreadPool pool_;
  bool bfloat16_;
};

}  // namespace cleave
