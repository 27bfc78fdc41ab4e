#include "rpc/cluster/placement.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <tuple>

namespace cleave {
namespace {

using Place = wire::View::Place;
using Process = wire::View::Process;

std::string_view host_of(const Process& process) {
  return std::string_view(process.address()).substr(0, process.address().rfind(':'));
}

bool is_draining(const wire::View& view, const wire::View::Copy& copy) {
  const Process* process = find_process(view, copy.process());
  return process != nullptr && process->draining();
}

struct Load {
  const Process* process;
  int64_t copies;

  [[nodiscard]] bool has_room() const {
    return !process->has_capacity() || copies < process->capacity();
  }
  [[nodiscard]] bool is_too_much() const {
    return process->has_capacity() && copies > process->capacity();
  }
};

bool should_move(const Load& from, const Load& to) {
  if (to.process->draining()) return false;
  return from.process->draining() ||
         (to.has_room() && (from.is_too_much() || from.copies > to.copies + 1));
}

// Chooses where copies go. With one copy, a place has a backup only on its way to another process.
class Placer {
 public:
  explicit Placer(wire::View& view) : view_(&view) {
    for (const Place& place : view.places()) {
      const ProcessId other = (place.has_joining() ? place.joining() : place.backup()).process();
      ++loads_[other];
      if (view.copies() > 1 || other == 0) ++loads_[place.primary().process()];
      if (place.has_joining() || (view.copies() == 1 && place.has_backup()))
        busy_.insert({place.primary().process(), other});
    }
  }

  void consider(Place& place) {
    if (place.has_joining() || (view_->copies() == 1 && place.has_backup())) return;
    const Process* target = find_target(place);
    if (target == nullptr) {
      if (is_draining(*view_, place.backup())) place.clear_backup();
      return;
    }
    if (busy_.contains(place.primary().process()) || busy_.contains(target->id())) return;
    const ProcessId leaver = (view_->copies() == 1 ? place.primary() : place.backup()).process();
    if (!is_better(place, *target, find_process(*view_, leaver))) return;
    assign(*place.mutable_joining(), target->id(), view_->number());
    --loads_[leaver];
    ++loads_[target->id()];
    busy_.insert({place.primary().process(), target->id()});
  }

 private:
  Load load_of(const Process& process) { return {&process, loads_[process.id()]}; }

  [[nodiscard]] bool shares_host(const Place& place, const Process& process) const {
    return view_->copies() > 1 &&
           host_of(process) == host_of(*find_process(*view_, place.primary().process()));
  }

  const Process* find_target(const Place& place) {
    const auto cost = [&](const Process& process) {
      return std::tuple(!load_of(process).has_room(), shares_host(place, process),
                        loads_[process.id()]);
    };
    const Process* target = nullptr;
    for (const Process& process : view_->processes()) {
      if (process.draining() || process.id() == place.primary().process() ||
          process.id() == place.backup().process()) {
        continue;
      }
      if (target == nullptr || cost(process) < cost(*target)) target = &process;
    }
    return target;
  }

  // Another host counts for more than an even load.
  bool is_better(const Place& place, const Process& target, const Process* holder) {
    if (holder == nullptr) return load_of(target).has_room();
    const bool must_move = holder->draining() || load_of(*holder).is_too_much();
    if (!must_move && shares_host(place, target) != shares_host(place, *holder))
      return !shares_host(place, target) && load_of(target).has_room();
    return should_move(load_of(*holder), load_of(target));
  }

  wire::View* view_;
  std::map<ProcessId, int> loads_;  // once the moves have ended
  std::set<ProcessId> busy_;
};

}  // namespace

void deal_first_places(wire::View& view) {
  const int count = view.processes_size();
  const auto host = [&](int number) { return host_of(view.processes(number)); };
  std::vector<int> ring(count);
  std::iota(ring.begin(), ring.end(), 0);
  std::ranges::stable_sort(ring, {}, host);
  std::map<std::string_view, int> crowds;
  int stride = 1;
  for (const int number : ring) stride = std::max(stride, ++crowds[host(number)]);
  // That many steps round the ring lead off any host, unless one has over half of the processes.
  stride = std::min(stride, count / 2);
  std::vector<int> partners(count);
  for (int at = 0; at < count; ++at) partners[ring[at]] = ring[(at + stride) % count];
  for (int64_t number = 0; Place& place : *view.mutable_places()) {
    const auto own = static_cast<int>(number++ * count / view.places_size());
    assign(*place.mutable_primary(), view.processes(own).id(), 0);
    if (view.copies() > 1) assign(*place.mutable_backup(), view.processes(partners[own]).id(), 0);
  }
}

bool should_hand_over(const wire::View& view, int place) {
  const Place& copies = view.places(place);
  if (!copies.has_backup() || (copies.has_joining() && !is_draining(view, copies.primary())))
    return false;
  const auto load_of = [&](const wire::View::Copy& copy) {
    return Load{find_process(view, copy.process()), count_primaries(view, copy.process())};
  };
  return should_move(load_of(copies.primary()), load_of(copies.backup()));
}

void start_copies(wire::View& view) {
  std::vector<Place*> places;
  for (Place& place : *view.mutable_places()) {
    if (is_draining(view, place.joining())) place.clear_joining();
    if (view.copies() == 1 && !should_hand_over(view, static_cast<int>(places.size())))
      place.clear_backup();
    places.push_back(&place);
  }
  // A backup that moves also lets its primary hand over, so the most loaded of those go first.
  std::ranges::stable_sort(places, {}, [&](const Place* place) {
    return std::tuple(place->has_backup(), !is_draining(view, place->primary()),
                      !is_draining(view, place->backup()),
                      -count_primaries(view, place->primary().process()));
  });
  Placer placer(view);
  for (Place* place : places) placer.consider(*place);
}

void drain_down_to(wire::View& view, int processes) {
  std::vector<Process*> staying;
  for (Process& process : *view.mutable_processes()) {
    if (!process.draining()) staying.push_back(&process);
  }
  // New processes find the job at its first door.
  std::ranges::stable_partition(staying, [&](const Process* process) {
    return !view.doors().empty() && process->address() == view.doors(0);
  });
  for (size_t extra = processes; extra < staying.size(); ++extra)
    staying[extra]->set_draining(true);
}

}  // namespace cleave
