#pragma once

#include <span>
#include <string>

#include "engine/train/trainer_state.h"

// Trainer::read, write and warm_start, and the checks that Executor and KVStore share.
namespace cleave::variables {

// Throws unless it is a parameter or state, and can be used with or without ids as said.
const Var& persistent(const Program& program, const std::string& name, bool with_ids);
// A checkpoint's folder as the pservers need it. Throws if the path is empty.
std::filesystem::path absolute_folder(const std::filesystem::path& folder);
// Throws unless each id is the padding or within the variable's rows.
void check_ids(const Var& var, std::span<const int64_t> ids);
// The same, and unless there is a finite row for each.
void check_rows(const Var& var, const Tensor& rows, std::span<const int64_t> ids);
// The distinct ids of all trainers but the padding, and their rows. Throws if two rows conflict.
std::pair<Ints, Tensor> unite(const Var& var, const PlanClient::Gathered& gathered);
Tensor pick_rows(const Tensor& whole, std::span<const int64_t> ids);
void zero_padding(const Var& table, std::span<const int64_t> ids, Tensor& rows);

Tensor read_rows(TrainerState& state, const std::string& name, std::span<const int64_t> ids);
void write(TrainerState& state, const std::string& name, const Tensor& value);
void write_rows(TrainerState& state, const std::string& name, const Tensor& rows,
                std::span<const int64_t> ids);
WarmStart warm_start(TrainerState& state, const std::filesystem::path& folder, const Names& skip);

}  // namespace cleave::variables
