#include <algorithm>
#include <bit>
#include <map>
#include <ranges>

#include "framework/base/error.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/optimize/passes.h"
#include "transpiler/pass.h"

namespace cleave::optimize_passes {
namespace {

// An attribute of the program: [least, most]. One that comes with it stays as it is.
constexpr const char* kTileSizes = "tile_sizes";

// An unknown length is taken to be that of a short list.
double floats_per_sample(const Shape& shape) {
  double floats = shape.has_batch() ? 1 : 0;
  for (const int64_t length : shape) {
    if (length != kBatch) floats *= length < 0 ? 16 : static_cast<double>(length);
  }
  return floats;
}

// What one sample asks of the machine, roughly.
struct Load {
  double most_floats = 1;  // that are alive at once
  double cycles = 1;
  double weights = 0;  // floats that each tile reads
  double ops = 0;
};

Load load_of(const Program& program) {
  const Mentions readers(program, &Op::inputs);
  Load load;
  for (const Block& block : program.blocks) {
    std::map<std::string, double> alive;
    double floats = 0;
    for (const Op& op : block.ops) {
      if (op.outputs.empty() || !program.var(op.outputs[0]).type.shape.has_batch()) continue;
      const double written = floats_per_sample(program.var(op.outputs[0]).type.shape);
      ++load.ops;
      load.cycles += written / 8;
      if (op.type == "matmul") {
        const Shape& weight = program.var(op.inputs[1]).type.shape;
        load.weights += static_cast<double>(weight.elements());
        load.cycles +=
            written * static_cast<double>(weight[op.attrs.flag("transpose_b") ? 1 : 0]) / 24;
      }
      load.most_floats = std::max(load.most_floats, floats += alive[op.outputs[0]] = written);
      for (const std::string& name : op.inputs) {
        if (readers.of(name).ops.back() == &op) floats -= std::exchange(alive[name], 0);
      }
    }
  }
  return load;
}

// Orders a block's ops in stages. The odd ones run in tiles, and the even ones on the whole batch.
class Stages {
 public:
  Stages(const Program& program, std::span<const Op> ops, const OpRegistry& registry)
      : program_(&program), ops_(ops), nodes_(ops.size()) {
    std::map<std::string, size_t> writers;
    for (size_t at = 0; at < ops.size(); ++at) {
      nodes_[at].is_tiled = is_worth_tiling(ops[at], registry);
      for (const std::string& name : ops[at].inputs) {
        if (const auto writer = writers.find(name); writer != writers.end()) {
          nodes_[at].writers.push_back(writer->second);
        }
      }
      for (const std::string& name : ops[at].outputs) writers[name] = at;
    }
    postpone(place_early());
  }

  void append_to(std::vector<Op>& ordered, const Ints& sizes) const {
    std::map<int, std::vector<Op>> stages;
    for (size_t at = 0; at < ops_.size(); ++at) stages[nodes_[at].stage].push_back(ops_[at]);
    for (auto& [stage, ops] : stages) {
      if (stage % 2 == 1) {
        ordered.push_back({ops::kTiles,
                           {},
                           {},
                           {{"ops", std::ssize(ops)}, {"least", sizes[0]}, {"most", sizes[1]}}});
      }
      std::ranges::move(ops, std::back_inserter(ordered));
    }
  }

 private:
  struct Node {
    bool is_tiled = false;
    std::vector<size_t> writers;  // of its inputs
    int stage = 0;
  };

  [[nodiscard]] const Shape& shape_of(const std::string& name) const {
    return program_->var(name).type.shape;
  }

  // A sum that is large beside a tile's terms is quicker over the whole batch.
  [[nodiscard]] bool is_worth_tiling(const Op& op, const OpRegistry& registry) const {
    if (!can_run_in_tiles(*program_, op, registry) || registry.at(op.type).has(kSharesWork) ||
        op.type == ops::kCount) {
      return false;
    }
    const Shape& result = shape_of(op.outputs[0]);
    if (result.has_batch()) return true;
    double terms = 0;
    for (const std::string& name : op.inputs) terms += floats_per_sample(shape_of(name));
    const auto samples =
        static_cast<double>(std::min<int64_t>(program_->attrs.get<Ints>(kTileSizes)[1], 64));
    return static_cast<double>(result.elements()) <= terms * std::max(samples / 2, 1.0);
  }

