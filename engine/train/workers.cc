#include "engine/train/workers.h"

namespace cleave {

Workers::Workers(int count) : errors_(count) {
  for (int replica = 1; replica < count; ++replica)
    threads_.emplace_back(&Workers::work, this, replica);
}

Workers::~Workers() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  started_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::attempt(int replica) {
  errors_[replica] = nullptr;
  try {
    (*task_)(replica);
  } catch (...) {
    errors_[replica] = std::current_exception();
  }
}

void Workers::work(int replica) {
  std::unique_lock lock(mutex_);
  for (uint64_t done = 0;; done = round_) {
    started_.wait(lock, [&] { return closing_ || round_ != done; });
    if (closing_) return;
    if (replica >= count_) continue;
    lock.unlock();
    attempt(replica);
    lock.lock();
    if (--unfinished_ == 0) finished_.notify_one();
  }
}

void Workers::run(int count, const std::function<void(int)>& task) {
  if (count == 1) {
    task(0);
    return;
  }
  std::unique_lock lock(mutex_);
  task_ = &task;
  count_ = count;
  unfinished_ = count - 1;
  ++round_;
  lock.unlock();
  started_.notify_all();
  attempt(0);
  lock.lock();
  finished_.wait(lock, [&] { return unfinished_ == 0; });
  for (int replica = 0; replica < count; ++replica) {
    if (errors_[replica]) std::rethrow_exception(errors_[replica]);
  }
}

}  // namespace cleave
