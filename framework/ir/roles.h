#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// What the transpiler writes into the programs of a plan, and what runs them relies on.
namespace cleave {

// The blocks of a trainer program.
inline constexpr std::string_view kPrepareBlock = "prepare";  // from the feed to distinct ids
inline constexpr std::string_view kPullBlock = "pull";        // parameters and rows
inline constexpr std::string_view kComputeBlock = "compute";  // forward and backward
inline constexpr std::string_view kReportBlock = "report";    // what only a fetch needs
inline constexpr std::string_view kPushBlock = "push";        // queues the gradients
inline constexpr std::string_view kFlushBlock = "flush";      // sends them, if no pull follows

// Attributes of an optimized trainer program, which list its blocks in the order in which they run:
// while the step before is still under way; in the step; and after a step that no pull follows.
inline constexpr const char* kRunsAhead = "runs_ahead";
inline constexpr const char* kRunsInStep = "runs_in_step";
inline constexpr const char* kRunsLast = "runs_last";
inline constexpr const char* kOptimizedFor = "optimized_for";  // "cpu" or "cuda"

// The first block of a pserver program, and its phases. Each phase is a block that runs once every
// trainer in the step has sent its inputs. All programs that take steps have the last.
inline constexpr std::string_view kServeBlock = "serve";
inline constexpr std::string_view kReducePhase = "reduce";
inline constexpr std::string_view kMeasurePhase = "measure";
inline constexpr std::string_view kStepPhase = "step";

// The names that belong to a round of all_reduce. Its phase begins as the reduce phase does.
struct Round {
  explicit Round(int64_t number)
      : phase(std::string(kReducePhase) + '.' + std::to_string(number)),
        total("@JOINED." + std::to_string(number)) {}

  [[nodiscard]] std::string part_of(int64_t trainer) const {
    return total + ".trainer_" + std::to_string(trainer);
  }

  std::string phase;
  std::string total;
};

// Consecutive rows of a dense parameter, which one pserver owns together with their slots.
struct Slice {
  std::string parameter;
  std::string suffix;  // ".block1", or empty if the parameter stays whole
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t bytes = 0;  // with the slots
  int pserver = 0;

  [[nodiscard]] std::string name() const { return parameter + suffix; }
};

// Both kinds of program have these attributes, and `trainer` or `pserver`, their own number:
//   plan         the fingerprint, which differs if the source or any option does
//   mode         "sync" or "async"
//   trainers, pservers, placement, min_block_size, and max_lead if there is one
// The pserver program of a KVStore key has `counter`, its name for kStepVar.
//
// A pserver's prefetch block for NAME reads the input NAME@IDS and writes NAME@ROWS.

}  // namespace cleave
