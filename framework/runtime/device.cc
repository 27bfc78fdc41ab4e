#include "framework/runtime/device.h"

#include <dlfcn.h>

#include <charconv>
#include <cstdlib>
#include <optional>

#include "framework/runtime/cuda_library.h"

namespace cleave {
namespace {

Precision parse_precision(const std::string& name) {
  if (name == "float32") return Precision::kFloat32;
  if (name == "tf32") return Precision::kTf32;
  if (name == "bfloat16") return Precision::kBfloat16;
  fail("precision must be 'float32', 'tf32' or 'bfloat16', not '{}'", name);
}

std::optional<int> parse_gpu(const std::string& name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (name == "cuda") return std::nullopt;
  if (name.starts_with(kPrefix)) {
    int gpu = -1;
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data() + kPrefix.size(), end, gpu).ptr == end && gpu >= 0) return gpu;
  }
  fail("device must be 'cpu', 'cuda' or such as 'cuda:1', not '{}'", name);
}

// It is never unloaded, since values on a GPU can outlive their device.
const CudaLibrary& load_library() {
  const char* named = std::getenv("CLEAVE_CUDA_LIBRARY");  // NOLINT(concurrency-mt-unsafe)
  void* handle = dlopen(named != nullptr && *named != 0 ? named : "libcleave_cuda.so", RTLD_NOW);
  const void* symbol = handle == nullptr ? nullptr : dlsym(handle, "cleave_cuda_library");
  if (symbol == nullptr) {
    fail("device 'cuda' needs cuBLAS, and Cleave built where nvcc is found ({})",
         dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps it by thread.
  }
  const auto& library = *static_cast<const CudaLibrary*>(symbol);
  if (library.version != std::string_view(CLEAVE_VERSION)) {
    fail("libcleave_cuda.so is from Cleave {}, but this is {}", library.version, CLEAVE_VERSION);
  }
  return library;
}

}  // namespace

std::shared_ptr<Device> open_device(const DeviceOptions& options, int trainer) {
  const Precision precision = parse_precision(options.precision);
  if (options.name == "cpu") {
    if (precision == Precision::kTf32) fail("precision '{}' needs a GPU", options.precision);
    return nullptr;
  }
  const std::optional<int> gpu = parse_gpu(options.name);
  const CudaLibrary& library = load_library();
  const int count = library.count_gpus();
  if (gpu >= count) fail("there is no device '{}': the last is 'cuda:{}'", options.name, count - 1);
  return library.open(gpu.value_or(trainer % count), precision);
}

}  // namespace cleave
