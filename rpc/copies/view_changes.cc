// How a PserverProcess follows the views, and when it proposes the next.
#include <algorithm>

#include "framework/base/hash.h"
#include "rpc/cluster/placement.h"
#include "rpc/cluster/view_store.h"
#include "rpc/copies/pserver_process.h"

namespace cleave {
namespace {

// Between two looks at the storage that have led to nothing.
constexpr Seconds kBetweenReads = 0.25;

}  // namespace

void PserverProcess::begin_life() {
  born_at_ = network_->now();
  wire::Attach own;
  own.set_process(id_);
  peers_.emplace(*network_, own);
}

void PserverProcess::adopt(const wire::View& view) {
  const wire::View before = std::exchange(view_, view);
  const bool is_out = !is_member() && find_process(before, id_) != nullptr;
  clients_.send_to_all(view_message(view));
  for (const auto& [link, attach] : callers_) {
    if (find_process(view, attach.process()) == nullptr) network_->send(link, view_message(view));
  }
  peers_->follow(view);
  if (!view.failure().empty()) return end(view.failure());
  assign_copies();
  if (is_member() && find_process(view, id_)->draining() && stop_reason_.empty())
    stop_reason_ = "was told to leave";
  if (is_out && !stop_reason_.empty()) {
    options_.on_drained();
    return end("");
  }
  if (is_out) {
    network_->report(fmt::format("{} was taken for dead, and joins the job again with no rows",
                                 name_process(before, id_)));
    clients_.close();
    peers_->close();
    id_ = mix_bits(id_) | 1U;
    begin_life();
    peers_->follow(view);
  }
  // A process that was frozen or cut off thus finds that something is amiss.
  std::erase_if(callers_, [&](const auto& caller) {
    const ProcessId id = caller.second.process();
    const bool has_gone = find_process(before, id) != nullptr && find_process(view, id) == nullptr;
    if (has_gone) network_->close(caller.first);
    return has_gone;
  });
  knock_at_doors();
}

void PserverProcess::assign_copies() {
  for (int number = 0; number < view_.places_size(); ++number) {
    const wire::View::Place& place = view_.places(number);
    const bool joins = place.joining().process() == id_;
    const bool holds = joins || place.primary().process() == id_ || place.backup().process() == id_;
    const auto held = copies_.find(number);
    if (held != copies_.end() &&
        (!holds || (joins && held->second->since() != place.joining().since()))) {
      held->second->retire();
      retired_.push_back(std::move(copies_.extract(held).mapped()));
    }
    if (!holds) continue;
    std::unique_ptr<Copy>& copy = copies_[number];
    if (!copy) {
      copy = std::make_unique<Copy>(
          Copy::Surroundings{network_, &clients_, &*peers_, registry_, options_}, number, !joins);
    }
    copy->follow(place, id_);
  }
}

// A process that is started again at one of these addresses waits there to be told of the job.
void PserverProcess::knock_at_doors() {
  for (const std::string& door : view_.doors()) {
    const bool is_vacant =
        std::ranges::count(view_.processes(), door, &wire::View::Process::address) == 0;
    const auto knock = doors_.find(door);
    if (is_vacant && is_member() && !ends_at_) {
      if (knock != doors_.end()) continue;
      const Link link = doors_[door] = network_->connect(door);
      Message greeting;
      greeting.header.mutable_attach()->set_address(door);
      network_->send(link, std::move(greeting));
      network_->send(link, view_message(view_));
    } else if (knock != doors_.end()) {
      network_->close(doors_.extract(knock).mapped());
    }
  }
}

bool PserverProcess::change_view(absl::FunctionRef<bool(wire::View& next)> change) {
  if (network_->now() < may_read_at_) return false;
  bool is_proposed = false;
  std::optional<wire::View> latest;
  try {
    latest = latest_view(view_);
    if (latest && latest->number() == view_.number()) {
      wire::View next = view_;
      next.set_number(view_.number() + 1);
      if (change(next)) {
        start_copies(next);
        propose_view(next);
        latest = latest_view(view_);
        is_proposed = latest && latest->SerializeAsString() == next.SerializeAsString();
      }
    }
    storage_fails_ = false;
  } catch (const Error& error) {
    if (!std::exchange(storage_fails_, true))
      network_->report(fmt::format("{} cannot change the view: {}", name(), error.what()));
    latest = view_;
  }
  if (!latest && !views_gone_at_) views_gone_at_ = network_->now();
  if (!latest || latest->number() == view_.number()) {
    may_read_at_ = network_->now() + std::min(kBetweenReads, options_.limits.failover() / 8);
  } else {
    is_proposed ? adopt(*latest) : take_view(*latest);
  }
  return is_proposed;
}

void PserverProcess::leave_view() {
  change_view([&](wire::View& next) {
    expel(next, id_);
    return true;
  });
}

void PserverProcess::watch_peers() {
  const Seconds limit = options_.limits.failover();
  knock_at_doors();
  if (peers_->is_forgotten() && can_expel(view_, id_)) return leave_view();
  // After a cut, its links come back one by one.
  if (!clients_.are_heard(limit / 2)) cut_off_at_ = network_->now();
  const bool trusts_silence = network_->now() >= cut_off_at_ + (limit / 2);
  std::vector<std::pair<ProcessId, std::string>> suspects;
  std::string loss;
  bool is_worried = false;
  std::string any_death;
  for (const wire::View::Process& process : view_.processes()) {
    const auto [silence, has_answered, death, is_certain] = peers_->condition_of(process.id());
    const Seconds overdue = silence - (has_answered ? limit : 1.5 * limit);
    if (death.empty() && overdue < 0) continue;
    is_worried = true;
    const std::string fate =
        fmt::format("{} {}", name_process(view_, process.id()),
                    death.empty() ? fmt::format("has been silent for {:.1f} s", silence) : death);
    if (!is_certain && (!death.empty() || silence > options_.limits.dead)) any_death = fate;
    if (!is_certain && !trusts_silence) continue;
    // The connection may have broken, and a cut of this process have stopped the redial.
    if (death.empty() && !clients_.are_heard(overdue + (limit / 8))) continue;
    if (can_expel(view_, process.id())) {
      suspects.emplace_back(process.id(), fate);
    } else if (!death.empty()) {
      loss = fate + ", and the job has no other copy of its values";
    }
  }
  if (!is_worried) return;
  const uint64_t number = view_.number();
  const bool is_proposed = change_view([&](wire::View& next) {
    if (!loss.empty()) next.set_failure(loss);
    if (loss.empty() && !suspects.empty()) expel(next, suspects[0].first);
    return !loss.empty() || !suspects.empty();
  });
  if (is_proposed && loss.empty()) {
    network_->report(fmt::format("{}. View {} goes on without it, and no step is lost",
                                 suspects[0].second, view_.number()));
  }
  if (storage_fails_ && !loss.empty()) end(loss);
  // With no trainer to hear, it will never know whether it may go on without that one.
  if (!any_death.empty() && !clients_.has_links() && view_.number() == number && !views_gone_at_)
    end(any_death);
}

// Not before it reaches all the others, or they would only expel it again.
void PserverProcess::try_to_join() {
  bool reaches_all = true;
  bool all_are_dead = true;
  for (const wire::View::Process& process : view_.processes()) {
    const auto [silence, has_answered, death, is_certain] = peers_->condition_of(process.id());
    reaches_all &= has_answered && death.empty() && silence < options_.limits.failover() / 2;
    all_are_dead &= !death.empty();
  }
  if (!reaches_all && network_->now() < may_read_at_) return;
  change_view([&](wire::View& next) {
    wire::View::Process& process = *next.add_processes();
    process.set_id(id_);
    process.set_address(options_.address);
    return reaches_all;
  });
  if (is_member() || ends_at_ || views_gone_at_) return;
  const Seconds waited = network_->now() - born_at_;
  if (waited > (all_are_dead ? options_.limits.dead : options_.limits.timeout))
    return end(fmt::format("{} could not join the job in {:.0f} s", name(), waited));
  if (all_are_dead) return;
  peers_->forget_the_dead();
  peers_->follow(view_);
}

void PserverProcess::move_copies() {
  for (const auto& [place, copy] : copies_) {
    if (!copy->is_primary()) continue;
    copy->pause(should_hand_over(view_, place));
    const bool has_joined = copy->has_joined();
    if (!has_joined && !copy->can_hand_over()) continue;
    change_view([&, number = place](wire::View& next) {
      has_joined ? complete_copy(next, number) : hand_over(next, number);
      return true;
    });
    return;  // the copies may be others now
  }
}

void PserverProcess::drain() {
  if (!is_member()) return end("");
  const bool has_heir = std::ranges::any_of(view_.processes(), [&](const auto& process) {
    return process.id() != id_ && !process.draining();
  });
  if (!holds_a_copy(view_, id_)) {
    leave_view();
  } else if (!has_heir) {
    for (const auto& [place, copy] : copies_) copy->stop(stop_reason_);
  } else if (!find_process(view_, id_)->draining()) {
    const bool is_proposed = change_view([&](wire::View& next) {
      std::ranges::find(*next.mutable_processes(), id_, &wire::View::Process::id)
          ->set_draining(true);
      return true;
    });
    if (is_proposed)
      network_->report(fmt::format("{} {}, and hands its copies over", name(), stop_reason_));
  }
}

void PserverProcess::look_for_end() {
  const Seconds now = network_->now();
  bool serves = false;
  bool has_finished = true;
  for (const auto& [place, copy] : copies_) {
    if (!copy->is_primary()) continue;
    if (copy->has_failed()) return fail_job(copy->pserver().failure());
    serves = true;
    has_finished &= copy->pserver().ended() && copy->pserver().failure().empty();
  }
  // The process that removed them has told why, if the job has failed.
  if (views_gone_at_ && (!has_finished || !serves) && now < *views_gone_at_ + kBetweenReads) return;
  if (views_gone_at_) {
    return end(has_finished ? ""
                            : fmt::format("the job has ended without {}: its views in {} are gone",
                                          name(), view_.folder()));
  }
  if (!serves || !has_finished) return finished_at_.reset();
  // The trainers hang up once every place has confirmed their goodbyes.
  finished_at_ = finished_at_.value_or(now);
  if (clients_.has_links() && now < *finished_at_ + options_.limits.dead) return;
  // One that the others have expelled knows nothing of how far the job has come.
  may_read_at_ = 0;
  const uint64_t number = view_.number();
  change_view([](wire::View&) { return false; });
  if (view_.number() != number) return;
  remove_views(view_);
  end("");
}

void PserverProcess::fail_job(const std::string& failure) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the copy that has it may go.
  const std::string cause = failure;
  for (const ProcessId own = id_; !ends_at_ && id_ == own;) {
    may_read_at_ = 0;
    change_view([&](wire::View& next) {
      next.set_failure(cause);
      return true;
    });
    if (ends_at_ || (!storage_fails_ && !views_gone_at_)) continue;
    clients_.send_to_all(failure_message(cause));
    end(cause);
  }
}

void PserverProcess::end(const std::string& failure) {
  if (ends_at_) return;
  constexpr Seconds kForLatecomers = 3;
  const bool has_job_failed = !view_.failure().empty();
  const bool awaits_trainers = is_member() && !clients_.have_all_come();
  ends_at_ = network_->now() + (has_job_failed && awaits_trainers ? kForLatecomers : 0);
  failure_ = failure;
  for (auto& [place, copy] : std::exchange(copies_, {})) {
    copy->retire();
    retired_.push_back(std::move(copy));
  }
  clients_.close();
  peers_->close();
  for (const auto& [link, attach] : std::exchange(callers_, {})) network_->close(link);
  knock_at_doors();
  if (has_job_failed) remove_views(view_);
}

}  // namespace cleave
