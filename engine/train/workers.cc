#include "engine/train/workers.h"

namespace cleave {

Workers::Workers(int count, const DeviceOptions& device, int first) : errors_(count) {
  for (int replica = 0; replica < count; ++replica) {
    devices_.push_back(open_device(device, first + replica));
  }
  for (int thread = 1; thread < count; ++thread) threads_.emplace_back(&Workers::work, this);
}

Workers::~Workers() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  started_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::take_tasks(std::unique_lock<std::mutex>& lock) {
  while (taken_ < count_) {
    const int replica = taken_++;
    lock.unlock();
    errors_[replica] = nullptr;
    try {
      (*task_)(replica);
    } catch (...) {
      errors_[replica] = std::current_exception();
    }
    lock.lock();
    --unfinished_;
  }
}

void Workers::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    started_.wait(lock, [&] { return closing_ || taken_ < count_; });
    if (closing_) return;
    take_tasks(lock);
    if (unfinished_ == 0) finished_.notify_one();
  }
}

void Workers::run(int count, const std::function<void(int)>& task) {
  if (count == 1) {
    task(0);
    return;
  }
  std::unique_lock lock(mutex_);
  task_ = &task;
  count_ = unfinished_ = count;
  taken_ = 0;
  started_.notify_all();
  take_tasks(lock);
  finished_.wait(lock, [&] { return unfinished_ == 0; });
  for (int replica = 0; replica < count; ++replica) {
    if (errors_[replica]) std::rethrow_exception(errors_[replica]);
  }
}

}  // namespace cleave
