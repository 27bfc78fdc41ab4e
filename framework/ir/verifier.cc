#include "framework/ir/verifier.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "framework/base/error.h"
#include "framework/ir/format.h"
#include "framework/ir/text_syntax.h"

namespace cleave {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 40;
constexpr int64_t kMaxTableWidth = int64_t{1} << 20;

void check_name(std::string_view name) {
  if (name.empty()) fail("a name cannot be empty");
  if (name.size() > kMaxNameBytes) fail("a name can have at most {} bytes", kMaxNameBytes);
  if (std::ranges::any_of(name, syntax::is_control) || utf8_prefix(name) != name.size()) {
    fail("a name must be UTF-8 without control characters");
  }
}

void check_attrs(const Attrs& attrs) {
  check_attribute_count(attrs.end() - attrs.begin());
  for (const auto& [name, value] : attrs) check_name(name);
}

void check_shape(const Type& type) {
  // The first axis of these only bounds the ids.
  const bool keyed = type.kind == VarKind::kSparseRows || type.kind == VarKind::kTable;
  int64_t elements = 1;
  for (int axis = 0; axis < type.shape.rank(); ++axis) {
    const int64_t length = type.shape[axis];
    if (length < kDynamic) fail("an axis cannot have the length {}", length);
    if (length == kBatch && axis > 0) fail("only the first axis can be the batch axis");
    if (keyed && axis == 0) continue;
    if (length > kMaxElements / elements) fail("it has over {} elements", kMaxElements);
    elements *= std::max<int64_t>(length, 1);
  }
}

void check_kind(const Type& type) {
  const Shape& shape = type.shape;
  switch (type.kind) {
    case VarKind::kDense:
      return;
    case VarKind::kRagged:
      if (!shape.is_static(2) || shape[0] != kBatch || shape[1] != kDynamic) {
        fail("a ragged shape is [batch, ?] followed by known lengths");
      }
      return;
    case VarKind::kSparseRows:
      if (!shape.is_static(1) || shape[0] == kBatch || type.dtype != DType::kFloat32) {
        fail("sparse rows are float32[? or a bound] followed by known lengths");
      }
      return;
    case VarKind::kTable:
      if (shape.rank() != 2 || (shape[0] != kDynamic && shape[0] < 1) || shape[1] < 1 ||
          shape[1] > kMaxTableWidth || type.dtype != DType::kFloat32) {
        fail("a table is float32[? or a bound, width], with a width from 1 to {}", kMaxTableWidth);
      }
      return;
  }
}

bool is_value_of(DType dtype, double value) {
  switch (dtype) {
    case DType::kFloat32:
      return fits_float32(value);
    case DType::kFloat64:
      return std::isfinite(value);
    case DType::kInt64:
      return value == std::trunc(value) && value >= -0x1p63 && value < 0x1p63;
    case DType::kByte:
      break;
  }
  return false;
}

// A slice may list the whole's elements, or only its own.
void check_listed_values(const Var& var, int64_t count) {
  if (!var.type.shape.is_static()) fail("only a table with num_rows can start from listed values");
  const Shape& shape = var.type.shape;
  const int64_t needed = shape.elements();
  if (count == needed) return;
  if (!var.attrs.has("slice_of") || count < (var.first_row() * shape.row_size()) + needed) {
    fail("init_args has {} values for {} elements", count, needed);
  }
}

void check_init(const Var& var) {
  const auto& init = var.attrs.get<std::string>("init");
  const auto& args = var.attrs.get<Reals>("init_args");
  for (const double arg : args) {
    if (!is_value_of(var.type.dtype, arg)) {
      fail("init_args has {}, which is not a finite {}", arg, to_string(var.type.dtype));
    }
  }
  if (init == "values") {
    check_listed_values(var, std::ssize(args));
  } else if (init == "constant") {
    if (args.size() != 1) fail("a constant init takes [value]");
  } else if (init != "normal" && init != "uniform") {
    fail("init must be constant, normal, uniform or values, not '{}'", init);
  } else if (var.type.dtype != DType::kFloat32) {
    fail("only float32 can have a random init");
  } else if (init == "normal" && (args.size() != 2 || args[1] < 0)) {
    fail("a normal init takes [mean, deviation], with a deviation of 0 or more");
  } else if (init == "uniform" && (args.size() != 2 || args[0] > args[1])) {
    fail("a uniform init takes [low, high], with low at most high");
  }
}

void check_slice(const Var& var) {
  if (var.attrs.has("slice_of")) check_name(var.attrs.get<std::string>("slice_of"));
  const int64_t first_row = var.first_row();
  if (first_row == 0) return;
  const Shape& shape = var.type.shape;
  if (!var.attrs.has("slice_of") || var.is_table() || shape.rank() == 0) {
    fail("first_row belongs to a slice of a dense variable that has rows");
  }
  if (first_row < 0 || first_row > kMaxElements / std::max<int64_t>(shape.row_size(), 1)) {
    fail("first_row cannot be {}", first_row);
  }
}

void check_slot(const Program& program, const Var& var) {
  if (!var.attrs.has("slot_of")) {
    if (var.is_table() && var.role == Role::kState) fail("state that is a table needs slot_of");
    return;
  }
  const auto& name = var.attrs.get<std::string>("slot_of");
  if (var.role != Role::kState) fail("only state can have slot_of");
  // On a pserver, the name may be that of a whole which only the source program has.
  if (!var.is_table() && var.attrs.has("slice_of")) return;
  if (!program.has_var(name) || program.var(name).role != Role::kParameter) {
    fail("slot_of names '{}', which is not a parameter", name);
  }
  if (!var.is_table()) return;
  const Var& table = program.var(name);
  if (!table.is_table() || table.type.shape[0] != var.type.shape[0]) {
    fail("'{}' must be a table with the same bound, but it is {}", name, to_string(table.type));
  }
  if (var.attrs.get<std::string>("init") != "constant") fail("a table's slot has a constant init");
}

void check_table_limit(const Var& var, std::string_view name, int64_t least,
                       std::string_view unit = "steps") {
  if (!var.attrs.has(name)) return;
  if (!var.is_table() || var.role != Role::kParameter) fail("only a table can have {}", name);
  const int64_t limit = var.attrs.get<int64_t>(name);
  if (limit < least || limit > kMostSteps) {
    fail("{} must be from {} to 2^60 {}, not {}", name, least, unit, limit);
  }
}

void check_table_dtype(const Var& var) {
  const auto dtype = var.attrs.get_if<std::string>("dtype");
  if (!dtype) return;
  if (!var.is_table() || var.role != Role::kParameter) fail("only a table can have a dtype");
  if (std::ranges::count(kTableDtypes, *dtype) == 0) {
    fail("dtype must be one of {}, not '{}'", fmt::join(kTableDtypes, ", "), *dtype);
  }
}

void check_persistent(const Program& program, const Var& var) {
  if (!var.is_table() && (var.type.kind != VarKind::kDense || !var.type.shape.is_static())) {
    fail("parameters and state are tables, or dense with a known shape");
  }
  if (var.type.dtype == DType::kByte) fail("parameters and state cannot be bytes");
  if (var.trainable() && var.attrs.has("minimizes") && var.type.dtype != DType::kFloat32) {
    fail("only float32 can be trained");
  }
  check_slice(var);
  check_init(var);
  check_slot(program, var);
}

void check_var(const Program& program, const Var& var) {
  check_name(var.name);
  check_shape(var.type);
  check_kind(var.type);
  check_attrs(var.attrs);
  std::ignore = var.attrs.get_if<bool>("trainable");
  std::ignore = var.attrs.get_if<std::string>("minimizes");
  std::ignore = var.attrs.get_if<int64_t>("padding_id");
  check_table_limit(var, "admit_after", 1);
  check_table_limit(var, "expire_after", 0);
  check_table_limit(var, "max_rows", 1, "rows");
  check_table_dtype(var);
  if (!std::isfinite(var.attrs.get_or("rate_multiplier", 1.0))) {
    fail("rate_multiplier must be finite");
  }
  if (var.attrs.flag("metric") && !is_one_number(var.type, var.type.dtype)) {
    fail("a metric must be one number");
  }
  if (var.persistent()) {
    check_persistent(program, var);
  } else if (var.is_table()) {
    fail("a table must be a parameter or state");
  }
}

// Follows the ops in order, and knows which temporaries have a value by then.
class Dataflow {
 public:
  Dataflow(const Program& program, const OpRegistry& registry)
      : program_(&program), registry_(&registry), written_(program.vars().size()) {}

