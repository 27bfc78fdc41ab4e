#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <unordered_map>

#include "framework/checkpoints/checkpoint.h"
#include "rpc/wire/marks.h"

namespace cleave {

// The coordinator's account of which samples have been trained on, and of who trains on the rest.
class PassLedger {
 public:
  PassLedger() = default;
  explicit PassLedger(const CheckpointInfo& saved);
  void describe(CheckpointInfo& info) const;
  // From here on, the passes so far are an earlier run's.
  void begin_run();

  // Makes the source the latest. If a checkpoint has it under its former name, that account becomes
  // its own.
  wire::Pass open(const wire::OpenPass& query);
  // The passes over the latest source that are complete.
  [[nodiscard]] int64_t latest_epoch() const;

  // Gives the source's pass, whose last deal is then one that is cut as asked. A new deal is among
  // the `living`, if the source allows that. Throws if the pass cannot go on with these trainers.
  const wire::Pass& deal(const wire::DealPass& query, int trainers, std::span<const int> living);
  // Throws unless it is of a stream, or of the deal that is under way.
  void record(const wire::Position& position);
  // A position with all the marks of this stream.
  [[nodiscard]] wire::Position marks_of(const std::string& stream) const;
  [[nodiscard]] bool has_streams() const { return !streams_.empty(); }
  // How often positions have listed this as completed.
  [[nodiscard]] int64_t passes_of(uint64_t hash) const;
  // Once these trainers, and no others, have finished their shares. Either the pass is complete, or
  // they are dealt what is left, and the result is true.
  // The shares of those that have `stand_ins` are finished first, as they are.
  bool end_round(const std::string& source, std::vector<int> finished,
                 std::span<const int> stand_ins);
  void transfer(Archive& archive) {
    archive(open_, completed_, earlier_, streams_, latest_, deals_);
  }

 private:
  // Whether a checkpoint left a pass over the latest source unfinished, and it has not gone on.
  [[nodiscard]] bool is_interrupted() const;
  wire::Pass& find(const std::string& source);
  void add_deal(wire::Pass& pass, const wire::Deal& cut, std::span<const int> trainers);

  std::map<std::string, wire::Pass> open_;           // those with a deal, and the latest
  std::unordered_map<uint64_t, int64_t> completed_;  // the others' passes, by their names' hashes
  std::unordered_map<uint64_t, int64_t> earlier_;    // those of earlier runs, of all sources
  std::map<std::string, Marks> streams_;
  std::string latest_;
  uint64_t deals_ = 0;
};

}  // namespace cleave
