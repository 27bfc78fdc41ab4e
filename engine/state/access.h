#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "framework/ir/program.h"
#include "framework/runtime/tensor.h"
#include "framework/storage/padding.h"

// What Trainer, Executor, KVStore and Checkpoint share in reading and writing a program's state.
namespace cleave::variables {

// Throws unless it is a parameter or state, and can be used with or without ids as said.
const Var& persistent(const Program& program, const std::string& name, bool with_ids);
// A checkpoint's folder as the pservers need it. Throws if the path is empty.
std::filesystem::path absolute_folder(const std::filesystem::path& folder);
// Throws unless each id is the padding or within the variable's rows.
void check_ids(const Var& var, std::span<const int64_t> ids);
// Throws unless the value is finite and of that type.
void check_written(const std::string& name, const Tensor& value, const Type& type);
// Both of these, for a row of each id.
void check_rows(const Var& var, const Tensor& rows, std::span<const int64_t> ids);

std::span<const std::byte> row_of(const Tensor& tensor, int64_t row);
void set_row(Tensor& tensor, int64_t row, std::span<const std::byte> bytes);
Tensor pick_rows(const Tensor& whole, std::span<const int64_t> ids);

}  // namespace cleave::variables
