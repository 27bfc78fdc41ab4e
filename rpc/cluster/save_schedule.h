#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "rpc/wire/archive.h"

namespace cleave {

// Says when a job saves by itself. By time, that is after a second, and then at intervals that
// double up to ten minutes, but seldom enough for saves to take a fiftieth of the run.
class SaveSchedule {
 public:
  static constexpr Seconds kNever = std::numeric_limits<Seconds>::infinity();

  SaveSchedule() = default;
  // With `steps`, a save is also due at each multiple. No interval is longer than `seconds`, unless
  // that is 0. With kNever, time does not count.
  SaveSchedule(int64_t steps, Seconds seconds) : steps_(steps), seconds_(seconds) {}

  [[nodiscard]] bool is_due() const { return due_; }
  // `bytes` are what a save would write now.
  void note_steps(int64_t before, int64_t after, int64_t bytes, Seconds now);
  // Whether the save succeeds or not. In between, time makes no other due.
  void begin_save(Seconds now);
  void end_save(Seconds now);
  // The trainers no longer stand still for it.
  void end_pause(Seconds now);
  void try_again() { due_ = true; }
  // What a stream teaches is to be served soon, so by default its saves stay frequent.
  void follow_stream(bool follows) { follows_stream_ = follows; }
  void transfer(Archive& archive);

 private:
  [[nodiscard]] Seconds interval() const;

  int64_t steps_ = 0;
  Seconds seconds_ = kNever;
  bool due_ = false;
  bool follows_stream_ = false;
  std::optional<Seconds> first_step_at_;
  std::optional<Seconds> began_at_;
  std::optional<Seconds> paused_at_;
  Seconds ended_at_ = 0;
  int64_t bytes_ = 0;
  // Of the last save.
  std::optional<Seconds> duration_;
  Seconds pause_ = 0;
  int64_t saved_bytes_ = 0;
};

}  // namespace cleave
