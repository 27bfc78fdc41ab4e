#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "framework/ir/attrs.h"
#include "framework/ir/type.h"

namespace cleave {

enum class Role : uint8_t {
  kTemporary,  // written by one op
  kInput,      // fed by the caller or, on a pserver, sent by a trainer
  kParameter,  // a dense parameter or a table
  kState,      // an optimizer slot, a counter or a rate
};

inline constexpr uint32_t kLogicalShards = 65536;
inline constexpr std::array<std::string_view, 3> kTableDtypes{"float32", "bfloat16", "float16"};

// Attributes of variables. Parameters and state have `init`:
//   init, init_args   "constant" [value], "normal" [mean, deviation], "uniform" [low, high], or
//                     "values" [every element]
//   trainable         false for a frozen parameter
//   minimizes         the loss whose gradient updates this parameter
//   rate_multiplier   scales this parameter's learning rate
//   padding_id        the id that a table reads as zeros and never stores
//   admit_after, expire_after, max_rows   bound a table's size: see Table
//   dtype             one of kTableDtypes, in which a table stores its own values
//   tally             marks a table that counts its lookups, and that no optimizer changes
//   tracks            marks a parameter that follows a figure of the batches, and no optimizer
//   rate              marks the state that holds an optimizer's base rate
//   slot_of           the parameter that this optimizer state belongs to; a slot of kind table
//                     lives beside that table's rows and has a constant init
//   slice_of, first_row   on a pserver: the whole variable that this is a block or a copy of
//   metric            a scalar that `evaluate` reports
struct Var {
  std::string name;
  Role role = Role::kTemporary;
  Type type;
  Attrs attrs;

  [[nodiscard]] bool persistent() const { return role == Role::kParameter || role == Role::kState; }
  [[nodiscard]] bool is_table() const { return type.kind == VarKind::kTable; }
  [[nodiscard]] bool is_float16() const {
    return attrs.get_or<std::string>("dtype", "") == "float16";
  }
  [[nodiscard]] bool trainable() const {
    return role == Role::kParameter && attrs.get_or("trainable", true);
  }
  [[nodiscard]] std::optional<int64_t> padding_id() const {
    return attrs.get_if<int64_t>("padding_id");
  }
  [[nodiscard]] std::string whole_name() const { return attrs.get_or("slice_of", name); }
  [[nodiscard]] int64_t first_row() const { return attrs.get_or<int64_t>("first_row", 0); }
  // A table's logical shards: a power of two. Each has its own part of max_rows, and that must be
  // large for them all to fill at about the same time.
  [[nodiscard]] uint32_t shards() const {
    constexpr uint64_t kLeastRows = 1024;
    const uint64_t rows = attrs.get_or("max_rows", INT64_MAX);
    return std::clamp<uint64_t>(std::bit_floor(rows / kLeastRows), 1, kLogicalShards);
  }

  bool operator==(const Var&) const = default;
};

// The most that `admit_after`, `expire_after` and `max_rows` can be.
inline constexpr int64_t kMostSteps = int64_t{1} << 60;

// An op updates a persistent variable in place by naming it as both an input and an output.
struct Op {
  std::string type;
  Names inputs;
  Names outputs;
  Attrs attrs;

  bool operator==(const Op&) const = default;
};

struct Block {
  std::string name;
  std::vector<Op> ops;

  bool operator==(const Block&) const = default;
};

// The blocks of a program as a user builds it, in the order in which a step runs them.
inline constexpr std::string_view kForwardBlock = "forward";
inline constexpr std::string_view kBackwardBlock = "backward";
inline constexpr std::string_view kUpdateBlock = "update";

// The number of steps applied, and the normaliser N of the current one.
inline constexpr const char* kStepVar = "@STEP";
inline constexpr const char* kWeightVar = "@WEIGHT";

// A plain value: copy it freely. All blocks share the variables.
// Attributes: `seed` and `batch_scope`, and in a transpiled program its place in the plan.
class Program {
 public:
  Attrs attrs;
  std::vector<Block> blocks;

  // In the order in which they were added. Adding one invalidates references to the others.
  [[nodiscard]] const std::vector<Var>& vars() const { return vars_; }
  [[nodiscard]] bool has_var(std::string_view name) const { return positions_.contains(name); }
  // These throw if there is no such variable.
  [[nodiscard]] int position_of(std::string_view name) const;
  [[nodiscard]] const Var& var(std::string_view name) const { return vars_[position_of(name)]; }
  Attrs& var_attrs(std::string_view name) { return vars_[position_of(name)].attrs; }

  // Whether the variable is trainable and has a gradient.
  [[nodiscard]] bool trains(std::string_view name) const;

  // Throws if the name is taken.
  const Var& add_var(Var var);
  // Carries a variable of another program into this one, under `name` if that is given.
  // Cloning the same variable again does nothing; a different one of that name is an error.
  const Var& clone_variable(const Var& var, std::string_view name = {});
  // Drops the temporaries that no op names.
  void drop_unused_temporaries();
  // `stem` if it is free, else the first free one of stem_1, stem_2, ...
  [[nodiscard]] std::string unique_name(std::string_view stem) const;

  [[nodiscard]] const Block* find_block(std::string_view name) const;
  // Appends an empty block if there is none of that name.
  Block& block(std::string_view name);
  // No ops if there is no such block.
  [[nodiscard]] const std::vector<Op>& ops(std::string_view block_name) const;

  [[nodiscard]] uint64_t seed() const { return attrs.get_or<int64_t>("seed", 0); }

  bool operator==(const Program& other) const;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
  };

  std::vector<Var> vars_;
  std::unordered_map<std::string, int, Hash, std::equal_to<>> positions_;
};

// The optimizer state of each parameter and table that has any.
std::map<std::string, std::vector<const Var*>> slots_by_parameter(const Program& program);

// Whether the op reads only the shape of its input.
bool takes_only_shape(const Op& op);
// The parameters, and the values of the forward block that are made from them.
std::set<std::string> learnt_values(const Program& program);

// The program with each variable replaced by what `change` gives, or dropped if it gives nothing.
Program change_variables(const Program& program,
                         const std::function<std::optional<Var>(Var)>& change);

inline std::string grad_name(std::string_view name) { return std::string(name) + "@GRAD"; }

}  // namespace cleave
