#pragma once

#include "rpc/cluster/view.h"

// Which processes should hold which places. All places have about as many rows.
namespace cleave {

inline constexpr int kMaxPlaces = 1024;

// Deals the view's places to its processes in runs, each with a backup if the job has two copies.
// They all start empty.
void deal_first_places(wire::View& view);
// Whether the primary should swap with its backup: to leave, for lack of memory, or for balance.
bool should_hand_over(const wire::View& view, int place);
// Starts the copies that are missing or should move, and drops those that have served their end. A
// process sends or takes one at a time.
void start_copies(wire::View& view);
// Drains the newest processes, until so many are left.
void drain_down_to(wire::View& view, int processes);

}  // namespace cleave
