#include <algorithm>

#include "framework/ir/structural_ops.h"
#include "transpiler/optimize/passes.h"
#include "transpiler/optimize/pattern.h"

namespace cleave::optimize_passes {
namespace {

class Recognition {
 public:
  // It adds variables to the program, and leaves the ops alone.
  Recognition(Program& program, const OpRegistry& registry)
      : program_(&program),
        registry_(&registry),
        writers_(program, &Op::outputs),
        readers_(program, &Op::inputs) {
    for (const Block& block : program.blocks) {
      for (const Op& op : block.ops) {
        if (op.type == "divide") standardize(op);
        if (op.type == ops::kSum) standardize_grad(op);
        if (op.type == "multiply") softmax_grad(op);
        if (op.type == "reduce_sum" || op.type == "pool") gather_sum(op);
        if (op.type == "gather_grad") gather_sum_grad(op);
      }
    }
  }

  Replacements replacements;

 private:
  [[nodiscard]] Shape shape_of(const std::string& name) const {
    return program_->var(name).type.shape;
  }

  // Whether a reduce_sum, or its gradient, is along that axis alone, with that scale.
  static bool is_along(const Op& op, int64_t axis, double scale, bool keepdims) {
    return op.attrs.get<Ints>("axes") == Ints{axis} && op.attrs.flag("keepdims") == keepdims &&
           static_cast<float>(op.attrs.get_or("scale", 1.0)) == static_cast<float>(scale);
  }
  static bool is_row_sum(const Op& op, const Shape& shape) {
    return shape.rank() > 1 && shape.back() > 0 && is_along(op, shape.rank() - 1, 1, true);
  }
  static bool is_row_mean(const Op& op, const Shape& shape) {
    return shape.rank() > 1 && shape.back() > 0 &&
           is_along(op, shape.rank() - 1, 1 / static_cast<double>(shape.back()), true);
  }
  static bool negates(const Op& scale) { return scale.attrs.get_or("factor", 1.0) == -1; }

  // The heart of a layer norm.
  bool is_standardized(const std::string& value, Match& m) const {
    return m(value,
             "y:divide(centred:subtract(x, mean:reduce_sum(x)), "
             "deviation:sqrt(add(variance:reduce_sum(square(centred)), epsilon:fill())))") &&
           is_row_mean(m.op("mean"), shape_of(value)) &&
           is_row_mean(m.op("variance"), shape_of(value)) && shape_of(m["epsilon"]).rank() == 0;
  }

  void standardize(const Op& op) {
    Match m(writers_);
    if (!is_standardized(op.outputs[0], m) || replacements.contains(&m.op("deviation"))) return;
    const Attrs epsilon{{"epsilon", m.op("epsilon").attrs.get<double>("value")}};
    replacements[&m.op("deviation")] = {
        {"standardize", {m["x"]}, {m["y"], m["deviation"]}, epsilon}};
    replacements[&op] = {};
  }

  // Two of the terms of the gradient of `x` are that by way of `centred`, and that of the mean.
  void standardize_grad(const Op& op) {
    for (const std::string& term : op.inputs) {
      Match m(writers_);
      if (!m(term, "of_mean:reduce_sum_grad(total:reduce_sum(minus:scale(of_centred)), x)") ||
          !m(m["of_centred"],
             "sum(t:divide(dy, deviation), square_grad(centred, of_squares:reduce_sum_grad("
             "sqrt_grad(deviation, along:reduce_sum(against:scale(multiply(t, y)))), squares)))") ||
          !is_standardized(m["y"], m) || std::ranges::count(op.inputs, m["of_centred"]) != 1 ||
          std::ranges::count(op.inputs, term) != 1) {
        continue;
      }
      const Shape shape = shape_of(m["y"]);
      if (!is_row_mean(m.op("of_mean"), shape) || !is_row_mean(m.op("of_squares"), shape) ||
          !is_row_sum(m.op("total"), shape) || !is_row_sum(m.op("along"), shape) ||
          !negates(m.op("minus")) || !negates(m.op("against")) || shape_of(m["dy"]) != shape) {
        continue;
      }
      std::vector<Op>& ops = replacements[&op];
      const std::string both = emit_op(*program_, ops, "standardize_grad",
                                       {m["y"], m["deviation"], m["dy"]}, {}, *registry_);
      Op& rest = ops.emplace_back(op);
      std::erase(rest.inputs, m["of_centred"]);
      std::ranges::replace(rest.inputs, term, both);
      return;
    }
  }

