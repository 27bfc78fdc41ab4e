#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "engine/bad_batch.h"
#include "engine/train/share_reader.h"
#include "engine/train/totals.h"
#include "engine/train/workers.h"
#include "framework/runtime/compiled_program.h"
#include "rpc/client/plan_client.h"
#include "rpc/client/replica_merge.h"

namespace cleave {

// Where a group's time has gone.
struct StepTimes {
  double input = 0;            // the prepare block
  double compute = 0;          // all others
  double waiting = 0;          // exchanges
  Profile* profile = nullptr;  // while it is set, each op's too
};

// The replicas of one process, each with its trainer program. They run side by side from one
// exchange to the next, and their exchanges travel as one.
class ReplicaGroup {
 public:
  // Where a replica is in a sequence of blocks.
  struct Cursor {
    size_t block = 0;
    size_t op = 0;
  };
  using Cursors = std::vector<Cursor>;

  // One batch on its way through the blocks. Several can be under way.
  struct Batch {
    std::vector<BatchPart> parts;  // one for each trainer process that the group stands for
    size_t shown = 0;              // the part that a message is about: the first, or one with a NaN
    int64_t samples = 0;
    int64_t step = 0;  // the steps applied before it, as far as is known
    std::vector<Scope> scopes;
    std::vector<int64_t> samples_of;  // -1 for a replica that sits the step out
    Cursors cursors;                  // in the blocks of its step

    void add_to(Totals& totals) const {
      for (size_t i = 0; i < scopes.size(); ++i) {
        if (samples_of[i] >= 0) totals.add(scopes[i], samples_of[i]);
      }
    }
    [[nodiscard]] const Feed& feed() const { return parts[shown].feed.value(); }
    [[nodiscard]] const Origins& origins() const { return parts[shown].origins; }
  };

  // Runs the programs as `optimize` gives them. `kept` names the values that will be read from the
  // scopes.
  ReplicaGroup(std::vector<Program> programs, const Names& kept, bool training, Workers& workers,
               PlanClient& client, StepTimes* times = nullptr,
               std::optional<ReplicaMerge> merge = {});

  [[nodiscard]] int replicas() const { return static_cast<int>(programs_.size()); }
  [[nodiscard]] const Program& program() const { return programs_[0].program(); }
  // The batch for callers that have only one under way.
  [[nodiscard]] Batch& batch() { return batch_; }

  // Checks the feeds, deals each one's samples to as many replicas, and finds their distinct ids.
  void prepare(Batch& batch, std::vector<BatchPart> parts);
  // Sends what is queued, and asks for the batch's parameters and rows; or only sends.
  void begin_pull(Batch& batch, const ExchangeOptions& options);
  void flush(Batch& batch, const ExchangeOptions& options);
  void await_replies();
  // Lets pservers that spill read a prepared batch's rows ahead. Nothing may be queued.
  void announce(Batch& batch);
  // Once the pull is answered: runs the rest of the step's blocks, which queue the gradients. If it
  // throws, nothing is queued. Throws BadBatch for a NaN.
  void compute(Batch& batch);
  // All of the above for batch(). Throws BadBatch too if the update would overflow.
  void run(Feed feed);
  // Forgets the gradients that compute has queued.
  void drop_queued();
  // For a last step whose reply tells of an overflow.
  [[nodiscard]] BadBatch overflow_of(Feed feed, const Origins& origins) const;

  bool overlaps = false;  // a step is computed while an exchange is under way

 private:
  using Blocks = std::span<const std::string>;

  // Returns false if the replicas have stopped for an exchange.
  bool resume(Blocks blocks, Batch& batch, Cursors& cursors, bool trace = false);
  [[nodiscard]] Blocks blocks_of(const char* stage) const {
    return program().attrs.get<Names>(stage);
  }
  // A GPU that fails in the task ends the job.
  void on_replicas(const std::function<void(int replica)>& task);
  Cursors& start(Cursors& cursors) const;
  void bind(Batch& batch, const std::optional<Feed>& feed, int first, int count);
  [[nodiscard]] bool has_sends() const;
  void send(ExchangeOptions options);
  [[nodiscard]] double* total(double StepTimes::* part) const;
  void run_to_end(Blocks blocks, Batch& batch, Cursors& cursors);
  [[nodiscard]] std::string trace(Batch& batch, const std::string& finding);

  std::deque<CompiledProgram> programs_;
  bool training_;
  bool keeps_values_;
  Workers* workers_;
  PlanClient* client_;
  StepTimes* times_;
  std::optional<ReplicaMerge> merge_;
  std::vector<Outbox> outboxes_;
  std::vector<UpdateWatch> watches_;  // of each replica's latest gradients
  bool has_shared_ = false;           // other trainers have used something of the current batch
  Batch batch_;
  Cursors cursors_;  // in a block that is not among those of a batch's own
};

}  // namespace cleave
