#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "framework/ir/structural_ops.h"
#include "transpiler/optimize/passes.h"
#include "transpiler/pass.h"

namespace cleave::optimize_passes {
namespace {

// Sharing a product costs each sample one addition for each row, which narrow rows do not repay;
// nor do narrow products repay the search for distinct rows.
constexpr int64_t kLeastRowWidth = 8;
constexpr int64_t kLeastProductWidth = 16;

// A value seen as parts side by side.
struct Joined {
  struct Gather {
    const Op* op;
    int64_t place;  // in `inputs`
    int64_t start;  // column
    int64_t stop;
  };

  struct Plain {
    std::string name;
    int64_t start;
    int64_t stop;
  };

  Names inputs;
  std::vector<Gather> gathers;
  std::vector<Plain> plain;

  [[nodiscard]] Op op(std::string type, const Names& more, Names outputs) const {
    Op made{std::move(type), inputs, std::move(outputs)};
    made.inputs.insert(made.inputs.end(), more.begin(), more.end());
    Ints places;
    for (const Gather& gather : gathers) places.push_back(gather.place);
    made.attrs.set("gathers", places);
    return made;
  }
};

// From a value to one term of it, through sums and views: which input of each op leads on.
using Path = std::vector<size_t>;

class Factoring {
 public:
  // It adds variables to the program, and leaves the ops alone.
  Factoring(Program& program, const OpRegistry& registry)
      : program_(&program),
        registry_(&registry),
        writers_(program, &Op::outputs),
        readers_(program, &Op::inputs) {
    for (const Block& block : program.blocks) {
      for (const Op& op : block.ops) {
        if (op.type == "matmul" && !op.attrs.flag("transpose_b")) rewrite(op);
      }
    }
    for (const Block& block : program.blocks) {
      for (const Op& op : block.ops) {
        if (taken_.contains(&op)) add_taken_terms(op);
      }
    }
  }

  Replacements replacements;

 private:
  // The terms of a gather's gradient that factored ops compute, and what those give instead.
  struct Taken {
    std::set<Path> paths;
    Names gradients;
  };

  std::string emit(std::vector<Op>& ops, std::string_view type, Names inputs, Attrs attrs) {
    return emit_op(*program_, ops, type, std::move(inputs), std::move(attrs), *registry_);
  }

  std::string join(std::vector<Op>& ops, const Names& parts, int64_t axis) {
    return parts.size() == 1 ? parts[0] : emit(ops, ops::kConcat, parts, {{"axis", axis}});
  }

  // The rows of the weight that meet these parts.
  std::string rows_for(std::vector<Op>& ops, const std::string& w, const auto& parts) {
    Names runs;
    for (auto part = parts.begin(); part != parts.end(); ++part) {
      const int64_t start = part->start;
      while (part + 1 != parts.end() && part[1].start == part->stop) ++part;
      runs.push_back(
          emit(ops, "slice", {w}, {{"axis", int64_t{0}}, {"start", start}, {"stop", part->stop}}));
    }
    return join(ops, runs, 0);
  }

  [[nodiscard]] Shape shape_of(const std::string& name) const {
    return program_->var(name).type.shape;
  }

  [[nodiscard]] const Op* writer(const std::string& name, std::string_view type) const {
    const std::vector<const Op*>& ops = writers_.of(name).ops;
    return !ops.empty() && ops[0]->type == type ? ops[0] : nullptr;
  }

  [[nodiscard]] std::string before_reshaping(const std::string& name) const {
    const Op* reshape = writer(name, "reshape");
    return reshape == nullptr ? name : reshape->inputs[0];
  }

