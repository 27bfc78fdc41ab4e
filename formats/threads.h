#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <vector>

namespace cleave::data {

// The cores that this process may use, up to as many as one thread can keep supplied with text.
inline size_t parsing_threads() {
  constexpr int kMost = 8;
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return kMost;
  return std::min(CPU_COUNT(&cores), kMost);
}

// Calls `work` with each number below `count`, on that many threads, of which the caller's is one.
// After an error no further call begins, and that of the lowest number is thrown.
inline void in_parallel(size_t count, const std::function<void(size_t)>& work) {
  std::vector<std::exception_ptr> errors(count);
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t number = 0; (number = next++) < count;) {
      try {
        work(number);
      } catch (...) {
        errors[number] = std::current_exception();
        next = count;
      }
    }
  };
  std::vector<std::future<void>> others;
  while (others.size() + 1 < std::min(parsing_threads(), count)) {
    others.push_back(std::async(std::launch::async, take_turns));
  }
  take_turns();
  others.clear();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace cleave::data
