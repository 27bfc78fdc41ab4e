#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rpc/wire/limits.h"
#include "tests/rpc/simulator/workload.h"

// One start of a job's processes, run until all have ended.
namespace cleave::sim {

inline constexpr TimeLimits kLimits{.stall = 2, .dead = 2, .timeout = 12};

struct Role {
  bool is_trainer = true;
  int number = 0;

  // As errors call it.
  [[nodiscard]] std::string name() const;
  bool operator==(const Role&) const = default;
};

struct Fault {
  enum Kind : uint8_t {
    // A job must not even notice these.
    kReset,
    kSilentConnection,
    kShortCut,
    kSlowness,
    kSpare,   // one more pserver process, if the job has views
    kResize,  // to fewer processes
    kPause,   // Trainer::stop, after which it trains on
    // These may fail it.
    kKill,
    kPowerCut,  // a kill that no peer hears of
    kLongCut,
    kFreeze,
    kHang,
    kError,  // a trainer's reader throws, or a pserver is told to stop, or with copies to drain
    kAbsence,
    kDrain,  // Trainer::preempt
  };

  Kind kind = kReset;
  int64_t after_messages = 0;
  Role victim;
  std::optional<Role> far_end;     // of a cut; by default everyone
  Seconds duration = 0;            // of a cut, slowness, a freeze or a hang
  std::optional<Seconds> restart;  // that long after a kill or a drain

  [[nodiscard]] bool is_harmful() const { return kind >= kKill; }
  [[nodiscard]] bool kills() const { return kind == kKill || kind == kPowerCut; }
};

struct Setup {
  uint64_t seed = 0;  // of the delays
  TrainerOptions options;
  int pservers = 1;
  bool has_rendezvous = false;
  bool colocated = false;     // each pserver lives and dies with the trainer of its number
  int threads = 1;            // for which the tables are striped
  bool spills = false;        // all rows go to disk at random moments
  bool saves_deltas = false;  // and behind the steps, as a large model does
  std::string views;          // with this folder, the next two count
  int copies = 1;
  int places = 0;
  Seconds longest_read = 0;  // of a batch, so that a job lasts through several failovers
  Seconds usual_delay = 0;
  Seconds start_spread = 0;
  std::vector<Fault> faults;
};

struct Ending {
  Role role;
  bool is_restart = false;
  bool killed = false;
  bool hung = false;  // it had to be killed, long after every limit
  bool outlived_a_pserver = false;
  bool outlived_the_job = false;  // some trainer had ended well
  std::string error;
  // Of a trainer that came to its end.
  std::optional<Weights> weights;
  int64_t samples = 0;
  int64_t failovers = 0;
  int64_t steps = 0;  // its own
};

struct Strike {
  Fault fault;
  bool in_training = false;  // every trainer had begun to read batches, and none had finished
  bool after_a_push = false;
  bool was_whole = false;   // each place had a backup, and nothing was amiss with any copy
  bool met_a_move = false;  // a copy was joining
};

struct History {
  std::vector<Ending> endings;
  std::vector<Strike> strikes;
  std::vector<std::string> reports;
  int64_t messages = 0;
  int64_t pushes_made_again = 0;
  uint64_t digest = 0;  // of who sent what kind of message when
};

// Appends what happens to `trace`, if it is not null.
History run_attempt(const Workload& workload, const Setup& setup, std::string* trace = nullptr);

}  // namespace cleave::sim