  [[nodiscard]] Joined parts_of(const std::string& name) const {
    const Op* concat = writer(name, ops::kConcat);
    Joined joined;
    int64_t column = 0;
    for (const std::string& part : concat == nullptr ? Names{name} : concat->inputs) {
      const int64_t start = std::exchange(column, column + shape_of(part)[1]);
      const Op* gather = writer(before_reshaping(part), ops::kGather);
      if (gather == nullptr || shape_of(gather->inputs[0])[1] < kLeastRowWidth) {
        joined.inputs.push_back(part);
        joined.plain.push_back({part, start, column});
        continue;
      }
      joined.gathers.push_back({gather, std::ssize(joined.inputs), start, column});
      joined.inputs.insert(joined.inputs.end(), gather->inputs.begin(), gather->inputs.end());
    }
    return joined;
  }

  // Finds the gather's columns of dy w' among the terms of `name`.
  bool find_term(const std::string& name, const Joined& joined, const Joined::Gather& gather,
                 const Names& dy_and_w, bool is_sliced, Path& path) const {
    const std::vector<const Op*>& writers = writers_.of(name).ops;
    if (writers.empty()) return false;
    const Op& op = *writers[0];
    if (op.type == "matmul") {
      return op.inputs == dy_and_w && op.attrs.flag("transpose_b") &&
             (is_sliced || shape_of(name)[1] == gather.stop - gather.start);
    }
    const bool slices = op.type == "slice" && !is_sliced && shape_of(name).rank() == 2 &&
                        op.attrs.get<int64_t>("start") == gather.start &&
                        op.attrs.get<int64_t>("stop") == gather.stop;
    // A sum from which plain parts take their gradient too needs the whole product anyway.
    const bool adds = op.type == ops::kSum &&
                      (!is_sliced || readers_.of(name).ops.size() <= joined.gathers.size());
    if (!slices && !adds && (op.type != ops::kReshape || is_sliced)) return false;
    for (path.push_back(0); path.back() < op.inputs.size(); ++path.back()) {
      if (find_term(op.inputs[path.back()], joined, gather, dy_and_w, is_sliced || slices, path)) {
        return true;
      }
    }
    path.pop_back();
    return false;
  }

  // The value without the terms at these paths, of which `depth` steps are behind. Nothing if it
  // has no others.
  std::optional<std::string> without(const std::string& name, const std::set<Path>& paths,
                                     size_t depth, std::vector<Op>& ops) {
    if (paths.empty()) return name;
    if (paths.begin()->size() == depth) return std::nullopt;
    const Op& op = *writers_.of(name).ops[0];
    Names rest;
    for (size_t input = 0; input < op.inputs.size(); ++input) {
      std::set<Path> below = paths;
      std::erase_if(below, [&](const Path& path) { return path[depth] != input; });
      if (auto term = without(op.inputs[input], below, depth + 1, ops)) rest.push_back(*term);
    }
    if (rest.empty()) return std::nullopt;
    return op.type == ops::kSum && rest.size() == 1 ? rest[0] : emit(ops, op.type, rest, op.attrs);
  }

  // Takes the product's term out of the gradient of the gather's rows, and names what stands for
  // it.
  std::optional<std::string> take_term(const Joined& joined, const Joined::Gather& gather,
                                       const Op& of_weight, const std::string& w) {
    for (const Op* op : readers_.of(gather.op->inputs[1]).ops) {
      Path path;
      if (op->type != "gather_grad" || op->inputs[0] != gather.op->inputs[0] ||
          !comes_later(*op, of_weight) ||
          !find_term(op->inputs[2], joined, gather, {of_weight.inputs[1], w}, false, path) ||
          !taken_[op].paths.insert(path).second) {
        continue;
      }
      const std::string name = program_->unique_name(op->outputs[0] + "@PART");
      program_->add_var({.name = name, .type = program_->var(op->outputs[0]).type});
      return taken_[op].gradients.emplace_back(name);
    }
    return std::nullopt;
  }

  void add_taken_terms(const Op& op) {
    std::vector<Op>& ops = replacements[&op];
    auto [paths, terms] = taken_.at(&op);
    if (const auto rest = without(op.inputs[2], paths, 0, ops)) {
      terms.push_back(emit(ops, op.type, {op.inputs[0], op.inputs[1], *rest}, {}));
    }
    ops.push_back({ops::kSum, terms, op.outputs});
  }

