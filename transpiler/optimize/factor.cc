#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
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

  Names inputs;
  std::vector<Gather> gathers;

  [[nodiscard]] Op op(std::string type, const Names& more, Names outputs) const {
    Op made{std::move(type), inputs, std::move(outputs)};
    made.inputs.insert(made.inputs.end(), more.begin(), more.end());
    Ints places;
    for (const Gather& gather : gathers) places.push_back(gather.place);
    made.attrs.set("gathers", places);
    return made;
  }
};

class Factoring {
 public:
  explicit Factoring(const Program& program)
      : program_(&program), writers_(program, &Op::outputs), readers_(program, &Op::inputs) {
    // The rewritten ops read their inputs at other times.
    for (const Var& var : program.vars()) {
      if (var.persistent() && !writers_.of(var.name).ops.empty()) return;
    }
    for (const Block& block : program.blocks) {
      for (const Op& op : block.ops) {
        if (op.type == "matmul" && !op.attrs.flag("transpose_b")) rewrite(op);
      }
    }
  }

  // What stands in place of the op: itself, another, or nothing.
  [[nodiscard]] std::optional<Op> replacement(const Op& op) const {
    const auto at = replacements_.find(&op);
    return at == replacements_.end() ? op : at->second;
  }

 private:
  [[nodiscard]] const Shape& shape_of(const std::string& name) const {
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
        continue;
      }
      joined.gathers.push_back({gather, std::ssize(joined.inputs), start, column});
      joined.inputs.insert(joined.inputs.end(), gather->inputs.begin(), gather->inputs.end());
    }
    return joined;
  }

  // The op that turns the gather's columns of dy w', and nothing else, into its rows' gradient.
  [[nodiscard]] const Op* rows_gradient(const Joined::Gather& gather, const Names& dy_and_w) const {
    for (const Op* op : readers_.of(gather.op->inputs[1]).ops) {
      if (op->type != "gather_grad" || op->inputs[0] != gather.op->inputs[0]) continue;
      const std::string& columns = before_reshaping(op->inputs[2]);
      const Op* slice = writer(columns, "slice");
      const Op* product = writer(slice == nullptr ? columns : slice->inputs[0], "matmul");
      if (product != nullptr && product->inputs == dy_and_w && product->attrs.flag("transpose_b") &&
          (slice == nullptr ? 0 : slice->attrs.get<int64_t>("start")) == gather.start &&
          shape_of(columns)[1] == gather.stop - gather.start && !replacements_.contains(op)) {
        return op;
      }
    }
    return nullptr;
  }

  // Several layers may read one value. Each has its own dy, which its dx multiplies by its weight.
  [[nodiscard]] const Op* weight_gradient(const Op& product) const {
    for (const Op* op : readers_.of(product.inputs[0]).ops) {
      if (op->type != "outer_sum" || op->inputs[0] != product.inputs[0]) continue;
      const auto is_dx = [&](const Op* other) {
        return other->type == "matmul" && other->inputs == Names{op->inputs[1], product.inputs[1]};
      };
      if (program_->var(op->outputs[0]).type == program_->var(product.inputs[1]).type &&
          !replacements_.contains(op) &&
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
    replacements_[&product] = joined.op("gather_matmul", {w}, product.outputs);

    const std::string& dy = of_weight->inputs[1];
    Op backward = joined.op("gather_matmul_grad", {w, dy}, of_weight->outputs);
    Ints trained;
    for (const Joined::Gather& gather : joined.gathers) {
      const Op* of_rows = rows_gradient(gather, {dy, w});
      if (of_rows == nullptr || !comes_later(*of_rows, *of_weight)) continue;
      trained.push_back(gather.place);
      backward.outputs.push_back(of_rows->outputs[0]);
      replacements_[of_rows] = std::nullopt;
    }
    backward.attrs.set("trained", trained);
    replacements_[of_weight] = std::move(backward);
  }

  [[nodiscard]] bool comes_later(const Op& op, const Op& other) const {
    return writers_.of(op.outputs[0]).blocks == writers_.of(other.outputs[0]).blocks &&
           &op > &other;
  }

  const Program* program_;
  Mentions writers_;
  Mentions readers_;
  std::map<const Op*, std::optional<Op>> replacements_;
};

}  // namespace

Program factor(Program program, const Names& fetch, const OpRegistry& registry) {
  const std::multiset<std::string> were_read = names_read(program, {});
  const Factoring factoring(program);
  std::vector<Block> blocks;
  for (const Block& block : program.blocks) {
    std::vector<Op>& ops = blocks.emplace_back(Block{block.name, {}}).ops;
    for (const Op& op : block.ops) {
      if (std::optional<Op> other = factoring.replacement(op)) ops.push_back(std::move(*other));
    }
  }
  program.blocks = std::move(blocks);

  std::multiset<std::string> read = names_read(program, fetch);
  const auto has_lost_its_readers = [&](const std::string& name) {
    return were_read.contains(name) && !read.contains(name);
  };
  for (Block& block : std::views::reverse(program.blocks)) {
    for (auto op = block.ops.end(); op != block.ops.begin();) {
      --op;
      if (registry.at(op->type).has(kHasEffect) ||
          !std::ranges::all_of(op->outputs, has_lost_its_readers)) {
        continue;
      }
      for (const std::string& name : op->inputs) read.erase(read.find(name));
      op = block.ops.erase(op);
    }
  }
  program.drop_unused_temporaries();
  return program;
}

}  // namespace cleave::optimize_passes
