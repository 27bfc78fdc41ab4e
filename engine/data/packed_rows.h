#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "engine/data/schema.h"
#include "framework/runtime/value.h"

namespace cleave::data {

// A sample on its way to a batch is a string of bytes, which can be shuffled and moved as one: a
// bit for each input that lacked a number, then the values of each dense input and the size of each
// ragged one, and then the values of those.
struct Packing {
  explicit Packing(const std::vector<Input>& inputs);

  using Gaps = uint64_t;
  static Gaps gap_in(size_t input) { return Gaps{1} << (input % 64); }

  std::vector<size_t> offsets;  // of each input, and of the end of the fixed part
};

template <typename T>
T load(const char* place) {
  T value;
  std::memcpy(&value, place, sizeof(value));
  return value;
}

template <typename T>
void store(char* place, T value) {
  std::memcpy(place, &value, sizeof(value));
}

// Turns packed samples into batches.
class BatchBuilder {
 public:
  // The inputs must outlive it.
  explicit BatchBuilder(const std::vector<Input>& inputs);

  void add(std::string_view sample);
  // The inputs in which a sample since the last batch has a 0 for a missing number.
  [[nodiscard]] Names gaps() const;
  // The samples since the last call.
  Feed finish();

 private:
  struct Values {
    std::string bytes;
    std::vector<int64_t> ends;  // of a ragged input's samples, in bytes
  };

  const std::vector<Input>& inputs_;
  Packing packing_;
  std::vector<Values> values_;
  Packing::Gaps gaps_ = 0;
  int64_t rows_ = 0;
};

}  // namespace cleave::data
