#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "tests/cuda/emulator/emulator.h"

namespace cub {

struct DeviceRadixSort {
  template <typename Value>
  static cudaError_t SortPairs(void* room, size_t& bytes, const uint64_t* keys, uint64_t* keys_out,
                               const Value* values, Value* values_out, int count, int first_bit,
                               int end_bit, cudaStream_t stream) {
    using cleave::emulator::is_allocated;
    bytes = count * (sizeof(uint64_t) + sizeof(Value));
    if (room == nullptr) return cudaSuccess;
    if (keys == keys_out || values == values_out || first_bit >= end_bit || end_bit > 64 ||
        !is_allocated(stream, room, bytes) ||
        !is_allocated(stream, keys_out, count * sizeof(uint64_t)) ||
        !is_allocated(stream, values_out, count * sizeof(Value))) {
      return cudaErrorInvalidValue;
    }
    return cleave::emulator::launch(stream, {}, [=] {
      std::vector<int> order(count);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {}, [=](int i) {
        return keys[i] << (64 - end_bit) >> (64 - end_bit + first_bit);
      });
      for (int i = 0; i < count; ++i) {
        keys_out[i] = keys[order[i]];
        values_out[i] = values[order[i]];
      }
    });
  }
};

}  // namespace cub
