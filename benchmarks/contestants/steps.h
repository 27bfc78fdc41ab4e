#pragma once

#include <chrono>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "framework/base/file.h"
#include "framework/runtime/tensor.h"
#include "framework/tables/id_index.h"

// What the C++ contestants get from native.py.
namespace cleave::benchmarks {

inline constexpr int64_t kBatchSize = 1024;
inline constexpr int64_t kDim = 16;

// The distinct ids of each batch in the file.
inline std::vector<Tensor> read_steps(const std::filesystem::path& path) {
  const File file = File::open(path);
  std::vector<int64_t> ids(kBatchSize * 26);
  std::vector<int64_t> positions(ids.size());
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(ids));
  std::vector<Tensor> steps;
  IdIndex index;
  for (int64_t at = 0; at < file.size(); at += std::ssize(bytes)) {
    file.read(at, bytes);
    index.reset(std::ssize(ids));
    index.insert(ids, positions);
    steps.push_back(Tensor::of<int64_t>({index.size()}, index.ids()));
  }
  return steps;
}

inline double seconds_of(auto work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace cleave::benchmarks
