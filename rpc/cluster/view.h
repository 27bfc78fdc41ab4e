#pragma once

#include <cstdint>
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
int64_t count_primaries(const wire::View& view, ProcessId id);
// Throws unless every copy is on a process of the view.
void check_view(const wire::View& view);
// For `cleave status`.
std::string describe_view(const wire::View& view);

void assign(wire::View::Copy& copy, ProcessId process, uint64_t since);
// Its backups take over. It must be possible.
void expel(wire::View& view, ProcessId id);
void hand_over(wire::View& view, int place);
// The joining copy has caught up.
void complete_copy(wire::View& view, int place);

}  // namespace cleave
