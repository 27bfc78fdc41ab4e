#include "framework/base/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <unsupported/Eigen/CXX11/ThreadPool>
#include <utility>
#include <vector>

#include "framework/base/owning_process.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace cleave {
namespace {

thread_local ThreadPool* used_pool = nullptr;
thread_local int own_part = 0;  // a helper's number in its pool, from 1

// A step is dozens of short loops, and to wake a thread for each would take longer than many do.
// Yielding leaves the core to any thread that has work, but is too slow for the shortest gaps.
void spin_until(const auto& is_over) {
  using std::chrono::microseconds;
  const auto start = std::chrono::steady_clock::now();
  while (!is_over()) {
    const auto spent = std::chrono::steady_clock::now() - start;
    if (spent > microseconds(300)) return;
    if (spent > microseconds(10)) std::this_thread::yield();
  }
}

// A thread's way to round, and whether it flushes subnormal numbers, as PyTorch can make it do.
#ifdef __x86_64__
unsigned float_mode() { return _mm_getcsr(); }
void set_float_mode(unsigned mode) { _mm_setcsr(mode); }
#else
unsigned float_mode() { return 0; }
void set_float_mode(unsigned /*mode*/) {}
#endif

// A helper that comes late may still hold this, but then finds no index and never calls `work`.
class Loop {
 public:
  Loop(int64_t count, const ParallelWork& work, ThreadPool* inner_pool)
      : count_(count), work_(&work), inner_pool_(inner_pool), unfinished_(count) {}

  void take_part(int slot) {
    const ThreadPool::Use use(inner_pool_);
    set_float_mode(float_mode_);
    for (int64_t index = 0; (index = next_++) < count_;) {
      try {
        if (index < failed_at_) (*work_)(index, slot);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        if (index < failed_at_) {
          failed_at_ = index;
          error_ = std::current_exception();
        }
      }
      if (--unfinished_ == 0) unfinished_.notify_one();
    }
  }

  void finish() {
    spin_until([&] { return unfinished_ == 0; });
    for (int64_t left = 0; (left = unfinished_) != 0;) unfinished_.wait(left);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  int64_t count_;
  const ParallelWork* work_;
  ThreadPool* inner_pool_;
  unsigned float_mode_ = float_mode();
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> unfinished_;
  std::atomic<int64_t> failed_at_ = count_;
  std::mutex mutex_;
  std::exception_ptr error_;
};

}  // namespace

class ThreadPool::Helpers {
 public:
  explicit Helpers(int count) : count_(count), pool_(count) {}

  void call(const std::shared_ptr<Loop>& loop, int64_t wanted) {
    for (int slot = 1; slot <= std::min<int64_t>(wanted, count_); ++slot) {
      pool_.Schedule([this, loop, slot] {
        --waiting_;
        own_part = pool_.CurrentThreadId() + 1;
        loop->take_part(slot);
        // A full queue runs the task on the caller's thread.
        if (pool_.CurrentThreadId() >= 0) spin_until([&] { return waiting_ > 0; });
      });
      ++waiting_;
    }
  }

  OwningProcess owner;

 private:
  int count_;
  std::atomic<int> waiting_ = 0;  // tasks in the queues
  Eigen::ThreadPool pool_;        // last, so that its threads end first
};

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  if (threads < 1 || threads > kMostThreads) {
    fail("threads must be from 1 to {}, not {}", kMostThreads, threads);
  }
  if (threads > 1) helpers_ = std::make_unique<Helpers>(threads - 1);
}

ThreadPool::~ThreadPool() {
  if (helpers_ && helpers_->owner.is_another()) std::ignore = helpers_.release();
}

ThreadPool::Use::Use(ThreadPool* pool) : before_(std::exchange(used_pool, pool)) {}

ThreadPool::Use::~Use() { used_pool = before_; }

int parallel_threads() { return used_pool == nullptr ? 1 : used_pool->threads(); }

void parallel_for(int64_t count, const ParallelWork& work) {
  ThreadPool* pool = used_pool;
  if (count <= 1 || parallel_threads() == 1 || pool->helpers_->owner.is_another()) {
    for (int64_t index = 0; index < count; ++index) work(index, 0);
    return;
  }
  const auto loop = std::make_shared<Loop>(count, work, count < pool->threads() ? pool : nullptr);
  pool->helpers_->call(loop, count - 1);
  loop->take_part(0);
  loop->finish();
}

void parallel_parts(int parts, const absl::FunctionRef<void(int part)>& work) {
  if (parts == 1) return work(0);
  std::vector<std::atomic_flag> taken(parts);
  parallel_for(parts, [&](int64_t /*index*/, int /*slot*/) {
    int part = own_part % parts;
    while (taken[part].test_and_set()) part = (part + 1) % parts;
    work(part);
  });
}

void parallel_ranges(int64_t count, int64_t least,
                     const absl::FunctionRef<void(int64_t first, int64_t end)>& work) {
  const int64_t threads = parallel_threads();
  int64_t ranges = std::min(count / std::max<int64_t>(least, 1), 4 * threads);
  if (threads == 1 || ranges <= 1) {
    work(0, count);
    return;
  }
  if (ranges > threads) ranges -= ranges % threads;
  parallel_for(ranges, [&](int64_t range, int /*slot*/) {
    work(range * count / ranges, (range + 1) * count / ranges);
  });
}

}  // namespace cleave