  void check(const Op& op) {
    check_attrs(op.attrs);
    for (const std::string& name : op.inputs) {
      const int position = program_->position_of(name);
      if (program_->vars()[position].role == Role::kTemporary && !written_[position]) {
        fail("'{}' is read before it is written", name);
      }
    }
    for (size_t i = 0; i < op.outputs.size(); ++i) check_write(op, i);
    const std::vector<Type> types = registry_->infer(*program_, op);
    for (size_t i = 0; i < types.size(); ++i) {
      const Var& var = program_->var(op.outputs[i]);
      if (var.type != types[i]) {
        fail("'{}' is declared as {}, but the op gives {}", var.name, to_string(var.type),
             to_string(types[i]));
      }
    }
  }

  void check_all_written() const {
    for (size_t position = 0; position < written_.size(); ++position) {
      const Var& var = program_->vars()[position];
      if (var.role == Role::kTemporary && !written_[position]) {
        fail("variable '{}': no op writes this temporary", var.name);
      }
    }
  }

 private:
  void check_write(const Op& op, size_t output) {
    const std::string& name = op.outputs[output];
    const int position = program_->position_of(name);
    const Var& var = program_->vars()[position];
    if (var.role == Role::kInput) fail("'{}' is an input, which no op can write", name);
    if (var.role == Role::kTemporary) {
      if (written_[position]) fail("'{}' is written twice", name);
      written_[position] = true;
    } else if (std::ranges::count(op.outputs, name) > 1) {
      fail("'{}' is written twice", name);
    } else if (std::ranges::count(op.inputs, name) == 0 || accepts_another_name(op, output)) {
      fail("'{}' is persistent, so only an op that updates it in place can write it", name);
    }
  }

