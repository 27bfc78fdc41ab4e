#include "rpc/cluster/view.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <tuple>

#include "framework/base/error.h"
#include "rpc/wire/limits.h"

namespace cleave {
namespace {

using Place = wire::View::Place;

void assign(wire::View::Copy& copy, ProcessId process, uint64_t since) {
  copy.set_process(process);
  copy.set_since(since);
}

std::string_view host_of(const wire::View::Process& process) {
  return std::string_view(process.address()).substr(0, process.address().rfind(':'));
}

bool is_draining(const wire::View& view, const wire::View::Copy& copy) {
  const wire::View::Process* process = find_process(view, copy.process());
  return process != nullptr && process->draining();
}

int64_t count_primaries(const wire::View& view, ProcessId id) {
  return std::ranges::count(view.places(), id,
                            [](const Place& place) { return place.primary().process(); });
}

// Chooses where backups go.
class Placer {
 public:
  explicit Placer(wire::View& view) : view_(&view) {
    for (const Place& place : view.places()) {
      ++loads_[place.primary().process()];
      ++loads_[(place.has_joining() ? place.joining() : place.backup()).process()];
      if (place.has_joining()) busy_.insert({place.primary().process(), place.joining().process()});
    }
  }

  void consider(Place& place) {
    if (place.has_joining()) return;
    const wire::View::Process* target = nullptr;
    for (const wire::View::Process& process : view_->processes()) {
      if (process.draining() || process.id() == place.primary().process() ||
          process.id() == place.backup().process()) {
        continue;
      }
      if (target == nullptr || cost(place, process) < cost(place, *target)) target = &process;
    }
    if (target == nullptr) {
      if (is_draining(*view_, place.backup())) place.clear_backup();
      return;
    }
    if (busy_.contains(place.primary().process()) || busy_.contains(target->id())) return;
    const wire::View::Process* backup = find_process(*view_, place.backup().process());
    if (backup != nullptr && !backup->draining() &&
        cost(place, *target, 1) >= cost(place, *backup)) {
      return;
    }
    assign(*place.mutable_joining(), target->id(), view_->number());
    --loads_[place.backup().process()];
    ++loads_[target->id()];
    busy_.insert({place.primary().process(), target->id()});
  }

 private:
  // Another host counts for more than an even load.
  std::pair<bool, int> cost(const Place& place, const wire::View::Process& process, int more = 0) {
    return {host_of(process) == host_of(*find_process(*view_, place.primary().process())),
            loads_[process.id()] + more};
  }

