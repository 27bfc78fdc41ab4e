#pragma once

#include <algorithm>

#include "framework/base/host.h"
#include "framework/base/thread_pool.h"

namespace cleave::data {

// The cores that this process may use, up to as many as one thread can keep supplied with text.
inline int parsing_threads() { return std::min(usable_cores(), 8); }

// parallel_for, on that many threads.
inline void in_parallel(size_t count, const ParallelWork& work) {
  ThreadPool pool(count > 1 ? parsing_threads() : 1);
  const ThreadPool::Use use(&pool);
  parallel_for(static_cast<int64_t>(count), work);
}

}  // namespace cleave::data
