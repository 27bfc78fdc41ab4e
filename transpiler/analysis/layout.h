#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "framework/ir/program.h"
#include "framework/ir/roles.h"
#include "transpiler/options.h"

namespace cleave {

// The slices of each dense parameter, in order. Tables, and state that is no parameter's slot, are
// on every pserver.
using Layout = std::map<std::string, std::vector<Slice>, std::less<>>;

Layout find_layout(const Program& source, const PlanOptions& options);

// Fluid's rule: the number of rows in each of at most `most` blocks.
Ints slice_rows(const Shape& shape, int most, int64_t min_block_size);

// The part of the slice's parameter, or of one of its slots, that goes with the slice.
Var slice_variable(const Program& source, const Var& whole, const Slice& slice);
// Its name: w.sum becomes w.block0.sum.
std::string slice_name(const Var& whole, const Slice& slice);

int64_t bytes_of(const Type& static_type);

}  // namespace cleave
