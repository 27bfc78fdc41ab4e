#pragma once

#include <optional>

#include "rpc/wire/wire.pb.h"

// A job's views, as one file each in the folder that they name. A file is made by one atomic
// create, so of all the views that are proposed for a number, one counts. There is no other
// arbiter. These throw if the storage fails.
namespace cleave {

void store_first_view(const wire::View& view);
// It counts only if `latest_view` then gives it, or one that follows from it.
void propose_view(const wire::View& view);
// The newest from this one on. Nothing once the job has ended.
std::optional<wire::View> latest_view(const wire::View& known);
// Ends the job for any process that still looks. Never throws.
void remove_views(const wire::View& known);

}  // namespace cleave
