#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <span>

// A stand-in for two GPUs, on which the backend's own source runs as plain C++. It is strict where
// a GPU is: the host cannot touch device memory nor a kernel the host's, fresh memory holds NaN,
// threads run in no helpful order, and work is put off until something waits for it.
namespace cleave::emulator {

// `arguments` are searched for addresses that the stream's GPU cannot reach.
cudaError_t launch(cudaStream_t stream, std::span<const std::byte> arguments,
                   std::function<void()> kernel);

// Whether these bytes lie within one allocation of the stream's GPU.
bool is_allocated(cudaStream_t stream, const void* address, size_t bytes);

}  // namespace cleave::emulator
