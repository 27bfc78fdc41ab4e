// Which kernel runs each op, and which ops are left to the host.
#include "framework/ir/structural_ops.h"
#include "operators/cuda/gpu_op.h"

namespace cleave::cuda {
namespace {

void on_host(GpuOp& op) { op.on_host(); }

// All that is sent in one exchange comes down within one wait.
void send(GpuOp& op) {
  op.start_downloads();
  op.on_host();
}

void exchange(GpuOp& op) {
  send(op);
  op.queue.finish_downloads();
}

}  // namespace

const Kernels& all_kernels() {
  static const Kernels all = [] {
    Kernels kernels{{ops::kSend, send},
                    {ops::kPrefetch, send},
                    {ops::kExchange, exchange},
                    {ops::kReduce, exchange},
                    {ops::kAllReduce, exchange}};
    for (const auto add :
         {add_along_kernels, add_element_kernels, add_layout_kernels, add_list_kernels,
          add_product_kernels, add_reduction_kernels, add_row_kernels, add_update_kernels}) {
      add(kernels);
    }
    for (const char* name :
         {// Views, which touch no element.
          ops::kIdentity, ops::kReshape, ops::kScaleGradient, "stop_gradient", ops::kAsSparse,
          ops::kIfTraining, ops::kCount,
          // A few numbers, which the host has or needs.
          "constant", "auc", ops::kGroupScores, "group_auc", ops::kDrawIds, ops::kNanIfZero,
          "check_logits", "clip_factor", "warmup", "exponential_decay", "piecewise_decay",
          "cosine_decay", ops::kIncrement, ops::kSkipIfZero,
          // The parts of messages, which are in host memory.
          ops::kRecv, ops::kSplit, ops::kSplitIds, ops::kMergeIds, ops::kPlaceSamples,
          "own_samples",
          // What only a pserver runs.
          ops::kShares, ops::kMerge, ops::kListenAndServe}) {
      kernels.emplace(name, on_host);
    }
    return kernels;
  }();
  return all;
}

}  // namespace cleave::cuda