  // Parts that other ops compute get a product of their own. The shared one can then come first,
  // and does not divide the ops that run in tiles.
  std::vector<Op> forward_ops(const Op& product, const Joined& joined) {
    const std::string& w = product.inputs[1];
    const auto is_fed = [&](const Joined::Plain& part) {
      return writers_.of(part.name).ops.empty();
    };
    if (std::ranges::all_of(joined.plain, is_fed)) {
      return {joined.op("gather_matmul", {w}, product.outputs)};
    }
    std::vector<Op> ops;
    Joined gathered;
    for (Joined::Gather gather : joined.gathers) {
      gather.place = std::ssize(gathered.inputs);
      gathered.gathers.push_back(gather);
      std::ranges::copy(gather.op->inputs, std::back_inserter(gathered.inputs));
    }
    Op shared = gathered.op("gather_matmul", {rows_for(ops, w, joined.gathers)}, {});
    Names terms{emit(ops, shared.type, shared.inputs, shared.attrs)};
    Names plain;
    for (const Joined::Plain& part : joined.plain) plain.push_back(part.name);
    terms.push_back(emit(ops, "matmul", {join(ops, plain, 1), rows_for(ops, w, joined.plain)}, {}));
    ops.push_back({ops::kSum, terms, product.outputs});
    return ops;
  }

  // Several layers may read one value. Each has its own dy, which its dx multiplies by its weight.
  [[nodiscard]] const Op* weight_gradient(const Op& product) const {
    for (const Op* op : readers_.of(product.inputs[0]).ops) {
      if (op->type != "outer_sum" || op->inputs[0] != product.inputs[0]) continue;
      const auto is_dx = [&](const Op* other) {
        return other->type == "matmul" && other->inputs == Names{op->inputs[1], product.inputs[1]};
      };
      if (program_->var(op->outputs[0]).type == program_->var(product.inputs[1]).type &&
          !replacements.contains(op) &&
          std::ranges::any_of(readers_.of(op->inputs[1]).ops, is_dx)) {
        return op;
      }
    }
    return nullptr;
  }

  void rewrite(const Op& product) {
    const std::string& x = product.inputs[0];
    const std::string& w = product.inputs[1];
    if (program_->var(x).type != dense({kBatch, shape_of(w)[0]}) ||
        shape_of(w)[1] < kLeastProductWidth) {
      return;
    }
    const Op* of_weight = weight_gradient(product);
    const Joined joined = parts_of(x);
    if (of_weight == nullptr || joined.gathers.empty()) return;
    replacements[&product] = forward_ops(product, joined);

    const std::string& dy = of_weight->inputs[1];
    Op backward = joined.op("gather_matmul_grad", {w, dy}, of_weight->outputs);
    Ints trained;
    for (const Joined::Gather& gather : joined.gathers) {
      const std::optional<std::string> of_rows = take_term(joined, gather, *of_weight, w);
      if (!of_rows) continue;
      trained.push_back(gather.place);
      backward.outputs.push_back(*of_rows);
    }
    backward.attrs.set("trained", trained);
    replacements[of_weight] = {std::move(backward)};
  }

  [[nodiscard]] bool comes_later(const Op& op, const Op& other) const {
    return writers_.of(op.outputs[0]).blocks == writers_.of(other.outputs[0]).blocks &&
           &op > &other;
  }

  Program* program_;
  const OpRegistry* registry_;
  Mentions writers_;
  Mentions readers_;
  std::map<const Op*, Taken> taken_;  // by gather_grad
};

}  // namespace

Program factor(Program program, const Names& fetch, const OpRegistry& registry) {
  if (!updates_in_place(program))
    replace_ops(program, Factoring(program, registry).replacements, fetch, registry);
  return program;
}

}  // namespace cleave::optimize_passes
