#include <algorithm>
#include <array>

#include "framework/ir/structural_ops.h"
#include "transpiler/optimize/passes.h"
#include "transpiler/pass.h"

namespace cleave::optimize_passes {
namespace {

using Readers = std::multiset<std::string>;

// The ops of a block that have been passed, from which the next op may absorb its producers.
class Chain {
 public:
  Chain(Program& program, const Readers& readers, const Names& fetch, const OpRegistry& registry)
      : program_(&program), readers_(&readers), fetch_(&fetch), registry_(&registry) {}

  [[nodiscard]] Type type_of(std::string_view name) const { return program_->var(name).type; }

  [[nodiscard]] bool is_fetched(const std::string& name) const {
    return std::ranges::count(*fetch_, name) > 0;
  }

  // The op of this type that writes `name`, if one op reads the value and the writer can run later.
  [[nodiscard]] const Op* writer(const std::string& name, std::string_view type) const {
    const auto at = std::ranges::find_if(ops_, [&](const Op& op) { return writes(op, name); });
    if (at == ops_.end() || at->type != type || readers_->count(name) != 1) return nullptr;
    const bool overtaken = std::any_of(at + 1, ops_.end(), [&](const Op& later) {
      return std::ranges::any_of(at->inputs, [&](const auto& in) { return writes(later, in); });
    });
    return overtaken ? nullptr : &*at;
  }

  // The same, if the value can then be left out.
  [[nodiscard]] const Op* producer(const std::string& name, std::string_view type) const {
    return is_fetched(name) ? nullptr : writer(name, type);
  }

  // Takes out the op that writes `name`. Pointers to the other ops are then invalid.
  Op absorb(const std::string& name) {
    const auto at = std::ranges::find_if(ops_, [&](const Op& op) { return writes(op, name); });
    Op op = std::move(*at);
    ops_.erase(at);
    return op;
  }

  // Adds an op with a new output, and returns that output's name.
  std::string emit(std::string_view type, Names inputs, Attrs attrs) {
    return emit_op(*program_, ops_, type, std::move(inputs), std::move(attrs), *registry_);
  }

  void pass(Op op) { ops_.push_back(std::move(op)); }
  std::vector<Op> finish() { return std::move(ops_); }

 private:
  static bool writes(const Op& op, const std::string& name) {
    return std::ranges::count(op.outputs, name) > 0;
  }

  Program* program_;
  const Readers* readers_;
  const Names* fetch_;
  const OpRegistry* registry_;
  std::vector<Op> ops_;
};

void become(Op& op, std::string_view type, Op source) {
  op = {std::string(type), std::move(source.inputs), std::move(op.outputs),
        std::move(source.attrs)};
}

// Each product, and the op that also takes a bias and a ReLU.
constexpr std::array<std::pair<std::string_view, std::string_view>, 2> kLayers{
    {{"matmul", "linear"}, {"gather_matmul", "gather_linear"}}};

// add(matmul(x, w), b) is linear(x, w, b).
void fuse_bias(Chain& chain, Op& op) {
  for (const auto& [plain, layer] : kLayers) {
    if (op.type != "add" || chain.producer(op.inputs[0], plain) == nullptr) continue;
    if (chain.type_of(op.inputs[1]) != dense({chain.type_of(op.inputs[0]).shape.back()})) return;
    Op product = chain.absorb(op.inputs[0]);
    product.inputs.push_back(op.inputs[1]);
    become(op, layer, std::move(product));
  }
}

// relu(linear(x, w, b)) is linear(x, w, b) {relu}.
void fuse_relu(Chain& chain, Op& op) {
  for (const auto& [plain, layer] : kLayers) {
    if (op.type != "relu" || chain.producer(op.inputs[0], layer) == nullptr) continue;
    become(op, layer, chain.absorb(op.inputs[0]));
    op.attrs.set("relu", true);
  }
}

// relu_grad(y, matmul(dz, w)) is gated_matmul(dz, w, y).
void fuse_gate(Chain& chain, Op& op) {
  if (op.type != "relu_grad" || chain.producer(op.inputs[1], "matmul") == nullptr) return;
  Op product = chain.absorb(op.inputs[1]);
  product.inputs.push_back(op.inputs[0]);
  become(op, "gated_matmul", std::move(product));
}

// Some columns of dy w' are the product with some rows of w, which need no copy. This is the
// gradient of a first layer, of whose inputs only the looked-up rows need one.
void narrow_product(Chain& chain, Op& op) {
  if (op.type != "slice") return;
  const Op* product = chain.writer(op.inputs[0], "matmul");
  if (product == nullptr || !product->attrs.flag("transpose_b") ||
      op.attrs.get<int64_t>("axis") != chain.type_of(op.inputs[0]).shape.rank() - 1) {
    return;
  }
  // A narrower product may round differently, so a fetch gets the wide one as well.
  Op narrow = chain.is_fetched(op.inputs[0]) ? *product : chain.absorb(op.inputs[0]);
  op.attrs.set("axis", int64_t{0});
  narrow.inputs[1] = chain.emit("slice", {narrow.inputs[1]}, op.attrs);
  become(op, "matmul", std::move(narrow));
}

// Rows that are gathered, perhaps flattened, and joined side by side go straight to their place.
void fuse_gathers(Chain& chain, Op& op) {
  if (op.type != ops::kConcat) return;
  const Type joined = chain.type_of(op.outputs[0]);
  if (joined.shape.rank() != 2 || joined != dense({kBatch, joined.shape[1]})) return;
  Names inputs;
  Ints gathers;
  for (const std::string& part : op.inputs) {
    const Op* flatten = chain.producer(part, "reshape");
    const std::string rows = flatten == nullptr ? part : flatten->inputs[0];
    if (chain.producer(rows, ops::kGather) == nullptr) {
      inputs.push_back(part);
      continue;
    }
    if (rows != part) chain.absorb(part);
    const Op gather = chain.absorb(rows);
    gathers.push_back(std::ssize(inputs));
    inputs.insert(inputs.end(), gather.inputs.begin(), gather.inputs.end());
  }
  if (gathers.empty()) return;
  become(op, "gather_concat", {.inputs = inputs, .attrs = {{"gathers", gathers}}});
}

constexpr std::array kRules{fuse_bias, fuse_relu, fuse_gate, narrow_product, fuse_gathers};

}  // namespace

Program fuse(Program program, const Names& fetch, const OpRegistry& registry) {
  const Readers readers = names_read(program, {});
  for (Block& block : program.blocks) {
    Chain chain(program, readers, fetch, registry);
    for (Op& op : block.ops) {
      for (const auto rule : kRules) rule(chain, op);
      chain.pass(std::move(op));
    }
    block.ops = chain.finish();
  }
  program.drop_unused_temporaries();
  return program;
}

}  // namespace cleave::optimize_passes
