#pragma once

#include "engine/build/nn.h"

// The parts of some layers that make no parameters, for a caller that has its own.
namespace cleave::nn {

// Of layer_norm.
Variable standardize(const Variable& x, double epsilon);
// Of batch_norm. Each step moves the two parameters towards its batch's figures.
Variable standardize_batch(const Variable& x, const Variable& running_mean,
                           const Variable& running_variance, double momentum, double epsilon,
                           const std::optional<Variable>& weight,
                           const std::optional<Variable>& bias);
// Of gru. `gates` is the input's part of them, [batch, length, 3 * units].
Variable gru_states(const Variable& gates, const Variable& weight,
                    const std::optional<Variable>& bias, const std::optional<Variable>& start,
                    const std::optional<Variable>& mask);

}  // namespace cleave::nn
