#pragma once

#include <atomic>

#include "engine/train/trainer_state.h"

namespace cleave {

// Trainer::train and Trainer::evaluate.
TrainResult run_training(TrainerState& state, BatchSource& batches, const TrainOptions& options,
                         const std::atomic<bool>& stop_requested);
Metrics run_evaluation(TrainerState& state, BatchSource& batches);

// Where this trainer goes on in the data of that identity, or with none in the data used last.
DataPosition find_position(TrainerState& state, const std::optional<std::string>& identity);

}  // namespace cleave
