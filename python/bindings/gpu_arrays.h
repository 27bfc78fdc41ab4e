#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "framework/runtime/tensor.h"

// Arrays in GPU memory, to and from any DLPack library. All of these need the GIL.
//
// A copy follows the work that the array's library has queued, and is complete when it returns.
namespace cleave::python {

namespace nb = nanobind;

// The GPU that holds the object, if it is such an array.
std::optional<int> gpu_of(nb::handle object);

// A NumPy array with the same dtype and strides.
nb::object copy_to_host(nb::handle object);
// A copy on the same GPU, unless the array has another dtype or is not row-major.
std::optional<Tensor> copy_on_gpu(nb::handle object, DType dtype);
// A cleave.GpuArray.
nb::object to_gpu_array(const Tensor& tensor, int gpu);

}  // namespace cleave::python
