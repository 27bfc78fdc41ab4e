#pragma once

#include <atomic>

#include "engine/train/trainer_state.h"

namespace cleave {

// Trainer::train.
TrainResult run_training(TrainerState& state, BatchSource& batches, const TrainOptions& options,
                         const std::atomic<bool>& stop_requested);

}  // namespace cleave
