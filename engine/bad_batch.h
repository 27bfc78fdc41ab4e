#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "framework/base/error.h"
#include "framework/runtime/value.h"

namespace cleave {

// A batch gave NaN or infinity. It changed no weight, and the trainer can go on.
class BadBatch : public NotFinite {
 public:
  BadBatch(const std::string& message, int64_t step, Feed batch)
      : NotFinite(message), step_(step), batch_(std::make_shared<Feed>(std::move(batch))) {}

  // The step that it would have been, counting from 1.
  [[nodiscard]] int64_t step() const { return step_; }
  [[nodiscard]] const Feed& batch() const { return *batch_; }

 private:
  int64_t step_;
  std::shared_ptr<const Feed> batch_;
};

}  // namespace cleave
