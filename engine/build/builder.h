#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/build/init.h"
#include "framework/ir/program.h"

namespace cleave {

class Variable;

// Which samples an op that mixes samples sees: the whole job's, or one trainer's.
enum class BatchScope : uint8_t { kJob, kTrainer };

struct ProgramOptions {
  int64_t seed = 0;
  BatchScope batch_scope = BatchScope::kJob;
};

struct ParameterOptions {
  // By default Xavier's uniform with two or more axes, and zeros with fewer.
  std::optional<Initializer> init;
  bool trainable = true;
  double rate_multiplier = 1;
};

struct TableOptions {
  std::optional<int64_t> num_rows;  // if given, ids outside 0 to num_rows - 1 are refused
  std::optional<Initializer> init;  // by default normal with deviation 0.01
  std::optional<int64_t> padding_id;
  bool trainable = true;
  double rate_multiplier = 1;
  int64_t admit_after = 1;              // an id gets its row at this many steps that hold it
  std::optional<int64_t> expire_after;  // a row last updated over this many steps ago is absent
  std::string dtype = "float32";        // or "bfloat16" or "float16": of the rows as stored
  std::optional<int64_t> max_rows;      // the least useful rows make room for new ones
};

// Builds a program, checking each addition as it is made. A call that throws changes nothing.
// It is a handle: copies, and every Variable, refer to the same program and keep it alive.
// Not thread-safe.
class Builder {
 public:
  explicit Builder(const ProgramOptions& options = {});
  // Goes on with a program, which is not verified here.
  explicit Builder(Program program);

  [[nodiscard]] const Program& program() const { return *program_; }
  // For changes that the methods below do not cover. atomically() undoes only additions.
  [[nodiscard]] Program& edit() const { return *program_; }
  // Throws if there is no such variable.
  [[nodiscard]] Variable variable(std::string_view name) const;
  // The name of a variable of this program. Throws for one of another.
  [[nodiscard]] const std::string& name_of(const Variable& variable) const;

  // The shape is static, [kBatch, ...], or [kBatch, kDynamic, ...] for a list per sample.
  Variable input(std::string_view name, const Shape& shape, DType dtype = DType::kFloat32);
  Variable parameter(std::string_view name, const Shape& shape,
                     const ParameterOptions& options = {});
  Variable table(std::string_view name, int64_t dim, const TableOptions& options = {});
  // Declares an input, a parameter or a table of any program in this one, under `name` if that is
  // given. It comes without its optimizer. Cloning the same one again does nothing.
  Variable clone_variable(const Variable& variable, std::string_view name = {});

  // Appends an op with one output to the forward block. The output's name is new_name(name, type).
  Variable op(std::string_view type, const std::vector<Variable>& inputs, Attrs attrs = {},
              std::string_view name = {});
  // The same for an op with one output for each of `names`, of which any may be empty.
  std::vector<Variable> op_with_outputs(std::string_view type, const std::vector<Variable>& inputs,
                                        Attrs attrs, const Names& names);

  // `name`, if it is valid and free; if it is empty, a free one of stem_0, stem_1, ...
  [[nodiscard]] std::string new_name(std::string_view name, std::string_view stem) const;

  // Calls `build` and returns its result. If it throws, the variables and forward ops that it
  // added are taken out again. Calls may be nested.
  template <typename Build>
  auto atomically(const Build& build) {
    const Mark start = mark();
    try {
      return build();
    } catch (...) {
      roll_back(start);
      throw;
    }
  }

 private:
  struct Mark {
    size_t vars = 0;
    size_t forward_ops = 0;
  };

  [[nodiscard]] Mark mark() const;
  void roll_back(Mark start);

  std::shared_ptr<Program> program_;
};

// A variable of a program that is being built.
class Variable {
 public:
  [[nodiscard]] Builder builder() const { return builder_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  // Valid until the next variable is added.
  [[nodiscard]] const Var& var() const { return builder_.program().var(name_); }
  [[nodiscard]] Type type() const { return var().type; }
  [[nodiscard]] Shape shape() const { return var().type.shape; }

 private:
  friend class Builder;

  Variable(Builder builder, std::string name)
      : builder_(std::move(builder)), name_(std::move(name)) {}

  Builder builder_;
  std::string name_;
};

// Throws unless a user may choose this name: 1 to 200 bytes, with no control character, no space
// at either end, and no '@', which marks the names that Cleave derives.
void check_name(std::string_view name);

}  // namespace cleave
