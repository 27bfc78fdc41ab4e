#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace cleave {

// How far training has come in one part of a stream: a file, or a partition of a topic.
struct Mark {
  // As an offset: the part no longer exists, so that its mark can be dropped.
  static constexpr int64_t kGone = -1;

  int64_t offset = 0;  // a file's lines or rows that are done, or a partition's next offset
  // Tells the part from another of its name. It is of a file's end, or of a topic's cluster.
  uint64_t hash = 0;
  // A file's size when it was read, and whether every sample within that is done.
  int64_t bytes = 0;
  bool finished = false;

  bool operator==(const Mark&) const = default;
};

// By the parts' names.
using Marks = std::map<std::string, Mark>;

}  // namespace cleave
