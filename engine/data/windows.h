#pragma once

#include <cstdint>
#include <span>

#include "framework/runtime/value.h"

// Rows of one width for sequence models. Most histories are short, so a row holds several runs of
// items. Each run starts with a 0, which also fills the row up.
namespace cleave::data {

// For each user, the ids from a start up to an end.
struct Runs {
  std::span<const int64_t> ids;
  std::span<const int64_t> starts;
  std::span<const int64_t> ends;

  // Throws unless each lies within the ids.
  void check() const;
};

// "history" and "label", both [rows, width]. Each id is a label once, at the place of the id before
// it, and the other labels are 0.
Feed windows_to_learn(const Runs& runs, int64_t width);

// "history", with the last width - 1 ids of each run, and "ends", where in it each run ends.
Feed latest_windows(const Runs& runs, int64_t width);

}  // namespace cleave::data
