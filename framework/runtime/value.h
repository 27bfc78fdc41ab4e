#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "framework/ir/type.h"
#include "framework/runtime/tensor.h"

namespace cleave {

class Table;

// What a variable holds while a program runs.
//
//   kind     data               index
//   dense    the array          -
//   ragged   [all entries, ...] int64[samples + 1] of offsets, from 0 to all entries
//   sparse   [ids, ...]         int64[ids], distinct
//   table    -                  -      (see `table` and `column`)
struct Value {
  VarKind kind = VarKind::kDense;
  Tensor data;
  Tensor index;
  Table* table = nullptr;  // owned by the scope
  int column = 0;          // 0 for the table's own values, then one for each optimizer slot
  // Its ids came out of a search for distinct ones in this process, and so need no check.
  bool distinct = false;

  Value() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): a tensor is a dense value.
  Value(Tensor dense) : data(std::move(dense)) {}
  Value(VarKind kind, Tensor data, Tensor index)
      : kind(kind), data(std::move(data)), index(std::move(index)) {}

  static Value ragged(Tensor values, Tensor offsets) {
    return {VarKind::kRagged, std::move(values), std::move(offsets)};
  }
  static Value sparse(Tensor ids, Tensor rows) {
    return {VarKind::kSparseRows, std::move(rows), std::move(ids)};
  }

  [[nodiscard]] bool present() const { return data.defined() || table != nullptr; }
  // The length of the first axis of a dense or ragged value.
  [[nodiscard]] int64_t samples() const {
    return kind == VarKind::kRagged ? index.size() - 1 : data.rows();
  }
};

// Values by name: a batch, or the results of a run.
using Feed = std::map<std::string, Value, std::less<>>;

// Throws, with what was expected and what came, unless the value is a well-formed one of this type.
void check_value(const Value& value, const Type& type);

// Some consecutive samples of a dense or ragged value, and the reverse.
Value slice_samples(const Value& value, int64_t first, int64_t count);
Value join_samples(std::span<const Value> parts);

}  // namespace cleave
