#include "engine/build/builder.h"

#include <algorithm>
#include <cmath>

#include "engine/build/all_ops.h"
#include "framework/base/error.h"
#include "framework/ir/verifier.h"

namespace cleave {
namespace {

// Checks the name, and puts it in front of any complaint of `describe`, which gives the rest.
template <typename Describe>
Variable declare(Builder& builder, const char* what, std::string_view name,
                 const Describe& describe) {
  check_name(name);
  Program alone;
  try {
    Var var = describe();
    var.name = name;
    alone.add_var(std::move(var));
  } catch (const Error& error) {
    fail("{} '{}': {}", what, name, error.what());
  }
  verify(alone, all_ops());
  builder.edit().add_var(alone.var(builder.new_name(name, what)));
  return builder.variable(name);
}

void check_lengths(const Shape& shape, int first_axis) {
  for (int axis = first_axis; axis < shape.rank(); ++axis) {
    if (shape[axis] < 1) {
      fail("axis {} of {} must have a known length of at least 1", axis, to_string(shape));
    }
  }
  (void)shape.elements(first_axis);
}

Var parameter_var(const Type& type, const Initializer& init, bool trainable,
                  double rate_multiplier) {
  if (!std::isfinite(rate_multiplier) || rate_multiplier < 0) {
    fail("rate_multiplier must be 0 or more, got {}", rate_multiplier);
  }
  Var var{.role = Role::kParameter, .type = type, .attrs = init.attrs_for(type)};
  if (!trainable) var.attrs.set("trainable", false);
  if (rate_multiplier != 1) var.attrs.set("rate_multiplier", rate_multiplier);
  return var;
}

// A new op goes into the forward block, which runs before the others.
void check_available(const Program& program, const std::string& name) {
  if (program.var(name).role != Role::kTemporary) return;
  const auto writes = [&](const Op& op) { return std::ranges::count(op.outputs, name) > 0; };
  for (const Block& block : program.blocks) {
    if (block.name != kForwardBlock && std::ranges::any_of(block.ops, writes)) {
      fail("'{}' belongs to the {} block, so the forward pass cannot read it", name, block.name);
    }
  }
}

}  // namespace

void check_name(std::string_view name) {
  constexpr size_t kMaxBytes = 200;
  if (name.empty()) fail("a name cannot be empty");
  if (name.size() > kMaxBytes) {
    fail("a name can have at most {} bytes, got one of {}", kMaxBytes, name.size());
  }
  if (std::ranges::any_of(name, [](unsigned char c) { return c < ' ' || c == '\x7f'; })) {
    fail("the name {:?} has a control character", name);
  }
  if (name.front() == ' ' || name.back() == ' ') {
    fail("the name '{}' begins or ends with a space", name);
  }
  if (name.find('@') != std::string_view::npos) {
    fail("the name '{}' has an '@', which is reserved for the names that Cleave derives", name);
  }
}

Builder::Builder(const ProgramOptions& options) : program_(std::make_shared<Program>()) {
  program_->attrs.set("seed", options.seed);
  if (options.batch_scope == BatchScope::kTrainer) program_->attrs.set("batch_scope", "trainer");
  program_->block(kForwardBlock);
}

Builder::Builder(Program program) : program_(std::make_shared<Program>(std::move(program))) {}

Variable Builder::variable(std::string_view name) const {
  return {*this, program_->var(name).name};
}

const std::string& Builder::name_of(const Variable& variable) const {
  if (variable.builder_.program_ != program_) {
    fail("'{}' belongs to another program; clone_variable carries a variable over",
         variable.name());
  }
  return variable.name();
}

Variable Builder::input(std::string_view name, const Shape& shape, DType dtype) {
  return declare(*this, "input", name, [&] {
    if (dtype != DType::kFloat32 && dtype != DType::kInt64) {
      fail("the dtype must be float32 or int64, got {}", to_string(dtype));
    }
    const bool batched = shape.rank() > 0 && shape[0] == kBatch;
    const bool ragged = batched && shape.rank() > 1 && shape[1] == kDynamic;
    check_lengths(shape, static_cast<int>(batched) + static_cast<int>(ragged));
    return Var{.role = Role::kInput,
               .type = {ragged ? VarKind::kRagged : VarKind::kDense, dtype, shape}};
  });
}

Variable Builder::parameter(std::string_view name, const Shape& shape,
                            const ParameterOptions& options) {
  return declare(*this, "parameter", name, [&] {
    check_lengths(shape, 0);
    const Initializer usual = shape.rank() >= 2 ? init::xavier_uniform() : init::constant(0);
    return parameter_var(dense(shape), options.init.value_or(usual), options.trainable,
                         options.rate_multiplier);
  });
}

Variable Builder::table(std::string_view name, int64_t dim, const TableOptions& options) {
  return declare(*this, "table", name, [&] {
    const auto& [num_rows, init, padding_id, trainable, rate_multiplier, admit_after, expire_after,
                 dtype, max_rows] = options;
    if (dim < 1) fail("dim must be at least 1, got {}", dim);
    if (num_rows && *num_rows < 1) fail("num_rows must be at least 1, got {}", *num_rows);
    const Type type{.kind = VarKind::kTable, .shape = {num_rows.value_or(kDynamic), dim}};
    check_lengths(type.shape, 1);
    Var var = parameter_var(type, init.value_or(init::normal(0, 0.01)), trainable, rate_multiplier);
    if (padding_id) var.attrs.set("padding_id", *padding_id);
    if (admit_after != 1) var.attrs.set("admit_after", admit_after);
    if (expire_after) var.attrs.set("expire_after", *expire_after);
    if (dtype != "float32") var.attrs.set("dtype", dtype);
    if (max_rows) var.attrs.set("max_rows", *max_rows);
    return var;
  });
}

Variable Builder::clone_variable(const Variable& variable, std::string_view name) {
  Var var = variable.var();
  if (!name.empty()) check_name(name);
  if (var.role != Role::kInput && var.role != Role::kParameter) {
    fail("only an input, a parameter or a table can be cloned, and '{}' is none of these",
         var.name);
  }
  var.attrs.erase("minimizes");
  var.attrs.erase("tally");
  var.attrs.erase("tracks");
  return this->variable(program_->clone_variable(var, name).name);
}

Variable Builder::op(std::string_view type, const std::vector<Variable>& inputs, Attrs attrs,
                     std::string_view name) {
  return op_with_outputs(type, inputs, std::move(attrs), {std::string(name)}).front();
}

std::vector<Variable> Builder::op_with_outputs(std::string_view type,
                                               const std::vector<Variable>& inputs, Attrs attrs,
                                               const Names& names) {
  Op op{.type = std::string(type), .attrs = std::move(attrs)};
  for (const Variable& input : inputs) op.inputs.push_back(name_of(input));
  for (const std::string& input : op.inputs) check_available(*program_, input);
  op.outputs.resize(names.size());
  const std::vector<Type> types = all_ops().infer(*program_, op);
  return atomically([&] {
    std::vector<Variable> outputs;
    for (size_t i = 0; i < names.size(); ++i) {
      op.outputs[i] = program_->add_var({.name = new_name(names[i], type), .type = types[i]}).name;
      outputs.push_back(variable(op.outputs[i]));
    }
    program_->block(kForwardBlock).ops.push_back(std::move(op));
    return outputs;
  });
}

std::string Builder::new_name(std::string_view name, std::string_view stem) const {
  if (!name.empty()) {
    check_name(name);
    if (program_->has_var(name)) fail("the name '{}' is already taken", name);
    return std::string(name);
  }
  // Always numbered, which leaves plain words such as "mean" and "scale" to the user.
  // Strides keep the search short in a long program.
  const auto numbered = [&](int64_t number) { return fmt::format("{}_{}", stem, number); };
  int64_t number = -1;
  for (int64_t stride = 4096; stride > 0; stride /= 8) {
    while (program_->has_var(numbered(number + stride))) number += stride;
  }
  return numbered(number + 1);
}

Builder::Mark Builder::mark() const {
  return {.vars = program_->vars().size(), .forward_ops = program_->ops(kForwardBlock).size()};
}

void Builder::roll_back(Mark start) {
  Program old = std::exchange(*program_, {});
  for (size_t i = 0; i < start.vars; ++i) program_->add_var(old.vars()[i]);
  program_->attrs = std::move(old.attrs);
  program_->blocks = std::move(old.blocks);
  if (program_->ops(kForwardBlock).size() > start.forward_ops) {
    program_->block(kForwardBlock).ops.resize(start.forward_ops);
  }
}

}  // namespace cleave
