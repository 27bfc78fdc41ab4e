#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "rpc/wire/wire.pb.h"

// Questions about a view, and the changes that lead to the next. A change is made to a view that
// has its new number already.
namespace cleave {

using ProcessId = uint64_t;  // never 0

// Null if it is not in the view.
const wire::View::Process* find_process(const wire::View& view, ProcessId id);
// "pserver 1 (host:port)", after the first place of which it is the primary.
std::string name_process(const wire::View& view, ProcessId id);
bool holds_a_copy(const wire::View& view, ProcessId id);
// Whether every place of which it is the primary has a backup.
bool can_expel(const wire::View& view, ProcessId id);
// Whether the primary should swap with its backup, so as to leave or to even out the load.
bool should_hand_over(const wire::View& view, int place);
// Throws unless every copy is on a process of the view.
void check_view(const wire::View& view);
// For `cleave status`.
std::string describe_view(const wire::View& view);

// Gives each process its own place, and the backup of another. Both copies start empty.
void deal_first_places(wire::View& view);
// Its backups take over. It must be possible.
void expel(wire::View& view, ProcessId id);
void hand_over(wire::View& view, int place);
// The joining copy has caught up.
void complete_copy(wire::View& view, int place);
// Starts the copies that are missing, or that should move. A process sends or takes one at a time.
void start_copies(wire::View& view);

}  // namespace cleave
