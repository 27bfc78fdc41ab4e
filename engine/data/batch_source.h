#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "framework/base/marks.h"
#include "framework/runtime/value.h"

namespace cleave {

// How a pass is cut into batches.
struct Batching {
  int64_t batch_size = 0;
  // Shares the end of a pass evenly between its last two steps.
  bool even_end = false;
};

// A part of a pass that was trained on with another batch size, or another number of trainers.
struct Deal {
  Batching batching;
  std::vector<int64_t> batches;  // that each of those trainers used
};

// One pass over the data, as one trainer process sees it.
struct Pass {
  int64_t epoch = 0;
  int rank = 0;
  int world_size = 1;
  int64_t first_batch = 0;  // the batches before this one were used before a restart
  // The pass is of the samples that these left. Each dealt out what those before it had left.
  std::vector<Deal> earlier;
  Marks marks;  // of a stream: where each of its parts goes on
};

// Where a sample of one batch came from, by its place in the batch: "train.csv, line 7".
using Origins = std::function<std::string(int64_t sample)>;

// Where a trainer gets its batches. It is called from one thread, the trainer's caller's.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // Begins a pass, abandoning any that is under way.
  virtual void start(const Pass& pass) = 0;
  // The next batch, or nothing at the end of the pass.
  virtual std::optional<Feed> next() = 0;
  // Of the latest batch, for messages; it may be empty. It can be kept as long as the source.
  [[nodiscard]] virtual Origins origins() const { return {}; }
  // Equal for two sources only if they give the same batches in every pass, so that a saved
  // position applies. If it is empty, `first_batch` is always 0: the source holds this trainer's
  // own batches, and is known again by its first one.
  [[nodiscard]] virtual std::string identity() const { return {}; }
  // With a batch size, the source heeds `earlier`, and its identity is that of its samples.
  [[nodiscard]] virtual Batching batching() const { return {}; }
  // Another source of the same batches, with a pass of its own, so that this process can read the
  // share of a trainer that has died. This one outlives it.
  [[nodiscard]] virtual std::unique_ptr<BatchSource> fork() const { return nullptr; }
  [[nodiscard]] virtual bool can_fork() const { return false; }
  // The identity in checkpoints that have no batching in their positions.
  [[nodiscard]] virtual std::string former_identity() const { return {}; }

  // For a source with no identity: the batches in a pass, or 0 if unknown; and whether `start` goes
  // back to the first, as it does not in an iterator.
  [[nodiscard]] virtual int64_t length() const { return 0; }
  [[nodiscard]] virtual bool rewinds() const { return true; }

  // A stream has no end, and a name by which checkpoints know it; for other sources this is empty.
  // Each of its parts belongs to one trainer of the pass. When `next` gives nothing, it has waited
  // a moment in vain, and can be called again.
  [[nodiscard]] virtual std::string stream_name() const { return {}; }
  // Those that a stream's latest batch has moved.
  [[nodiscard]] virtual Marks moved_marks() const { return {}; }
  // Stops reading ahead, until the next `start`.
  virtual void end_pass() {}
};

}  // namespace cleave
