#pragma once

#include <string_view>
#include <unordered_map>

#include "framework/ir/op_def.h"
#include "framework/runtime/kernel_context.h"
#include "operators/cuda/blas.h"
#include "operators/cuda/queue.h"

namespace cleave::cuda {

// What a GPU kernel sees. Its pointers are the GPU's, and shapes are known on the host.
class GpuOp : public KernelContext {
 public:
  GpuOp(const OpDef& def, KernelContext& context, Queue& queue, Blas& blas)
      : KernelContext(context), queue(queue), blas(blas), def_(&def), context_(&context) {}

  template <typename T = float>
  const T* in(int input) {
    return reinterpret_cast<const T*>(queue.place(movable_input(input).data));
  }
  // The offsets of a ragged input, or the ids of a sparse one.
  const int64_t* index(int input) {
    return reinterpret_cast<const int64_t*>(queue.place(movable_input(input).index));
  }
  [[nodiscard]] int64_t size(int i) const { return input(i).data.size(); }

  // Makes the output, with the lists or ids of `like`. The elements are not initialised.
  template <typename T = float>
  T* out(const Value& like, const Shape& shape) {
    output().index = like.index;
    output().data = queue.make(dtype_of<T>(), shape);
    return reinterpret_cast<T*>(queue.place(output().data));
  }
  template <typename T = float>
  T* out(const Value& like) {
    return out<T>(like, like.data.shape());
  }

  void start_downloads() {
    for (int i = 0; i < inputs(); ++i) {
      queue.start_download(input(i).data);
      queue.start_download(input(i).index);
    }
  }

  // Runs the CPU's kernel instead. For bad input, that has the words.
  void on_host() { def_->kernel(*context_); }

  Queue& queue;
  Blas& blas;

 private:
  const OpDef* def_;
  KernelContext* context_;
};

using Kernel = void (*)(GpuOp&);
using Kernels = std::unordered_map<std::string_view, Kernel>;

// Chooses by the first input.
template <Kernel kOnFloats, Kernel kOnIntegers>
void by_dtype(GpuOp& op) {
  op.input(0).data.dtype() == DType::kFloat32 ? kOnFloats(op) : kOnIntegers(op);
}

const Kernels& all_kernels();

void add_along_kernels(Kernels& kernels);
void add_element_kernels(Kernels& kernels);
void add_layout_kernels(Kernels& kernels);
void add_list_kernels(Kernels& kernels);
void add_product_kernels(Kernels& kernels);
void add_reduction_kernels(Kernels& kernels);
void add_row_kernels(Kernels& kernels);
void add_update_kernels(Kernels& kernels);

}  // namespace cleave::cuda
