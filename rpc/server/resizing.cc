// How a Pserver answers `cleave resize`.
#include <algorithm>

#include "rpc/cluster/placement.h"
#include "rpc/server/pserver.h"

namespace cleave {

void check_pserver_count(const wire::Resize& wanted, uint32_t copies) {
  if (!wanted.has_pservers() || (wanted.pservers() >= copies && wanted.pservers() <= kMaxPlaces))
    return;
  fail("a job with copies={0} can have {0} to {1} pservers", copies, kMaxPlaces);
}

std::string Pserver::check_trainer_count(uint32_t wanted) const {
  if (!has_stand_ins()) fail("trainers can come and go only while the job trains on a dataset");
  if (wanted < 1 || std::cmp_greater(wanted, members_.size())) {
    fail(
        "its steps are of {0} trainers' batches, so it can have 1 to {0} trainer processes. With "
        "another number of batches, it would be another job",
        members_.size());
  }
  const int present = members_.count(MemberState::kPresent);
  if (std::cmp_equal(wanted, present)) return fmt::format("the job has {} trainers\n", present);
  if (std::cmp_less(wanted, present))
    return fmt::format("{} of {} trainers are leaving\n", present - wanted, present);
  return fmt::format(
      "the job has {} of its trainers, and takes in {} more{}\n", present, wanted - present,
      options_.is_launched ? "" : ". Start each with the rank of one that is missing");
}

void Pserver::keep_trainers(int wanted) {
  options_.tell_launcher("wants", "trainers", wanted);
  guarded(0, [&] {
    for (int rank = members_.size();
         rank-- > 0 && members_.count(MemberState::kPresent) > wanted;) {
      const auto goes_on = [&](const auto& at) { return at.second->has_others_than(rank); };
      if (members_.state(rank) == MemberState::kPresent && has_stand_ins() && can_lose(rank) &&
          std::ranges::any_of(plans_, goes_on)) {
        send_away(rank);
      }
    }
  });
}

std::string Pserver::check_restart(const wire::Resize& wanted, const std::string& obstacle) const {
  if (!std::ranges::all_of(plans_, [](const auto& at) { return at.second->saves(); })) {
    fail(
        "{}, and it has no checkpoint to resume from. Give the next job --max-pservers, or a "
        "checkpoint_dir (--out in cleave train)",
        obstacle);
  }
  if (!options_.is_launched || !has_stand_ins())
    fail("{}. Start it with --max-pservers, or stop it and resume with another number", obstacle);
  if (wanted.has_trainers())
    fail("{}, so it would start again with all its trainers: change the pservers first", obstacle);
  return fmt::format(
      "{0}, so the job saves, and starts again with {1} pservers and all its trainers. With "
      "--max-pservers {1} or more it would not pause\n",
      obstacle, wanted.pservers());
}

std::string Pserver::resize(const wire::Resize& wanted) {
  if (!options_.is_coordinator()) fail("only pserver 0 can resize it");
  check_pserver_count(wanted, 1);
  if (wanted.has_pservers() && std::cmp_not_equal(wanted.pservers(), options_.pservers)) {
    std::string text = check_restart(wanted, "its pservers cannot come and go");
    stop(options_.announce_restart(static_cast<int>(wanted.pservers())));
    return text;
  }
  if (!wanted.has_trainers()) return fmt::format("the job has {} pservers\n", options_.pservers);
  std::string text = check_trainer_count(wanted.trainers());
  keep_trainers(static_cast<int>(wanted.trainers()));
  return text;
}

}  // namespace cleave
