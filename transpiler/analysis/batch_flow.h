#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "framework/ir/op_def.h"
#include "framework/ir/program.h"

namespace cleave {

// How a forward value depends on the batch, and so what it is when the batch is divided.
enum class Flow : uint8_t {
  kShared,     // not at all: the same on every trainer
  kPerSample,  // it has the batch axis
  kBatchSum,   // a sum over the samples: the parts add up to the whole
  kFinished,   // computed from batch sums and shared values
  kOpaque,     // from the samples to no batch axis, in some other way
};

// Some results as a function of values that can be combined over batches and trainers.
struct Summary {
  Names sums;
  Names opaque;
  Names shared;
  std::vector<Op> finishing;  // from those to the results
};

class BatchFlow {
 public:
  BatchFlow(const Program& program, std::span<const Op> forward, const OpRegistry& registry);

  [[nodiscard]] Flow of(std::string_view name) const;
  // Null for inputs and persistent variables.
  [[nodiscard]] const Op* writer(std::string_view name) const;
  // Whether a sample's output, or its share of a sum, depends on the other samples.
  [[nodiscard]] bool mixes_samples(const Op& op) const;
  // Whether such an op can be given what it needs of the other trainers' samples.
  [[nodiscard]] bool can_join(const Op& op) const;
  // A per-sample value from which `name`, which is not shared, was computed.
  [[nodiscard]] std::string samples_behind(std::string name) const;
  // No result may be per sample.
  [[nodiscard]] Summary summarize(const Names& results) const;

 private:
  [[nodiscard]] bool reads(const Op& op, Flow flow) const;

  const OpRegistry* registry_;
  std::set<std::string> unknown_shapes_;  // of sums
  std::vector<Op> forward_;
  std::map<std::string, Flow, std::less<>> flows_;
  std::map<std::string, size_t, std::less<>> writers_;
};

}  // namespace cleave