  // A shape rule insists on the name of an output that its kernel updates in place. Any other
  // kernel would overwrite its own input.
  [[nodiscard]] bool accepts_another_name(Op op, size_t output) const {
    op.outputs[output].clear();
    try {
      std::ignore = registry_->infer(*program_, op);
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  const Program* program_;
  const OpRegistry* registry_;
  std::vector<bool> written_;
};

void check_block(const Block& block, size_t number, Dataflow& dataflow) {
  for (size_t i = 0; i < block.ops.size(); ++i) {
    try {
      dataflow.check(block.ops[i]);
    } catch (const Error& error) {
      throw Malformed(
          fmt::format("block '{}', op {} ({}): {}", block.name, i, block.ops[i].type, error.what()),
          {.block = number, .position = i});
    }
  }
}

}  // namespace

void verify(const Program& program, const OpRegistry& registry) {
  check_attrs(program.attrs);
  std::ignore = program.attrs.get_if<int64_t>("seed");
  std::ignore = program.attrs.get_if<std::string>("batch_scope");
  for (size_t position = 0; position < program.vars().size(); ++position) {
    const Var& var = program.vars()[position];
    try {
      check_var(program, var);
    } catch (const Error& error) {
      throw Malformed(
          fmt::format("variable '{}' ({}): {}", var.name, to_string(var.type), error.what()),
          {.position = position});
    }
  }
  Dataflow dataflow(program, registry);
  std::unordered_set<std::string_view> block_names;
  for (size_t number = 0; const Block& block : program.blocks) {
    check_name(block.name);
    if (!block_names.insert(block.name).second) fail("two blocks are named '{}'", block.name);
    check_block(block, number++, dataflow);
  }
  dataflow.check_all_written();
}

}  // namespace cleave
