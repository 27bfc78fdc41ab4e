// The device that the library hands out.
#include <string_view>

#include "framework/runtime/cuda_library.h"
#include "operators/cuda/gpu_op.h"
#include "operators/cuda/lender.h"

namespace cleave::cuda {
namespace {

// Counts, rates and their quotients are quicker to work out than to launch, and the host reads
// them.
bool is_host_arithmetic(const KernelContext& op) {
  if (op.outputs() != 1 || op.output_var().persistent() || op.output_var().type.shape.rank() > 0) {
    return false;
  }
  for (int i = 0; i < op.inputs(); ++i) {
    if (op.input_var(i).type.shape.rank() > 0 || !Queue::is_on_host(op.input(i).data)) return false;
  }
  return true;
}

class Gpu final : public Device {
 public:
  Gpu(int gpu, Precision precision)
      : queue_(std::make_shared<Queue>(gpu)),
        blas_(*queue_, precision),
        lender_(std::make_shared<Lender>(gpu)) {}

  void run(const OpDef& def, KernelContext& context) override {
    const auto kernel = all_kernels().find(def.name);
    if (kernel == all_kernels().end()) fail("this op has no kernel for a GPU");
    const OnGpu on(number());
    last_op_ = kernel->first;
    GpuOp op(def, context, *queue_, blas_);
    !def.has(kHasEffect) && is_host_arithmetic(op) ? op.on_host() : kernel->second(op);
  }

  void finish() override {
    try {
      queue_->wait();
    } catch (const DeviceError& error) {
      throw DeviceError(fmt::format("after {}: {}", last_op_, error.what()));
    }
  }

  [[nodiscard]] int number() const override { return queue_->gpu(); }
  [[nodiscard]] uintptr_t stream() const override {
    return reinterpret_cast<uintptr_t>(queue_->stream());
  }

  [[nodiscard]] std::shared_ptr<void> make_current() const override {
    return std::make_shared<OnGpu>(number());
  }

  void wait_for_all_streams() const override {
    const OnGpu on(number());
    check(cudaDeviceSynchronize());
  }

  std::shared_ptr<void> allocate(size_t bytes) override {
    const OnGpu on(number());
    return lender_->lend(bytes);
  }

  Tensor copy_from(const void* address, DType dtype, const Shape& shape) override {
    const OnGpu on(number());
    Tensor tensor = queue_->make(dtype, shape);
    queue_->copy(queue_->place(tensor), address, tensor.size() * size_of(dtype));
    queue_->wait();
    return tensor;
  }

  void copy_to(void* address, const Tensor& tensor) override {
    const OnGpu on(number());
    queue_->write(address, tensor);
  }

 private:
  std::shared_ptr<Queue> queue_;
  Blas blas_;
  std::shared_ptr<Lender> lender_;
  std::string_view last_op_ = "no op";
};

int count_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    fail("device 'cuda' needs an NVIDIA GPU with a driver for CUDA {}, and none was found ({})",
         CUDART_VERSION / 1000, cudaGetErrorString(status));
  }
  return count;
}

std::shared_ptr<Device> open(int gpu, Precision precision) {
  return std::make_shared<Gpu>(gpu, precision);
}

}  // namespace
}  // namespace cleave::cuda

extern "C" [[gnu::visibility("default")]] const cleave::CudaLibrary cleave_cuda_library{
    CLEAVE_VERSION, cleave::cuda::count_gpus, cleave::cuda::open};
