#include "tests/rpc/simulator/judge.h"

#include <algorithm>
#include <cmath>

#include "framework/base/error.h"

namespace cleave::sim {
namespace {

bool mentions(std::string_view text, std::string_view words) {
  return text.find(words) != std::string_view::npos;
}

// Whether the order of the pushes is fixed.
bool repeats(const Workload& workload) { return workload.is_sync() || workload.trainers() == 1; }

const Weights& weights_of(const History& history) {
  return *std::ranges::find_if(history.endings, [](const Ending& ending) {
            return ending.weights.has_value();
          })->weights;
}

void check_close(const std::string& name, const Tensor& actual, const Tensor& local) {
  if (local.dtype() != DType::kFloat32) {
    if (!std::ranges::equal(actual.bytes(), local.bytes()))
      fail("'{}' is not the local run's", name);
    return;
  }
  for (int64_t i = 0; i < local.size(); ++i) {
    const float got = actual.read<float>()[i];
    const float wanted = local.read<float>()[i];
    if (std::abs(got - wanted) <= 1e-5 + (1e-4 * std::abs(wanted))) continue;
    fail("'{}'[{}] is {}, but {} in the local run", name, i, got, wanted);
  }
}

std::vector<Strike> harms_of(const History& history) {
  std::vector<Strike> harms = history.strikes;
  std::erase_if(harms, [](const Strike& strike) { return !strike.fault.is_harmful(); });
  return harms;
}

bool was_reported(const History& history, const std::string& who, std::string_view words) {
  return std::ranges::any_of(history.reports, [&](const std::string& line) {
    return mentions(line, who) && mentions(line, words);
  });
}

// Across a cut, each side rightly blames the other.
bool is_to_blame(const Setup& setup, const Fault& fault, Role role) {
  if (role == fault.victim || (setup.colocated && role.number == fault.victim.number)) return true;
  if (fault.kind != Fault::kLongCut && fault.kind != Fault::kFreeze) return false;
  return fault.far_end ? role == *fault.far_end : !role.is_trainer || !fault.victim.is_trainer;
}

bool names_a_culprit(const Workload& workload, const Setup& setup, const Fault& fault,
                     const std::string& error) {
  for (int number = 0; number < std::max(workload.trainers(), setup.pservers); ++number) {
    for (const Role role : {Role{true, number}, Role{false, number}}) {
      if (is_to_blame(setup, fault, role) && mentions(error, role.name())) return true;
    }
  }
  // Until a trainer has told it, a pserver knows only its address.
  return !fault.victim.is_trainer && mentions(error, fmt::format("at p{}", fault.victim.number));
}

// A restarted process may find the job half gone, and tells that to the pservers that are left.
bool came_too_late(const Ending& ending) {
  const auto says = [&](std::string_view words) { return mentions(ending.error, words); };
  return ending.is_restart && ending.outlived_a_pserver && says("pserver ") &&
         (says("is dead") || says("never came"));
}

// With copies, a job outlives one pserver at a time.
bool is_covered(const Strike& harm) {
  const Fault& fault = harm.fault;
  return harm.was_whole && !fault.victim.is_trainer && fault.kind != Fault::kHang &&
         (fault.kind != Fault::kLongCut || !fault.far_end || !fault.far_end->is_trainer);
}

bool loses_a_trainer(const Strike& harm) {
  const Fault& fault = harm.fault;
  return harm.in_training && harm.after_a_push && fault.victim.is_trainer &&
         (fault.kills() || fault.kind == Fault::kFreeze || fault.kind == Fault::kDrain ||
          (fault.kind == Fault::kLongCut && !fault.far_end));
}

bool is_victim(Role role, const std::vector<Strike>& harms) {
  return std::ranges::any_of(harms, [&](const Strike& harm) { return harm.fault.victim == role; });
}

// A job goes on while it has a trainer that nothing has harmed. A pserver that hears few of the
// trainers takes itself for cut off, and waits.
bool must_survive(const Workload& workload, const Setup& setup, const std::vector<Strike>& harms) {
  int victims = 0;
  for (int rank = 0; rank < workload.trainers(); ++rank)
    victims += is_victim({true, rank}, harms) ? 1 : 0;
  const bool harms_pservers = std::ranges::any_of(harms, is_covered);
  if (victims > 0 && (setup.colocated || workload.steps_by_hand || victims == workload.trainers() ||
                      (harms_pservers && 2 * victims > workload.trainers()))) {
    return false;
  }
  return std::ranges::all_of(
      harms, [](const Strike& harm) { return is_covered(harm) || loses_a_trainer(harm); });
}

}  // namespace

Reference::Reference(uint64_t seed)
    : workload(seed),
      calm(
          run_attempt(workload, {.seed = seed, .options = workload.options, .usual_delay = 1e-3})) {
  for (const Ending& ending : calm.endings) {
    if (ending.hung || !ending.error.empty()) {
      fail("with no fault, {} {}", ending.role.name(), ending.hung ? "hung" : ending.error);
    }
  }
  const TrainerOptions& options = workload.options;
  if (!workload.is_sync() && (!repeats(workload) || options.overlap || options.replicas > 1))
    return;
  for (const auto& [name, local] : workload.run_locally()) {
    check_close(name, weights_of(calm).at(name), local);
  }
}

bool Judge::accepts(const Setup& setup, const History& history) {
  const Workload& workload = reference_->workload;
  // Only a loss that was reported excuses anything.
  for (int rank = 0; rank < workload.trainers(); ++rank) {
    const std::string name = Role{true, rank}.name();
    if (harms_of(history).empty() && was_reported(history, name, "goes on without it"))
      fail("trainer {} was given up with no cause", rank);
    if (!was_reported(history, name, "may have been applied")) continue;
    if (workload.is_sync()) fail("a sync job went on without all of trainer {}'s batch", rank);
    losses_[rank] += static_cast<int>(harms_of(history).size());
  }
  has_new_gradients_ |= !workload.is_sync() && history.pushes_made_again > 0;
  int finished = 0;
  for (const Ending& ending : history.endings) {
    check_ending(setup, history, ending);
    if (ending.weights) check_weights(ending);
    if (ending.weights && !ending.killed) ++finished;
  }
  return finished >= workload.trainers();
}

void Judge::check_ending(const Setup& setup, const History& history, const Ending& ending) const {
  const Workload& workload = reference_->workload;
  const std::string name = ending.role.name();
  if (ending.hung) fail("{} waited without end", name);
  if (ending.error.empty()) return;
  const auto says = [&](std::string_view words) { return mentions(ending.error, words); };
  const std::vector<Strike> harms = harms_of(history);
  // A spare may come as the job ends.
  if (ending.role.number >= setup.pservers && !ending.role.is_trainer && !says("its copy of"))
    return;
  if (harms.empty()) fail("{} failed with no cause: {}", name, ending.error);
  const Strike& first = harms.front();
  if (says("its copy of pserver") || says("archive")) fail("{} failed: {}", name, ending.error);
  // The job may end without a process that was cut off, or that came late.
  const bool is_bystander = !ending.is_restart && !is_victim(ending.role, harms) &&
                            (ending.role.is_trainer || setup.views.empty());
  if (ending.is_restart && says("have finished the job")) return;
  // A trainer that is back once the others have finished may fail, and the pservers pass that on.
  const auto woke_too_late = [&](const Ending& other) {
    return other.role.is_trainer && is_victim(other.role, harms) && other.outlived_the_job &&
           other.error == ending.error;
  };
  if (!ending.role.is_trainer && std::ranges::any_of(history.endings, woke_too_late)) return;
  if (must_survive(workload, setup, harms)) {
    if (is_bystander || (ending.is_restart && says("already has a trainer")))
      fail("{} did not go on: {}", name, ending.error);
    return;
  }
  // After a failover, a process does not have the name with which it began. And one that holds the
  // last copy while it is cut off blames the trainers.
  if (!setup.views.empty() && (says("pserver ") || says("trainer "))) return;
  // One that the job never reached cannot know why it failed.
  if ((ending.is_restart || !first.in_training) && says("never came")) return;
  if (std::ranges::any_of(history.endings, [&](const Ending& other) {
        return came_too_late(other) && says(other.error);
      }))
    return;
  if (std::ranges::none_of(harms, [&](const Strike& harm) {
        return names_a_culprit(workload, setup, harm.fault, ending.error);
      })) {
    fail("{} failed without naming {}: {}", name, first.fault.victim.name(), ending.error);
  }
  if (!says("without progress")) return;
  const auto hangs = [](const Strike& harm) { return harm.fault.kind == Fault::kHang; };
  if (first.in_training && std::ranges::none_of(harms, hangs)) {
    fail("{} heard of the fault only through its time limit: {}", name, ending.error);
  }
  if (!was_reported(history, "", "has waited")) fail("{} waited in silence", name);
}

void Judge::check_weights(const Ending& ending) const {
  const Workload& workload = reference_->workload;
  if (!workload.is_sync()) check_tally(ending);
  if (std::ranges::max(losses_) > 0) return;
  if (ending.samples != workload.samples()) {
    fail("{} counts {} samples, not {}", ending.role.name(), ending.samples, workload.samples());
  }
  // With overlap, what a step reads depends on where the trainer paused to save.
  if (!repeats(workload) || workload.options.overlap || has_new_gradients_) return;
  for (const auto& [name, calm] : weights_of(reference_->calm)) {
    if (std::ranges::equal(calm.bytes(), ending.weights->at(name).bytes())) continue;
    fail("'{}', as {} read it, has other bits than in the undisturbed run", name,
         ending.role.name());
  }
}

// Each time that a trainer is lost, the one batch under way may reach only some pservers.
void Judge::check_tally(const Ending& ending) const {
  const Workload& workload = reference_->workload;
  const std::span<const float> tally = ending.weights->at(Workload::kTally).read<float>();
  const int reader = ending.role.number;
  for (int rank = 0; rank < workload.trainers(); ++rank) {
    int excuses = losses_[rank];
    for (int epoch = 0; epoch < workload.epochs; ++epoch) {
      for (int number = 0; number < workload.batches(rank); ++number) {
        const auto counts = tally.subspan(workload.first_sample(epoch, rank, number),
                                          workload.batch_sizes[rank][number]);
        const auto wrong = std::ranges::find_if(counts, [&](float count) { return count != 1; });
        if (wrong == counts.end() || excuses-- > 0) continue;
        fail("trainer {}'s batch {} of epoch {} was applied {} times, as trainer {} read", rank,
             number, epoch, *wrong, reader);
      }
    }
  }
}

}  // namespace cleave::sim
