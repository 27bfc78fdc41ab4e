#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "engine/endpoint/requests.h"

// The Open Inference Protocol's inputs, each of which is a column of raw cells.
namespace cleave::endpoint {

struct InputTensor {
  std::string_view name;
  std::string_view datatype;
  std::vector<int64_t> shape;
  data::Cells elements;  // row by row

  // Throws unless it has a name in UTF-8, and a datatype that can be read.
  void check_kind() const;
  // From the protocol's binary form. Text points into the bytes. The request has `earlier` elements
  // in other tensors.
  void read_binary(std::string_view bytes, int64_t earlier, const RequestLimits& limits);
};

// A tensor of one row among longer ones is shared by all rows. One with several elements in each
// row holds lists.
Feed batch_of_tensors(const std::vector<InputTensor>& tensors, data::RawRows& raw,
                      const RequestLimits& limits);

}  // namespace cleave::endpoint