  wire::View* view_;
  std::map<ProcessId, int> loads_;  // once the joining copies have caught up
  std::set<ProcessId> busy_;
};

}  // namespace

const wire::View::Process* find_process(const wire::View& view, ProcessId id) {
  const auto found = std::ranges::find(view.processes(), id, &wire::View::Process::id);
  return found == view.processes().end() ? nullptr : &*found;
}

std::string name_process(const wire::View& view, ProcessId id) {
  const std::string& address = find_process(view, id)->address();
  for (int number = 0; number < view.places_size(); ++number) {
    if (view.places(number).primary().process() == id)
      return fmt::format("pserver {} ({})", number, address);
  }
  return fmt::format("the pserver at {}", address);
}

bool holds_a_copy(const wire::View& view, ProcessId id) {
  return std::ranges::any_of(view.places(), [&](const Place& place) {
    return place.primary().process() == id || place.backup().process() == id ||
           place.joining().process() == id;
  });
}

bool can_expel(const wire::View& view, ProcessId id) {
  return std::ranges::all_of(view.places(), [&](const Place& place) {
    return place.primary().process() != id || place.has_backup();
  });
}

bool should_hand_over(const wire::View& view, int place) {
  const Place& copies = view.places(place);
  if (!copies.has_backup() || is_draining(view, copies.backup())) return false;
  if (is_draining(view, copies.primary())) return true;
  return !copies.has_joining() && count_primaries(view, copies.primary().process()) >
                                      count_primaries(view, copies.backup().process()) + 1;
}

void check_view(const wire::View& view) {
  std::set<ProcessId> ids;
  for (const wire::View::Process& process : view.processes()) ids.insert(process.id());
  const auto is_sound = [&](const Place& place) {
    std::set<ProcessId> holders{place.primary().process()};
    return (!place.has_backup() || holders.insert(place.backup().process()).second) &&
           (!place.has_joining() || holders.insert(place.joining().process()).second) &&
           std::ranges::all_of(holders, [&](ProcessId id) { return ids.contains(id); });
  };
  if (ids.contains(0) || std::cmp_not_equal(ids.size(), view.processes_size()) ||
      view.places().empty() || std::cmp_greater(view.places_size(), kMaxProcesses) ||
      !std::ranges::all_of(view.places(), is_sound)) {
    fail("view {} is malformed", view.number());
  }
}

std::string describe_view(const wire::View& view) {
  const auto address = [&](const wire::View::Copy& copy) {
    return find_process(view, copy.process())->address();
  };
  std::string text = fmt::format("view {} has {} pserver processes, after {} failovers\n",
                                 view.number(), view.processes_size(), view.failovers());
  for (int number = 0; const Place& place : view.places()) {
    text +=
        fmt::format("  pserver {} is at {}, with {}", number++, address(place.primary()),
                    place.has_backup() ? "a backup at " + address(place.backup()) : "no backup");
    if (place.has_joining()) text += "; it is being copied to " + address(place.joining());
    text += '\n';
  }
  for (const wire::View::Process& process : view.processes()) {
    if (process.draining()) text += fmt::format("  {} is draining\n", process.address());
    if (!holds_a_copy(view, process.id()))
      text += fmt::format("  {} is spare\n", process.address());
  }
  return text;
}

void deal_first_places(wire::View& view) {
  const int count = view.processes_size();
  const auto host = [&](int number) { return host_of(view.processes(number)); };
  std::vector<int> ring(count);
  std::iota(ring.begin(), ring.end(), 0);
  std::ranges::stable_sort(ring, {}, host);
  std::map<std::string_view, int> crowds;
  int stride = 1;
  for (const int number : ring) {
    stride = std::max(stride, ++crowds[host(number)]);
    const ProcessId id = view.processes(view.places_size()).id();
    assign(*view.add_places()->mutable_primary(), id, 0);
  }
  // That many steps round the ring lead off any host, unless one has over half of the processes.
  stride = std::min(stride, count / 2);
  for (int at = 0; at < count; ++at) {
    assign(*view.mutable_places(ring[at])->mutable_backup(),
           view.processes(ring[(at + stride) % count]).id(), 0);
  }
}

void expel(wire::View& view, ProcessId id) {
  if (count_primaries(view, id) > 0) view.set_failovers(view.failovers() + 1);
  for (Place& place : *view.mutable_places()) {
    if (place.primary().process() == id) {
      assign(*place.mutable_primary(), place.backup().process(), view.number());
      place.clear_backup();
      place.clear_joining();  // it may have more of the log than the new primary
    }
    if (place.backup().process() == id) place.clear_backup();
    if (place.joining().process() == id) place.clear_joining();
  }
  auto& processes = *view.mutable_processes();
  processes.erase(std::ranges::find(processes, id, &wire::View::Process::id));
}

void hand_over(wire::View& view, int place) {
  Place& copies = *view.mutable_places(place);
  const ProcessId former = copies.primary().process();
  assign(*copies.mutable_primary(), copies.backup().process(), view.number());
  assign(*copies.mutable_backup(), former, view.number());
  copies.clear_joining();
}

void complete_copy(wire::View& view, int place) {
  Place& copies = *view.mutable_places(place);
  *copies.mutable_backup() = copies.joining();
  copies.clear_joining();
}

void start_copies(wire::View& view) {
  std::vector<Place*> places;
  for (Place& place : *view.mutable_places()) {
    if (is_draining(view, place.joining())) place.clear_joining();
    places.push_back(&place);
  }
  // A backup that moves also lets its primary hand over, so the most loaded of those go first.
  std::ranges::stable_sort(places, {}, [&](const Place* place) {
    return std::tuple(place->has_backup(), !is_draining(view, place->backup()),
                      -count_primaries(view, place->primary().process()));
  });
  Placer placer(view);
  for (Place* place : places) placer.consider(*place);
}

}  // namespace cleave
