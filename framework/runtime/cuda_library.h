#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "framework/runtime/device.h"

namespace cleave {

enum class Precision : uint8_t { kFloat32, kTf32, kBfloat16 };

// What libcleave_cuda.so exports, as `cleave_cuda_library`. It shares classes with its caller, so
// the two must come from one release.
struct CudaLibrary {
  const char* version;
  // Throws if there is none.
  int (*count_gpus)();
  std::shared_ptr<Device> (*open)(int gpu, Precision precision);
};

}  // namespace cleave
