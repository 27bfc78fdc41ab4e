#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "framework/runtime/value.h"

namespace cleave {

// One pass over the data, as one trainer process sees it.
struct Pass {
  int64_t epoch = 0;
  int rank = 0;
  int world_size = 1;
  int64_t first_batch = 0;  // the batches before this one were used before a restart
};

// Where a trainer gets its batches. It is called from one thread, the trainer's caller's.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // Begins a pass, abandoning any that is under way.
  virtual void start(const Pass& pass) = 0;
  // The next batch, or nothing at the end of the pass.
  virtual std::optional<Feed> next() = 0;
  // Equal for two sources only if they give the same batches in every pass, so that a saved
  // position applies. Empty if that cannot be known; `first_batch` is then always 0.
  [[nodiscard]] virtual std::string identity() const { return {}; }
};

}  // namespace cleave
