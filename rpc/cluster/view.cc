#include "rpc/cluster/view.h"

#include <algorithm>
#include <set>

#include "framework/base/error.h"
#include "rpc/wire/limits.h"

namespace cleave {

using Place = wire::View::Place;

void assign(wire::View::Copy& copy, ProcessId process, uint64_t since) {
  copy.set_process(process);
  copy.set_since(since);
}

int64_t count_primaries(const wire::View& view, ProcessId id) {
  return std::ranges::count(view.places(), id,
                            [](const Place& place) { return place.primary().process(); });
}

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
    if (process.has_capacity())
      text += fmt::format("  {} has memory for {} copies\n", process.address(), process.capacity());
    if (!holds_a_copy(view, process.id()))
      text += fmt::format("  {} is spare\n", process.address());
  }
  return text;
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

}  // namespace cleave
