#pragma once

#include <sched.h>

#include <algorithm>

namespace cleave::data {

// The cores that this process may use, up to as many as one thread can keep supplied with text.
inline size_t parsing_threads() {
  constexpr int kMost = 8;
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return kMost;
  return std::min(CPU_COUNT(&cores), kMost);
}

}  // namespace cleave::data
