#include <string>

#include "operators/cuda/gpu_op.h"
#include "operators/operators.h"

extern "C" [[gnu::visibility("default")]] const char* cleave_cuda_missing_ops() {
  static std::string names;
  names.clear();
  cleave::OpRegistry registry;
  cleave::add_operators(registry);
  for (const cleave::OpDef* def : registry.all()) {
    if (!cleave::cuda::all_kernels().contains(def->name)) names.append(def->name).append(" ");
  }
  return names.c_str();
}
