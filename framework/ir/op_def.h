#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "framework/ir/program.h"

namespace cleave {

class GradBuilder;
class KernelContext;

// What a pass may know about an op that it does not emit itself.
//
// With no trait, an op that has the batch axis first in its inputs and outputs treats each sample
// on its own. Shape rules refuse anything that would break that.
enum Trait : uint16_t {
  // An output with no batch axis, made from inputs that have one, is a sum over the samples.
  kSumsBatch = 1U << 0U,
  // A sample's output depends on the other samples, or on its place among them.
  kMixesSamples = 1U << 1U,
  // f(a + a', b + b') = f(a, b) + f(a', b'): add, subtract, scale, reshape, concat.
  kLinear = 1U << 2U,
  // Linear in any one input while the others stand still: multiply, matmul.
  kMultilinear = 1U << 3U,
  // Linear in the first input while the others stand still: divide.
  kLinearInFirst = 1U << 4U,
  // In the update block: a row of the result depends only on that row of the inputs, and on
  // scalars, so the op can run on any rows of its variable.
  kRowWise = 1U << 5U,
  // In the update block: the one output is an exact int64 sum over the rows of any number of
  // inputs, so the results for slices add up to the result for the whole.
  kSumsRows = 1U << 6U,
  // Kept even when nothing reads its outputs.
  kHasEffect = 1U << 7U,
  // An input may hold no value: a trainer that sits out a step sends nothing.
  kTakesAbsent = 1U << 8U,
  // It shares work between the samples of a batch, and so is slower on a tile of them.
  kSharesWork = 1U << 9U,
};

// A shape rule checks everything that the kernel relies on: kinds, dtypes, shapes and attributes.
// It throws an Error that gives the reason; the caller adds the op and its inputs' types.
class ShapeContext {
 public:
  ShapeContext(const Program& program, const Op& op) : program_(&program), op_(&op) {}

  [[nodiscard]] int inputs() const { return static_cast<int>(op_->inputs.size()); }
  [[nodiscard]] const Var& input_var(int i) const { return program_->var(op_->inputs.at(i)); }
  [[nodiscard]] const Type& input(int i) const { return input_var(i).type; }
  [[nodiscard]] const Attrs& attrs() const { return op_->attrs; }

  void add_output(const Type& type) { outputs_.push_back(type); }
  // The next output is this input, updated in place; the op must name the same variable.
  void add_output_in_place(int input);
  // The outputs are whatever the program declares, because they come from another process.
  void add_declared_outputs();
  [[nodiscard]] const std::vector<Type>& outputs() const { return outputs_; }

 private:
  const Program* program_;
  const Op* op_;
  std::vector<Type> outputs_;
};

inline constexpr int kAnyNumber = std::numeric_limits<int>::max();

struct OpDef {
  std::string_view name;
  int min_inputs = 1;
  int max_inputs = min_inputs;
  unsigned traits = 0;
  void (*infer)(ShapeContext&) = nullptr;
  void (*gradient)(GradBuilder&) = nullptr;  // null: no gradient flows back through this op
  void (*kernel)(KernelContext&) = nullptr;
  int64_t (*multiplications)(KernelContext&) = nullptr;  // of a product that has run, for profiles

  [[nodiscard]] constexpr bool has(Trait trait) const { return (traits & trait) != 0; }
};

class OpRegistry {
 public:
  // The records must outlive the registry.
  void add(std::span<const OpDef* const> defs);
  // Throws if there is no such op.
  [[nodiscard]] const OpDef& at(std::string_view name) const;
  [[nodiscard]] std::vector<const OpDef*> all() const;

  // The types of the op's outputs. An error names the op and the types that it was given.
  [[nodiscard]] std::vector<Type> infer(const Program& program, const Op& op) const;

 private:
  std::map<std::string_view, const OpDef*, std::less<>> defs_;
};

// Whether the op's outputs for a batch are those for its tiles, joined, or added up if it sums.
bool can_run_in_tiles(const Program& program, const Op& op, const OpRegistry& registry);

// Appends an op to a block, and declares the outputs that the program lacks as temporaries.
// If the op is refused, the program is unchanged.
void append_op(Program& program, std::string_view block, Op op, const OpRegistry& registry);

}  // namespace cleave