  void softmax_grad(const Op& op) {
    Match m(writers_);
    if (m(op.outputs[0], "multiply(y, subtract(dy, total:reduce_sum(multiply(dy, y))))") &&
        is_row_sum(m.op("total"), shape_of(m["y"])) &&
        program_->var(m["y"]).type == program_->var(m["dy"]).type) {
      replacements[&op] = {{"softmax_grad", {m["y"], m["dy"]}, op.outputs}};
    }
  }

  // Whether the op, or its gradient, adds up each sample's list of the rows at these positions.
  [[nodiscard]] bool pools(const Op& op, const std::string& positions) const {
    const Shape shape = shape_of(positions);
    return shape.rank() == 2 && shape.has_batch() &&
           (op.type.starts_with("pool") || is_along(op, 1, 1, false));
  }

  // Whether `weights` has one number for each position.
  [[nodiscard]] bool weighs(const std::string& weights, const std::string& positions) const {
    Type wanted = program_->var(positions).type;
    wanted.dtype = DType::kFloat32;
    wanted.shape.push_back(1);
    return program_->var(weights).type == wanted;
  }

  void gather_sum(const Op& op) {
    Match m(writers_);
    const bool is_weighted = m(op.inputs[0], "multiply(each:gather(rows, positions), weights)");
    if ((!is_weighted && !m(op.inputs[0], "each:gather(rows, positions)")) ||
        !pools(op, m["positions"]))
      return;
    const auto needs_terms = [&](const Op* reader) {
      return reader != &op &&
             (reader->type != op.type + "_grad" || reader->inputs[0] == op.inputs[0]);
    };
    if (std::ranges::any_of(readers_.of(op.inputs[0]).ops, needs_terms)) return;
    Op whole{"gather_sum", {m["rows"], m["positions"]}, op.outputs};
    if (is_weighted) {
      if (!weighs(m["weights"], m["positions"]) || readers_.of(m["each"]).ops.size() > 1) return;
      whole.inputs.push_back(m["weights"]);
    }
    replacements[&op] = {whole};
  }

  void gather_sum_grad(const Op& op) {
    Match m(writers_);
    const bool is_weighted = m(op.inputs[2], "multiply(spread, weights)");
    const std::string spread = is_weighted ? m["spread"] : op.inputs[2];
    if ((!m(spread, "spread:reduce_sum_grad(dy, each)") &&
         !m(spread, "spread:pool_grad(dy, each)")) ||
        !pools(m.op("spread"), op.inputs[1]) ||
        program_->var(spread).type != program_->var(op.inputs[2]).type ||
        (is_weighted && !weighs(m["weights"], op.inputs[1]))) {
      return;
    }
    Op whole{"gather_sum_grad", {op.inputs[0], op.inputs[1], m["dy"]}, op.outputs};
    if (is_weighted) whole.inputs.push_back(m["weights"]);
    replacements[&op] = {whole};
  }

  Program* program_;
  const OpRegistry* registry_;
  Mentions writers_;
  Mentions readers_;
};

}  // namespace

Program recognize(Program program, const Names& fetch, const OpRegistry& registry) {
  if (!updates_in_place(program))
    replace_ops(program, Recognition(program, registry).replacements, fetch, registry);
  return program;
}

}  // namespace cleave::optimize_passes
