#pragma once

#include "engine/train/trainer_state.h"

namespace cleave {

// Trainer::evaluate. A dataset is dealt to the trainers that take part, so all of it is scored.
Metrics run_evaluation(TrainerState& state, BatchSource& batches);

}  // namespace cleave
