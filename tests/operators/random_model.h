#pragma once

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "framework/ir/autodiff.h"
#include "framework/ir/text.h"
#include "framework/runtime/compiled_program.h"
#include "operators/operators.h"

namespace cleave {

inline Names types_of(const Program& program, std::string_view block) {
  Names types;
  for (const Op& op : program.ops(block)) types.push_back(op.type);
  return types;
}

inline std::vector<float> elements(const Value& value) {
  return {value.data.read<float>().begin(), value.data.read<float>().end()};
}

// A program that is built an op at a time, with a random value for each input.
class RandomModel {
 public:
  static const OpRegistry& registry() {
    static const OpRegistry all = [] {
      OpRegistry ops;
      add_operators(ops);
      return ops;
    }();
    return all;
  }

  explicit RandomModel(int64_t samples) : samples_(samples) {}

  // The type is in the text form. Floats are from 0.3 to 1.3 away from 0, and integers from 0 to 2.
  // Sample i has a list of i entries, and another unknown length is the number of samples.
  std::string input(const std::string& type, bool positive = false) {
    std::string name = program.unique_name("in");
    const Program declared = parse_text("cleave 1\nprogram {}\ninput x: " + type + "\n");
    feed[name] = random_value(program.clone_variable(declared.var("x"), name).type, positive);
    return name;
  }

  std::string op(std::string_view type, Names inputs, Attrs attrs = {}) {
    std::string name = program.unique_name(type);
    append_op(program, kForwardBlock,
              {std::string(type), std::move(inputs), {name}, std::move(attrs)}, registry());
    return name;
  }

  // Adds a loss to which each element of `output` matters differently, and its gradients.
  std::string add_loss(const std::string& output, const Names& targets) {
    std::string terms = op("multiply", {output, input(to_string(program.var(output).type))});
    if (program.var(terms).type.kind == VarKind::kRagged) terms = op("pool", {terms});
    Ints axes;
    while (std::ssize(axes) < program.var(terms).type.shape.rank()) {
      axes.push_back(std::ssize(axes));
    }
    const std::vector<Objective> objectives{{op("reduce_sum", {terms}, {{"axes", axes}}), targets}};
    const std::vector<Op> forward = program.ops(kForwardBlock);
    append_backward(program, forward, objectives, kBackwardBlock, registry());
    return objectives[0].loss;
  }

  // Runs every block of this program, or of one with the same inputs.
  [[nodiscard]] Feed run(const Program& version, const Names& fetch) const {
    const CompiledProgram compiled(version, registry(), fetch);
    Scope scope(compiled.program());
    compiled.bind(feed, scope);
    for (int block = 0; block < std::ssize(version.blocks); ++block) compiled.run(block, scope);
    Feed results;
    for (const std::string& name : fetch) results[name] = scope.at(name);
    return results;
  }

  Program program;
  Feed feed;

 private:
  Value random_value(const Type& type, bool positive) {
    Value value;
    value.kind = type.kind;
    Shape shape;
    if (type.kind == VarKind::kRagged) {
      Ints offsets{0};
      for (int64_t i = 0; i < samples_; ++i) offsets.push_back(offsets.back() + i);
      value.index = Tensor::of<int64_t>({samples_ + 1}, offsets);
      shape.push_back(offsets.back());
    }
    for (int axis = 2 * shape.rank(); axis < type.shape.rank(); ++axis) {
      shape.push_back(type.shape[axis] < 0 ? samples_ : type.shape[axis]);
    }
    if (type.dtype == DType::kInt64) {
      for (int64_t& id : value.data.reset<int64_t>(shape)) id = static_cast<int64_t>(bits_() % 3);
      return value;
    }
    for (float& element : value.data.reset<float>(shape)) {
      element = 0.3F + (static_cast<float>(bits_() % 10007) / 10007);
      if (!positive && bits_() % 2 == 0) element = -element;
    }
    return value;
  }

  int64_t samples_;
  std::mt19937 bits_{static_cast<uint32_t>(samples_)};
};

}  // namespace cleave