  // The least distance in stages from a writer to its reader.
  [[nodiscard]] int gap(size_t writer, size_t reader) const {
    if (nodes_[writer].is_tiled != nodes_[reader].is_tiled) return 1;
    return nodes_[writer].is_tiled && !shape_of(ops_[writer].outputs[0]).has_batch() ? 2 : 0;
  }

  // Returns the last stage.
  int place_early() {
    int last = 0;
    for (size_t at = 0; at < nodes_.size(); ++at) {
      Node& node = nodes_[at];
      node.stage = node.is_tiled ? 1 : 0;
      for (const size_t writer : node.writers) {
        node.stage = std::max(node.stage, nodes_[writer].stage + gap(writer, at));
      }
      last = std::max(last, node.stage);
    }
    return last;
  }

  // A forward value that is made beside the gradient that needs it never leaves its tile.
  void postpone(int last) {
    for (Node& node : nodes_) node.stage += (last - node.stage) / 2 * 2;
    for (size_t at = nodes_.size(); at-- > 0;) {
      for (const size_t writer : nodes_[at].writers) {
        nodes_[writer].stage = std::min(nodes_[writer].stage, nodes_[at].stage - gap(writer, at));
      }
    }
  }

  const Program* program_;
  std::span<const Op> ops_;
  std::vector<Node> nodes_;
};

// A mean's gradient needs the number of samples. Counting a value that is there from the start lets
// a tile go backward right after it has gone forward.
void count_at_start(const Program& program, Block& block) {
  std::map<std::string, std::string> origins;
  for (Op& op : block.ops) {
    const auto input = std::ranges::find_if(op.inputs, [&](const std::string& name) {
      return program.var(name).type.shape.has_batch();
    });
    if (input == op.inputs.end()) continue;
    const std::string origin = origins.try_emplace(*input, *input).first->second;
    for (const std::string& name : op.outputs) origins[name] = origin;
    if (op.type == ops::kCount) *input = origin;
  }
}

}  // namespace

Program size_tiles(Program program, const Names& /*fetch*/, const OpRegistry& /*registry*/) {
  if (program.attrs.has(kTileSizes)) return program;
  constexpr double kCacheFloats = 96 << 10;  // which leaves room in a second-level cache of 512 KiB
  constexpr double kCyclesPerOp = 4000;      // ten times what it takes to start one
  constexpr double kCyclesPerTile = 100'000;
  const auto samples = [](double wanted) {
    return static_cast<int64_t>(
        std::bit_floor(static_cast<uint64_t>(std::clamp(wanted, 1.0, 4096.0))));
  };
  const Load load = load_of(program);
  const int64_t repaying = samples(kCyclesPerOp * load.ops / load.cycles);
  // Weights that pass through the cache for each tile must serve enough samples.
  const int64_t most =
      std::max(samples(std::max(kCacheFloats, 2 * load.weights) / load.most_floats), repaying / 2);
  const int64_t least = std::max({repaying, samples(kCyclesPerTile / load.cycles), int64_t{32}});
  program.attrs.set(kTileSizes, Ints{std::min(least, most), most});
  return program;
}

Program tile(Program program, const Names& /*fetch*/, const OpRegistry& registry) {
  // Of the others, an exchange brings values that it does not name, and any may end the block.
  const auto keeps_its_place = [&](const Op& op) {
    return registry.at(op.type).has(kHasEffect) && op.type != ops::kCheckWeights;
  };
  const Ints sizes = program.attrs.get<Ints>(kTileSizes);
  if (sizes.size() != 2) fail("{} must be [least, most]", kTileSizes);
  for (Block& block : updates_in_place(program) ? std::span<Block>() : program.blocks) {
    count_at_start(program, block);
    std::vector<Op> ordered;
    for (auto first = block.ops.begin(); first != block.ops.end();) {
      const auto end = std::find_if(first, block.ops.end(), keeps_its_place);
      Stages(program, {first, end}, registry).append_to(ordered, sizes);
      first = end;
      if (first != block.ops.end()) ordered.push_back(*first++);
    }
    block.ops = std::move(ordered);
  }
  program.attrs.erase(kTileSizes);
  return program;
}

}  // namespace cleave::optimize_passes
