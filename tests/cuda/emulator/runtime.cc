// The calls of the CUDA runtime that the backend makes.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <list>
#include <mutex>
#include <random>
#include <tuple>
#include <utility>

#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/emulator/memory.h"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
struct CUstream_st {
  [[nodiscard]] int64_t queued() const { return done + std::ssize(work); }
  void run_up_to(int64_t count) {
    while (done < count) {
      const std::function<void()> next = std::move(work.front());
      work.pop_front();
      ++done;
      next();
    }
  }

  int gpu = 0;
  std::deque<std::function<void()>> work;
  int64_t done = 0;
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  int64_t count = 0;
};

// Tests read and set these.
struct Dials {
  int64_t gpus = 2;
  int64_t memory_limit = INT64_MAX;
  int64_t failing_launch = -1;  // from that one on, every wait fails
  int64_t launches = 0;
  int64_t launches_on_second_gpu = 0;
  int64_t waits = 0;
  int64_t allocations = 0;
  int64_t bytes_up = 0;
  int64_t bytes_down = 0;
};
extern "C" {
[[gnu::visibility("default")]] Dials cleave_cuda_dials;
}

namespace cleave::emulator {
namespace {

constexpr int64_t kMemoryBytes = int64_t{4} << 30U;

Dials& dials = cleave_cuda_dials;
thread_local int current_gpu = 0;

struct Machine {
  void run(CUstream_st& stream) {
    if (stream.work.empty()) return;
    memory.set_open(true);
    stream.run_up_to(stream.queued());
    memory.set_open(false);
  }
  void run_all() {
    for (CUstream_st& stream : streams) run(stream);
  }

  std::mutex mutex;
  Memory memory;
  std::list<CUstream_st> streams;  // kept for good, since an event may still name one
  std::minstd_rand coin;
};

// CUDA unloads itself at exit, and a call that meets with that can crash.
Machine& the_machine() {
  static std::atomic<bool> is_unloaded = false;
  static auto* const machine = [] {
    std::ignore = std::atexit([] { is_unloaded = true; });
    return new Machine;
  }();
  if (is_unloaded) std::abort();
  return *machine;
}

auto locked(auto call) {
  const std::scoped_lock lock(the_machine().mutex);
  return call(the_machine());
}

cudaError_t after_wait() {
  ++dials.waits;
  const bool failed = dials.failing_launch >= 0 && dials.launches >= dials.failing_launch;
  return failed ? cudaErrorIllegalAddress : cudaSuccess;
}

cudaError_t allocate(void** address, int owner, size_t bytes) {
  return locked([&](Machine& machine) {
    if (owner != Memory::kPinned && std::cmp_greater(machine.memory.bytes_on_gpus() + bytes,
                                                     std::min(dials.memory_limit, kMemoryBytes))) {
      return cudaErrorMemoryAllocation;
    }
    ++dials.allocations;
    *address = machine.memory.allocate(owner, bytes);
    return cudaSuccess;
  });
}

}  // namespace

cudaError_t launch(cudaStream_t stream, std::span<const std::byte> arguments,
                   std::function<void()> kernel) {
  return locked([&](Machine& machine) {
    if (stream->gpu != current_gpu) return cudaErrorInvalidResourceHandle;
    for (size_t at = 0; at + sizeof(void*) <= arguments.size(); at += sizeof(void*)) {
      const void* word = nullptr;
      std::memcpy(static_cast<void*>(&word), &arguments[at], sizeof(void*));
      if (machine.memory.is_on_host(word) || machine.memory.owner_of(word, 1) == 1 - current_gpu) {
        return cudaErrorIllegalAddress;
      }
    }
    ++dials.launches;
    dials.launches_on_second_gpu += current_gpu;
    stream->work.push_back(std::move(kernel));
    return cudaSuccess;
  });
}

bool is_allocated(cudaStream_t stream, const void* address, size_t bytes) {
  return locked(
      [&](Machine& machine) { return machine.memory.owner_of(address, bytes) == stream->gpu; });
}

}  // namespace cleave::emulator

namespace emulator = cleave::emulator;
using emulator::locked;
using emulator::Machine;
using emulator::Memory;

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(emulator::dials.gpus);
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = emulator::current_gpu;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  emulator::current_gpu = gpu;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "an emulated error"; }
const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "cudaErrorIllegalAddress" : "cudaErrorInvalidValue";
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return emulator::allocate(address, emulator::current_gpu, bytes);
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  return emulator::allocate(address, Memory::kPinned, bytes);
}

cudaError_t cudaFree(void* address) {
  return locked([&](Machine& machine) {
    machine.run_all();
    machine.memory.free(address);
    return cudaSuccess;
  });
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = locked([](Machine& machine) { return &machine.streams.emplace_back(); });
  (*stream)->gpu = emulator::current_gpu;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  locked([&](Machine& machine) { machine.run(*stream); });
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return locked([&](Machine& machine) {
    machine.run(*stream);
    return emulator::after_wait();
  });
}

cudaError_t cudaDeviceSynchronize() {
  return locked([&](Machine& machine) {
    machine.run_all();
    return emulator::after_wait();
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  locked([&](Machine&) { *event = {stream, stream->queued()}; });
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  locked([&](Machine&) {
    stream->work.emplace_back([recorded = *event] { recorded.stream->run_up_to(recorded.count); });
  });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int byte, size_t bytes, cudaStream_t stream) {
  if (!emulator::is_allocated(stream, address, bytes)) return cudaErrorInvalidValue;
  return emulator::launch(stream, {}, [=] { std::memset(address, byte, bytes); });
}

// Host memory must be pinned. Half of the uploads run at once, ahead of any kernels that are
// queued.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return locked([&](Machine& machine) {
    const int target = machine.memory.owner_of(to, bytes);
    const int source = machine.memory.owner_of(from, bytes);
    if (target == Memory::kNowhere || source == Memory::kNowhere) return cudaErrorInvalidValue;
    stream->work.emplace_back([=] { std::memcpy(to, from, bytes); });
    if (target == Memory::kPinned) emulator::dials.bytes_down += static_cast<int64_t>(bytes);
    if (source == Memory::kPinned) emulator::dials.bytes_up += static_cast<int64_t>(bytes);
    if (source == Memory::kPinned && machine.coin() % 2 == 0) machine.run(*stream);
    return cudaSuccess;
  });
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

// For tests that play another library, with a stream of its own on the first GPU.
namespace {
cudaStream_t borrowers_stream() {
  static auto* const stream = locked([](Machine& all) { return &all.streams.emplace_back(); });
  return stream;
}
}  // namespace

extern "C" {
[[gnu::visibility("default")]] cudaError_t cleave_cuda_queue_zeroing(void* address, size_t bytes) {
  return cudaMemsetAsync(address, 0, bytes, borrowers_stream());
}
[[gnu::visibility("default")]] int cleave_cuda_queued_zeroings() {
  return static_cast<int>(borrowers_stream()->work.size());
}
}
