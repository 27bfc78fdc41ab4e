#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "engine/data/row_encoder.h"
#include "engine/data/stream.h"

namespace cleave::data {

// All that says how sources become samples. It does not change, so threads share it.
struct Reading {
  Reading(Sources sources, Schema schema, std::vector<Input> inputs,
          std::optional<Stream> stream = {});
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;

  Sources sources;
  std::optional<Stream> stream;  // in their place
  Schema schema;
  std::vector<Input> inputs;
  Expected expected;
  RowEncoder encoder;
};

// The samples of one source, in its own order. Text stays text, so that a trainer parses only its
// own share. A table's rows are packed at once, while their columns are at hand.
class SourceSamples {
 public:
  // Null if the source has no sample, and so cannot lack a column. The reading must outlive it.
  static std::unique_ptr<SourceSamples> open(const Reading& reading, const Source& source,
                                             const Opening& opening);
  virtual ~SourceSamples() = default;

  // The bytes last until the next call, and the tag as long as the binding.
  virtual bool next(SampleView& sample) = 0;
  [[nodiscard]] const std::shared_ptr<const Binding>& binding() const { return binding_; }

 protected:
  std::shared_ptr<const Binding> binding_;
};

}  // namespace cleave::data
