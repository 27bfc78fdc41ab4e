#pragma once

#include <span>
#include <string>

#include "engine/state/access.h"
#include "engine/train/trainer_state.h"

// Trainer::read, write and warm_start.
namespace cleave::variables {

// The distinct ids of all trainers but the padding, and their rows. Throws if two rows conflict.
std::pair<Ints, Tensor> unite(const Var& var, const PlanClient::Gathered& gathered);

Tensor read_rows(TrainerState& state, const std::string& name, std::span<const int64_t> ids);
void write(TrainerState& state, const std::string& name, const Tensor& value);
void write_rows(TrainerState& state, const std::string& name, const Tensor& rows,
                std::span<const int64_t> ids);
// The leader of a joint call runs the first, and every trainer gives its result to the second.
std::string lead_warm_start(TrainerState& state, const std::filesystem::path& folder,
                            const Names& skip, bool grow);
WarmStart parse_warm_start(const std::string& told);

}  // namespace cleave::variables
