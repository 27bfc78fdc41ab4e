#include "engine/train/replay.h"

#include <fmt/core.h>

#include <algorithm>

#include "framework/base/hash.h"
#include "rpc/client/remote_state.h"

namespace cleave {

void Replay::note_step(bool by_hand) {
  replaying_ = false;
  records_ &= !by_hand;
  client_->catch_up();
}

void Replay::once(const std::string& call, uint64_t detail, const std::function<void()>& make) {
  const std::string key = fmt::format("{:016x}", hash_bytes(call, detail));
  if (replaying_ && remote::recall(*client_, key)) {
    client_->session().report(
        fmt::format("{} is left out: the job made it before its restart", call));
    return;
  }
  make();
  if (records_ && !in_train_) remote::note_call(*client_, key);
}

int64_t Replay::passes_left(const std::string& source, int64_t epochs, int64_t done) {
  if (!replaying_ || !counts_epochs_) return epochs;
  constexpr int64_t kEndless = int64_t{1} << 60;
  int64_t& asked = asked_[source];
  asked = std::min(asked + std::min(epochs, kEndless), kEndless);
  const int64_t left = std::clamp<int64_t>(asked - done, 0, epochs);
  if (left < epochs && epochs < kEndless && client_->session().rank() == 0) {
    client_->session().report(
        fmt::format("{} of this call's {} epochs were trained before the job's restart",
                    epochs - left, epochs));
  }
  return left;
}

}  // namespace cleave
