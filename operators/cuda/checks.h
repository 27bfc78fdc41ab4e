#pragma once

#include <algorithm>

#include "operators/cuda/gpu_op.h"
#include "operators/cuda/launch.h"

namespace cleave::cuda {

template <typename T, typename IsBad>
void raise_if_any(GpuOp& op, int input, IsBad is_bad, const Flag& flag) {
  const T* x = op.in<T>(input);
  int* raised = flag.address();
  for_each(op.queue, op.size(input), [=] __device__(int64_t i) {
    if (is_bad(x[i])) Flag::raise(raised);
  });
}

// Waits for the GPU only if the host lacks the input, as it seldom does ids and labels.
template <typename T, typename IsBad>
bool has_any(GpuOp& op, int input, IsBad is_bad) {
  const Tensor& x = op.input(input).data;
  if (Queue::is_on_host(x)) return std::ranges::any_of(x.read<T>(), is_bad);
  const Flag flag(op.queue);
  raise_if_any<T>(op, input, is_bad, flag);
  return flag.is_raised();
}

struct Outside {
  CLEAVE_HOST_DEVICE bool operator()(int64_t x) const { return x < first || x >= end; }

  int64_t first;
  int64_t end;
};

}  // namespace cleave::cuda
