#pragma once

#include <span>
#include <string>

#include "engine/train/trainer_state.h"
#include "framework/runtime/variables.h"

// Trainer::write and warm_start.
namespace cleave::variables {

void write(TrainerState& state, const std::string& name, const Tensor& value);
void write_rows(TrainerState& state, const std::string& name, const Tensor& rows,
                std::span<const int64_t> ids);
// The leader of a joint call runs the first, and every trainer gives its result to the second.
std::string warm_start_on_leader(TrainerState& state, const std::filesystem::path& folder,
                                 const Names& skip, bool grow);
WarmStart parse_warm_start(const std::string& told);

}  // namespace cleave::variables
