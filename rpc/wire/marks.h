#pragma once

#include "framework/base/marks.h"
#include "rpc/wire/archive.h"

// The marks of a stream, as a position carries them.
namespace cleave {

inline void transfer_fields(Archive& archive, Mark& mark) {
  archive(mark.offset, mark.hash, mark.bytes, mark.finished);
}

inline void add_marks(const Marks& marks, wire::Position& position) {
  for (const auto& [part, mark] : marks) {
    wire::Mark& added = *position.add_marks();
    added.set_part(part);
    added.set_offset(mark.offset);
    added.set_hash(mark.hash);
    added.set_bytes(mark.bytes);
    added.set_finished(mark.finished);
  }
}

// Puts the position's marks in the place of those of the same parts.
inline void move_marks(const wire::Position& position, Marks& marks) {
  for (const wire::Mark& mark : position.marks()) {
    if (mark.offset() < 0 || mark.bytes() < 0) {
      marks.erase(mark.part());
    } else {
      marks[mark.part()] = {mark.offset(), mark.hash(), mark.bytes(), mark.finished()};
    }
  }
}

}  // namespace cleave
