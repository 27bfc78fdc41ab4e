// How a PserverProcess changes the number of the job's processes, and of its own copies.
#include <algorithm>

#include "rpc/cluster/placement.h"
#include "rpc/copies/pserver_process.h"

namespace cleave {

void PserverProcess::answer_resize(Link link, const wire::Request& request) {
  Message reply;
  reply.as_reply().set_id(request.id());
  const auto first = copies_.find(Coordinator::kPserver);
  if (first == copies_.end() || !first->second->is_primary()) {
    const ProcessId coordinator = view_.places(Coordinator::kPserver).primary().process();
    reply.as_reply().mutable_located()->add_addresses(find_process(view_, coordinator)->address());
    return network_->send(link, std::move(reply));
  }
  try {
    reply.as_reply().mutable_report()->set_text(resize(*first->second, request.resize()));
  } catch (const Error& error) {
    refuse(reply.as_reply(), error.what());
  }
  network_->send(link, std::move(reply));
}

std::string PserverProcess::resize(Copy& coordinator, const wire::Resize& wanted) {
  check_pserver_count(wanted, view_.copies());
  const auto pservers = static_cast<int>(wanted.pservers());
  std::string text;
  if (const auto most = view_.places_size() * static_cast<int>(view_.copies()); pservers > most) {
    text = coordinator.pserver().check_restart(
        wanted, fmt::format("its values are cut into {} places, which fill at most {} pservers",
                            view_.places_size(), most));
    coordinator.stop(options_.announce_restart(pservers));
    return text;
  }
  if (wanted.has_trainers()) {
    text = coordinator.pserver().check_trainer_count(wanted.trainers());
    coordinator.keep_trainers(static_cast<int>(wanted.trainers()));
  }
  return wanted.has_pservers() ? text + keep_pservers(pservers) : text;
}

std::string PserverProcess::keep_pservers(int wanted) {
  options_.tell_launcher("wants", "pservers", wanted);
  // It must not count among those that stay.
  if (!stop_reason_.empty()) drain();
  const auto staying = [&] {
    return std::ranges::count(view_.processes(), false, &wire::View::Process::draining);
  };
  const auto had = staying();
  while (staying() > wanted) {
    may_read_at_ = 0;
    change_view([&](wire::View& next) {
      drain_down_to(next, wanted);
      return true;
    });
    if (storage_fails_ || views_gone_at_ || ends_at_) fail("the view cannot be changed");
  }
  if (had >= wanted) return fmt::format("{} of {} pservers are draining\n", had - wanted, had);
  const std::string how =
      ". Start each with: cleave pserver --spare --rendezvous " + options_.address;
  return fmt::format("the job has {} pservers, and takes in {} more{}\n", had, wanted - had,
                     options_.is_launched ? "" : how);
}

// It says so in the view while there is still time to move a copy.
void PserverProcess::note_capacity() {
  constexpr double kUsable = 0.8;
  if (!options_.memory_limit || options_.spill) return;
  int64_t largest = 1;
  for (const auto& [place, copy] : copies_)
    largest = std::max(largest, copy->pserver().table_bytes());
  const auto usable = static_cast<int64_t>(kUsable * static_cast<double>(*options_.memory_limit));
  const int64_t capacity = std::max<int64_t>(usable / largest, 1);
  const wire::View::Process& own = *find_process(view_, id_);
  if (capacity >= (own.has_capacity() ? own.capacity() : view_.places_size())) return;
  change_view([&](wire::View& next) {
    std::ranges::find(*next.mutable_processes(), id_, &wire::View::Process::id)
        ->set_capacity(capacity);
    return true;
  });
}

}  // namespace cleave
