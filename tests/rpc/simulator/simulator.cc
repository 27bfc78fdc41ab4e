#include "tests/rpc/simulator/simulator.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "framework/base/error.h"
#include "framework/checkpoints/checkpoint.h"
#include "tests/rpc/simulator/dice.h"

namespace cleave::sim {
namespace {

namespace fs = std::filesystem;

constexpr int kAttempts = 3;

// Neighbouring seeds share a workload, and so the cost of its plans and its reference. A long run
// has workloads enough if more of them do.
uint64_t workload_of(uint64_t seed) { return seed < 100'000 ? seed / 10 : 9000 + (seed / 100); }

// In memory if possible, since a save syncs every file.
fs::path scratch_folder() {
  const fs::path parent = ::access("/dev/shm", W_OK) == 0 ? "/dev/shm" : fs::temp_directory_path();
  return parent / fmt::format("cleave-simulator-{}", ::getpid());
}

// Two of the seeds of every five.
bool has_views(uint64_t seed) { return seed % 5 == 0 || seed % 5 == 2; }

// These draw the same kinds of schedule as the others, but mostly those with several faults at
// once.
bool is_crowded(uint64_t seed) { return seed >= 3'000'000; }

bool has_bursts(uint64_t seed) { return is_crowded(seed) ? seed % 7 != 0 : seed / 10 % 5 == 3; }

// A recovery is brief, so faults that are spread over a job seldom meet it.
void bunch_faults(Setup& setup, bool crowded) {
  if (setup.faults.empty()) return;
  Dice dice(setup.seed + 2);
  const int64_t first = setup.faults.back().after_messages;
  const int width = dice.from(5, crowded ? 160 : 120);
  for (Fault& fault : setup.faults) fault.after_messages = first + dice.from(0, width);
}

// Several faults, which often meet one another's failovers and moves.
void add_faults_of_copies(Dice& dice, int messages, Setup& setup) {
  constexpr std::array kKinds{Fault::kKill,    Fault::kKill,   Fault::kPowerCut,
                              Fault::kLongCut, Fault::kFreeze, Fault::kError};
  for (int faults = dice.from(1, 4); faults > 0; --faults) {
    Fault& fault =
        setup.faults.emplace_back(Fault{.kind = kKinds.at(dice.bits() % kKinds.size()),
                                        .after_messages = dice.from(1, messages),
                                        .victim = {false, dice.from(0, setup.pservers - 1)}});
    if (setup.copies == 1 && dice.chance(0.8)) fault.kind = Fault::kError;
    if (fault.kind == Fault::kLongCut || fault.kind == Fault::kFreeze) {
      fault.duration = dice.between(kLimits.dead / 4, 2 * kLimits.dead);
    } else if (dice.chance(0.7)) {
      fault.restart = dice.between(0.001, dice.chance(0.5) ? 0.1 : 2);
    }
    if (fault.kind == Fault::kLongCut && setup.pservers > 1 && dice.chance(0.3))
      fault.far_end = {false, (fault.victim.number + 1) % setup.pservers};
  }
}

void add_faults_of_trainers(Dice& dice, int messages, const Workload& workload, bool crowded,
                            Setup& setup) {
  if (setup.views.empty() && dice.chance(0.5)) setup.longest_read = dice.between(0, 0.5);
  constexpr std::array kKinds{Fault::kKill,    Fault::kKill,   Fault::kKill, Fault::kPowerCut,
                              Fault::kLongCut, Fault::kFreeze, Fault::kDrain};
  for (int faults = dice.from(crowded ? 2 : 1, 3); faults > 0; --faults) {
    Fault& fault =
        setup.faults.emplace_back(Fault{.kind = kKinds.at(dice.bits() % kKinds.size()),
                                        .after_messages = dice.from(1, messages),
                                        .victim = {true, dice.from(0, workload.trainers() - 1)}});
    if (fault.kind == Fault::kLongCut || fault.kind == Fault::kFreeze) {
      fault.duration = dice.between(kLimits.dead / 4, 2 * kLimits.dead);
    } else if (dice.chance(0.7)) {
      fault.restart = dice.between(0.001, dice.chance(0.7) ? 0.05 : 2);
    }
  }
}

Setup draw_setup(Dice& dice, const Reference& reference, const TrainerOptions& options, bool harm,
                 bool crowded, const fs::path& views) {
  Setup setup{.seed = dice.bits(),
              .options = options,
              .pservers = dice.from(1, 3),
              .has_rendezvous = dice.chance(0.3),
              .usual_delay = dice.chance(0.5) ? 0.001 : 0.01,
              .start_spread = dice.chance(0.8) ? 0.01 : 2};
  setup.colocated = dice.chance(0.1);
  Dice storage(setup.seed + 1);
  setup.threads = storage.from(1, 3);
  setup.spills = storage.chance(0.05);
  setup.saves_deltas = storage.chance(0.5);
  if (!views.empty()) {
    setup.views = views;
    setup.copies = dice.chance(0.8) ? 2 : 1;
    setup.pservers += setup.copies - 1;
    setup.places = dice.chance(0.6) && setup.copies > 1 ? 0 : dice.from(setup.pservers, 4);
    setup.colocated = false;
    setup.longest_read = dice.chance(0.5) ? 0 : dice.between(0, 0.5);
  }
  if (setup.colocated) setup.pservers = reference.workload.trainers();
  int messages = static_cast<int>(reference.calm.messages) * setup.pservers;
  if (crowded) messages = 1 + (messages * 3 / 4);
  const auto draw_role = [&](bool is_trainer) {
    const int count = is_trainer ? reference.workload.trainers() : setup.pservers;
    return Role{is_trainer, dice.from(0, count - 1)};
  };
  const auto add = [&](Fault::Kind kind, Seconds longest = 0, Seconds shortest = 0) -> Fault& {
    Fault& fault = setup.faults.emplace_back(Fault{.kind = kind,
                                                   .after_messages = dice.from(1, messages),
                                                   .victim = draw_role(dice.chance(0.6)),
                                                   .duration = dice.between(shortest, longest)});
    if (dice.chance(0.5)) fault.far_end = draw_role(!fault.victim.is_trainer);
    return fault;
  };
  for (int resets = dice.chance(0.6) ? dice.from(1, 8) : 0; resets > 0; --resets)
    add(Fault::kReset);
  // Only one silence, since several in a row would be a death.
  if (dice.chance(0.4)) {
    add(dice.chance(0.5) ? Fault::kSilentConnection : Fault::kShortCut, kLimits.failover() / 2);
  }
  if (dice.chance(0.15)) add(Fault::kSlowness, 1.5 * kLimits.dead);
  if (dice.chance(0.2)) add(Fault::kPause);
  for (const Fault::Kind kind : {Fault::kSpare, Fault::kSpare, Fault::kResize}) {
    if (!views.empty() && dice.chance(0.3)) add(kind).victim = {false, 0};
  }
  if (!harm) return setup;
  if (!views.empty()) add_faults_of_copies(dice, messages, setup);
  if (!views.empty() || (!setup.colocated && storage.chance(crowded ? 0.9 : 0.4))) {
    if (views.empty() || dice.chance(crowded ? 0.8 : 0.5))
      add_faults_of_trainers(dice, messages, reference.workload, crowded, setup);
    if (dice.chance(0.8)) return setup;
  }
  const auto add_kill = [&] {
    Fault& fault = add(dice.chance(0.7) ? Fault::kKill : Fault::kPowerCut);
    if (setup.colocated || dice.chance(0.4)) return;
    fault.restart = dice.between(0.001, dice.chance(0.3) ? 0.02 : dice.chance(0.5) ? 0.5 : 3);
  };
  if (dice.chance(0.6)) {
    add_kill();
    if (!reference.workload.is_sync() && dice.chance(0.3)) add_kill();
  } else if (dice.chance(0.4)) {
    add(Fault::kLongCut, 3 * kLimits.dead, kLimits.dead / 2);
  } else if (dice.chance(0.7)) {
    add(Fault::kError);
  } else {
    add(dice.chance(0.6) ? Fault::kHang : Fault::kAbsence, kLimits.timeout + 5, kLimits.timeout);
  }
  return setup;
}

}  // namespace

Verdict Simulator::run(uint64_t seed, std::string* trace) {
  const fs::path folder = scratch_folder();
  Verdict verdict;
  try {
    const uint64_t workload_seed = workload_of(seed);
    if (!reference_ || reference_->workload.seed != workload_seed)
      reference_.emplace(workload_seed);
    const Workload& workload = reference_->workload;
    Dice dice(~seed);
    const bool crowded = is_crowded(seed);
    TrainerOptions options = workload.options;
    if (!workload.steps_by_hand && dice.chance(0.4) && (!crowded || seed % 3 == 0)) {
      options.checkpoint_dir = folder;
      options.checkpoint_every = dice.from(2, 5);
      if (dice.chance(0.3)) options.checkpoint_seconds = dice.between(0.001, 0.1);
    }
    Judge judge(*reference_);
    for (int attempt = 1;; ++attempt) {
      const double at_first = has_views(seed) ? 0.95 : crowded ? 1 : 0.6;
      const bool harm = attempt < kAttempts && dice.chance(attempt > 1 ? 0.2 : at_first);
      Setup setup =
          draw_setup(dice, *reference_, options, harm, crowded, has_views(seed) ? folder : "");
      if (bunches_faults_ && has_bursts(seed)) bunch_faults(setup, crowded);
      if (trace != nullptr) {
        *trace +=
            fmt::format("==== attempt {}: {}; {} {}pservers; saves every {}\n", attempt,
                        workload.describe(), setup.pservers, setup.colocated ? "colocated " : "",
                        options.checkpoint_every.value_or(0));
      }
      const bool resumes = has_checkpoint(folder);
      const History history = run_attempt(workload, setup, trace);
      verdict.digest = mix_bits(verdict.digest) + history.digest;
      count(history, resumes);
      if (judge.accepts(setup, history)) break;
      if (!harm) fail("a job that nothing harmed did not finish");
      // Starting afresh would show nothing new.
      if (!has_checkpoint(folder)) break;
    }
  } catch (const std::exception& error) {
    verdict.violation = error.what();
  }
  fs::remove_all(folder);
  return verdict;
}

void Simulator::count(const History& history, bool resumed) {
  const auto any = [&](const auto& is_such) {
    return std::ranges::any_of(history.endings, is_such);
  };
  const bool failed = any([](const Ending& ending) { return !ending.error.empty(); });
  ++counts_[failed ? "attempts that failed cleanly" : "attempts that finished"];
  counts_["faults"] += std::ssize(history.strikes);
  counts_["messages"] += history.messages;
  for (const Strike& strike : history.strikes) {
    if (strike.met_a_move && strike.fault.is_harmful()) ++counts_["faults in the middle of a move"];
  }
  if (any([](const Ending& ending) { return ending.failovers > 0; }))
    ++counts_["jobs finished after a failover"];
  if (any([](const Ending& ending) { return ending.failovers > 1; }))
    ++counts_["jobs finished after several failovers"];
  if (resumed && !failed) ++counts_["jobs finished from a checkpoint"];
  if (!failed && any([](const Ending& ending) { return ending.killed && !ending.weights; })) {
    ++counts_["kills survived"];
  }
  counts_["steps finished for a lost trainer"] += history.pushes_made_again;
  if (any([](const Ending& ending) { return ending.is_restart && ending.steps > 0; })) {
    ++counts_["restarted trainers that finished"];
  }
}

}  // namespace cleave::sim
