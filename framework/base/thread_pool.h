#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <memory>

namespace cleave {

// `slot` is below parallel_threads(), is 0 on the caller's thread, and is no other call's of this
// loop at the same time.
using ParallelWork = absl::FunctionRef<void(int64_t index, int slot)>;

// Calls `work` with each index below `count`, on the pool that this thread uses, or on this thread
// alone. Indices are taken in order by whichever thread is free, the caller's first, so a short
// loop never waits for a thread to wake. After an error no further call begins, and that of the
// lowest index is thrown.
void parallel_for(int64_t count, const ParallelWork& work);

// The threads that parallel_for has here. Within a loop that keeps them all busy, that is one.
int parallel_threads();

// Cuts 0 to `count` into ranges of `least` or more, a few for each thread, and calls work(first,
// end). The cuts depend on the threads, so the result must not depend on the cuts.
void parallel_ranges(int64_t count, int64_t least,
                     const absl::FunctionRef<void(int64_t first, int64_t end)>& work);

// Calls `work` with each number below `parts`. A thread first takes the same one in every such
// loop, so that what a part uses stays in one cache. If several throw, any one's error is thrown.
void parallel_parts(int parts, const absl::FunctionRef<void(int part)>& work);

// Threads for parallel_for. The child of a fork does without.
class ThreadPool {
 public:
  static constexpr int kMostThreads = 1024;

  // The caller of a loop counts as one. Throws if the number is out of range.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  [[nodiscard]] int threads() const { return threads_; }

  // While this lives, the loops of the thread that made it run on the pool. Any number of threads
  // can use one pool.
  class Use {
   public:
    explicit Use(ThreadPool* pool);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

   private:
    ThreadPool* before_;
  };

 private:
  friend void parallel_for(int64_t count, const ParallelWork& work);
  class Helpers;

  int threads_;
  std::unique_ptr<Helpers> helpers_;
};

}  // namespace cleave
