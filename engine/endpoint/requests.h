#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "engine/data/raw_rows.h"

// From the bytes of a request to a batch. These throw a Refusal or a BadLine.
namespace cleave::endpoint {

inline constexpr const char* kOutputName = "prediction";
inline constexpr size_t kMostLevels = 32;  // of a request's JSON

struct RequestLimits {
  int64_t bytes = 0;
  int64_t rows = 0;

  void check_rows(int64_t count) const;
  // An element can take one byte in a request, and takes up to 80 on its way into a batch.
  [[nodiscard]] int64_t elements() const;
  void check_elements(int64_t count) const;
  // The shared cells count once for each row, since that is the work that they cause.
  Feed batch_within(data::RawRows& raw) const;
};

struct Request {
  Feed batch;
  bool wants_probabilities = false;
  // In the Open Inference Protocol.
  std::string model;
  std::string version;
  std::string id;
  bool wants_binary = false;
};

// {"rows": [...], "shared": {...}, "probabilities": false}
Request parse_plain(std::string_view body, const data::RowFormat& format,
                    const RequestLimits& limits);
// The Open Inference Protocol's. Binary tensors may follow the first `json_bytes`.
Request parse_infer_json(std::string_view body, std::optional<size_t> json_bytes,
                         const data::RowFormat& format, const RequestLimits& limits);
Request parse_infer_message(std::string_view message, const data::RowFormat& format,
                            const RequestLimits& limits);

}  // namespace cleave::endpoint
