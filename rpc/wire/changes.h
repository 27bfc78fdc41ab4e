#pragma once

#include <algorithm>

#include "rpc/wire/wire.pb.h"

namespace cleave {

// False if it is there already.
inline bool add_change(wire::Changes& known, const wire::Change& change) {
  const bool is_new = std::ranges::none_of(known.changes(), [&](const wire::Change& other) {
    return other.rank() == change.rank() && other.incarnation() == change.incarnation() &&
           other.returns() == change.returns();
  });
  if (is_new) *known.add_changes() = change;
  return is_new;
}

}  // namespace cleave
