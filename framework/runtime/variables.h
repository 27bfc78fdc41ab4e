#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "framework/runtime/scope.h"

namespace cleave {

// Throws, naming the table, the id and the bound, unless each id is the padding id or from 0 to
// bound - 1. A negative bound allows any id.
void check_ids(std::span<const int64_t> ids, std::string_view table, int64_t bound,
               std::optional<int64_t> padding_id);
inline void check_ids(std::span<const int64_t> ids, const Var& var) {
  check_ids(ids, var.name, var.type.shape[0], var.padding_id());
}

}  // namespace cleave

// What trainers, pservers, stores and checkpoints share in reading and writing a program's state.
namespace cleave::variables {

// Throws unless it is a parameter or state, and can be used with or without ids as said.
const Var& persistent(const Program& program, const std::string& name, bool with_ids);
// Gives a table's slot the table's padding id, which may lie outside their bound, and its shards.
Var like_its_table(const Program& program, Var var);

// Throws unless the value is finite and of that type.
void check_written(const std::string& name, const Tensor& value, const Type& type);
// The same for a row of each id, which must be within the variable.
void check_rows(const Var& var, const Tensor& rows, std::span<const int64_t> ids);
// Each trainer gives ids and their rows. The result has each id once, and no padding. Throws if two
// rows conflict.
std::pair<Tensor, Tensor> unite(const Var& var, const std::map<int, std::vector<Value>>& by_rank);

// A row for each id, wherever the variable is kept. `fetch` gives a dense variable whole, or a
// table's row for each id. It is not called unless all ids are within the variable.
Tensor read_rows(const Program& program, const std::string& name, std::span<const int64_t> ids,
                 const std::function<Tensor(const Var&)>& fetch);
Tensor read_rows(const Scope& scope, const std::string& name, std::span<const int64_t> ids);

Tensor pick_rows(const Tensor& whole, std::span<const int64_t> ids);
void put_rows(Tensor& whole, std::span<const int64_t> ids, const Tensor& rows);

}  // namespace cleave::variables
