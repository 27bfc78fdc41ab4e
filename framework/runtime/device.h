#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "framework/base/error.h"
#include "framework/runtime/tensor.h"

namespace cleave {

class KernelContext;
struct OpDef;

struct DeviceOptions {
  std::string name = "cpu";           // or "cuda", or "cuda:N"
  std::string precision = "float32";  // of matrix products: or "bfloat16", or on a GPU "tf32"

  [[nodiscard]] bool is_bfloat16() const { return precision == "bfloat16"; }
};

// A GPU has failed or is full. Unlike a bad batch, that ends the job.
class DeviceError : public Error {
 public:
  using Error::Error;
};

// One thread's queue of work on a GPU. The values that its kernels make stay there until something
// reads their bytes, so nothing else needs to know where a value is.
class Device {
 public:
  virtual ~Device() = default;

  virtual void run(const OpDef& def, KernelContext& op) = 0;
  // Waits for the ops so far, whose failure would otherwise show only when a value is read.
  virtual void finish() = 0;

  // The rest is for the arrays of other libraries. A copy is complete when its call returns.
  [[nodiscard]] virtual int number() const = 0;
  // The CUDA stream on which the copies read and write.
  [[nodiscard]] virtual uintptr_t stream() const = 0;
  // This GPU is the thread's current one while the result lives.
  [[nodiscard]] virtual std::shared_ptr<void> make_current() const = 0;
  // Waits for what every library of this process has queued on this GPU.
  virtual void wait_for_all_streams() const = 0;
  virtual std::shared_ptr<void> allocate(size_t bytes) = 0;
  virtual Tensor copy_from(const void* address, DType dtype, const Shape& shape) = 0;
  virtual void copy_to(void* address, const Tensor& tensor) = 0;
};

// Null for the CPU. Plain "cuda" gives trainer t the GPU t modulo their count.
// Throws if the options are wrong, or there is no such GPU.
std::shared_ptr<Device> open_device(const DeviceOptions& options, int trainer = 0);

}  // namespace cleave
