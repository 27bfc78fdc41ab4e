#pragma once

#include "rpc/wire/archive.h"

namespace cleave {

// Besides its messages, a pserver learns things from its own host: whether a file is written, or
// memory is short. A primary records these, and its backup replays them, and so decides alike.
class Tape {
 public:
  // With no record, each thing is only looked at.
  void set(Archive* record) { record_ = record; }
  [[nodiscard]] bool is_replaying() const { return record_ != nullptr && record_->is_reading(); }

  template <typename Look>
  auto observe(const Look& look) {
    std::invoke_result_t<Look> seen{};
    if (!is_replaying()) seen = look();
    note(seen);
    return seen;
  }
  // A backup's fields become the primary's.
  void note(auto&... fields) {
    if (record_ != nullptr) (*record_)(fields...);
  }

 private:
  Archive* record_ = nullptr;
};

}  // namespace cleave
