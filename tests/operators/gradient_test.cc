#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "tests/operators/random_model.h"

namespace cleave {
namespace {

constexpr const char* kScalar = "float32[]";
constexpr const char* kRowsInput = "float32[batch, 3]";
constexpr const char* kStacks = "float32[batch, 2, 3]";
constexpr const char* kLists = "ragged float32[batch, ?, 3]";

struct Case {
  std::string op;
  Names inputs;  // their types
  Attrs attrs;
  bool positive = false;
  int constants = 0;  // how many of the last inputs get no gradient
};

std::vector<Case> element_cases() {
  std::vector<Case> cases;
  for (const char* type : {kRowsInput, kLists}) {
    for (const char* op :
         {"identity", "relu", "square", "sigmoid", "tanh", "softplus", "gelu", "exp", "abs"}) {
      cases.push_back({op, {type}});
    }
    for (const char* op : {"logit", "log", "log1p", "sqrt"})
      cases.push_back({op, {type}, {}, true});
    cases.push_back({"scale", {type}, {{"factor", -1.5}}});
    cases.push_back({"sum", {type, type, type}});
  }
  const std::vector<Names> pairs{{kRowsInput, kRowsInput},
                                 {kScalar, kRowsInput},
                                 {kRowsInput, "float32[3]"},
                                 {"float32[batch, 1]", kRowsInput},
                                 {"float32[batch, 2, 1]", "float32[1, 3]"},
                                 {kLists, "ragged float32[batch, ?, 1]"},
                                 {"float32[3]", kLists}};
  for (const char* op : {"add", "subtract", "multiply", "divide", "normalize", "maximum", "minimum",
                         "sigmoid_cross_entropy"}) {
    for (const Names& pair : pairs) cases.push_back({op, pair});
  }
  return cases;
}

std::vector<Case> all_cases() {
  const Attrs flip_a{{"transpose_a", true}};
  const Attrs flip_b{{"transpose_b", true}};
  const Attrs flip_both{{"transpose_a", true}, {"transpose_b", true}};
  const auto slice = [](int64_t axis) {
    return Attrs{{"axis", axis}, {"start", int64_t{1}}, {"stop", int64_t{2}}};
  };
  std::vector<Case> cases{
      {"reduce_sum", {kStacks}, {{"axes", Ints{0, 1, 2}}, {"scale", 0.5}}},
      {"reduce_sum", {kStacks}, {{"axes", Ints{1}}}},
      {"reduce_sum", {kStacks}, {{"axes", Ints{0, 2}}, {"keepdims", true}}},
      {"reduce_sum", {kLists}, {{"axes", Ints{2}}}},
      {"reshape", {kStacks}, {{"shape", Ints{kBatch, 6}}}},
      {"reshape", {kLists}, {{"shape", Ints{kBatch, kDynamic, 3, 1}}}},
      {"transpose", {"float32[2, 3, 4]"}, {{"axes", Ints{1, 2, 0}}}},
      {"transpose", {kStacks}, {{"axes", Ints{0, 2, 1}}}},
      {"concat", {kStacks, "float32[batch, 1, 3]", kStacks}, {{"axis", int64_t{1}}}},
      {"concat", {"float32[2, 3]", "float32[1, 3]"}, {{"axis", int64_t{0}}}},
      {"concat", {kLists, kLists}, {{"axis", int64_t{2}}}},
      {"slice", {kStacks}, slice(1)},
      {"slice", {"float32[3, 2]"}, slice(0)},
      {"slice", {kLists}, slice(2)},
      {"take", {kStacks}, {{"axis", int64_t{2}}, {"indices", Ints{2, 0, 2}}}},
      {"take", {kLists}, {{"axis", int64_t{2}}, {"indices", Ints{1}}}},
      {"matmul", {kRowsInput, "float32[3, 1]"}},
      {"matmul", {kStacks, "float32[3, 4]"}},
      {"matmul", {kLists, "float32[2, 3]"}, flip_b},
      {"outer_sum", {kRowsInput, "float32[batch, 2]"}},
      {"batch_matmul", {kStacks, "float32[batch, 3, 4]"}},
      {"batch_matmul", {kStacks, "float32[batch, 2, 1]"}, flip_a},
      {"batch_matmul", {"float32[4, 3]", kStacks}, flip_b},
      {"batch_matmul", {kStacks, "float32[1, 4, 2]"}, flip_both},
      {"pairwise_dot", {kRowsInput, kRowsInput}},
      {"mask", {kRowsInput, "float32[batch, 1]"}, {}, false, 1},
      {"if_training", {kRowsInput, kRowsInput}, {}, false, 1},
      {"reduce_max", {kStacks}, {{"axis", int64_t{1}}}},
      {"reduce_max", {kLists}, {{"axis", int64_t{1}}}},
      {"cumsum", {kStacks}, {{"axis", int64_t{2}}}},
      {"cumsum", {kLists}, {{"axis", int64_t{1}}, {"reverse", true}}},
      {"take_along", {kRowsInput, "int64[batch, 5]"}, {{"axis", int64_t{1}}}},
      {"lookup", {"float32[4, 2]", "int64[batch, 2]"}},
      {"lookup", {"float32[4, 16]", "ragged int64[batch, ?]"}},
      {"gather", {"float32[?, 1]", "int64[batch, 2]"}},
      {"gather", {"float32[?, 16]", "ragged int64[batch, ?]"}},
      {"pool", {kLists}},
      {"pad", {kLists}, {{"length", int64_t{2}}}},
      {"pad", {kLists}, {{"length", int64_t{2}}, {"keep_last", true}, {"value", int64_t{1}}}},
      {"softmax", {kStacks}},
      {"softmax", {kRowsInput, kRowsInput}, {}, false, 1},
      {"log_softmax", {"float32[batch, ?]"}},
      {"log_softmax", {kLists}},
      {"nan_if_zero", {kScalar, kScalar}, {}, true, 1},
      {"pick", {kRowsInput, "int64[batch]"}},
  };
  for (Case& element_case : element_cases()) cases.push_back(std::move(element_case));
  return cases;
}

struct Problem {
  Problem(const Case& given, int64_t samples) : model(samples) {
    Names inputs;
    for (const std::string& type : given.inputs) {
      inputs.push_back(model.input(type, given.positive));
      if (type.find("float32") != std::string::npos) targets.push_back(inputs.back());
    }
    targets.resize(targets.size() - given.constants);
    loss = model.add_loss(model.op(given.op, inputs, given.attrs), targets);
  }

  // In the layout of the target's own data.
  [[nodiscard]] std::vector<float> gradient(const std::string& target) const {
    const Value value = model.run(model.program, {grad_name(target)}).begin()->second;
    const auto elements = value.data.read<float>();
    if (value.kind != VarKind::kSparseRows) return {elements.begin(), elements.end()};
    std::vector<float> whole(model.feed.at(target).data.size());
    const int64_t width = value.data.row_size();
    for (int64_t i = 0; i < value.data.size(); ++i) {
      whole.at((value.index.read<int64_t>()[i / width] * width) + (i % width)) = elements[i];
    }
    return whole;
  }

  double slope(const std::string& target, int64_t element) {
    constexpr float kStep = 1.0F / 256;
    const Value original = model.feed.at(target);
    const auto loss_after = [&](float change) -> double {
      model.feed[target].data.write<float>()[element] += change;
      const auto result = model.run(model.program, {loss}).at(loss).data.item<float>();
      model.feed[target] = original;
      return result;
    };
    return (loss_after(kStep) - loss_after(-kStep)) / (2 * kStep);
  }

  RandomModel model;
  Names targets;
  std::string loss;
};

TEST(Gradients, EqualCentralDifferences) {
  for (const Case& given : all_cases()) {
    Problem problem(given, 4);
    SCOPED_TRACE(to_text(problem.model.program));
    for (const std::string& target : problem.targets) {
      const std::vector<float> gradient = problem.gradient(target);
      ASSERT_EQ(std::ssize(gradient), problem.model.feed.at(target).data.size()) << target;
      for (int64_t i = 0; i < std::ssize(gradient); ++i) {
        const double slope = problem.slope(target, i);
        ASSERT_NEAR(gradient[i], slope, 1e-3 * (1 + std::abs(slope))) << target << "[" << i << "]";
      }
    }
  }
}

TEST(Gradients, OfNoSamplesAreZero) {
  const auto has_batch = [](const std::string& type) {
    return type.find("batch") != std::string::npos;
  };
  for (const Case& given : all_cases()) {
    const Problem problem(given, 0);
    SCOPED_TRACE(to_text(problem.model.program));
    if (std::ranges::none_of(given.inputs, has_batch)) continue;
    for (const std::string& target : problem.targets) {
      for (const float element : problem.gradient(target)) ASSERT_EQ(element, 0) << target;
    }
  }
}

TEST(Gradients, ScaleGradientScalesOnlyTheGradient) {
  Problem problem({"scale_gradient", {kRowsInput, kScalar}, {}, false, 1}, 4);
  const std::string& x = problem.targets[0];
  problem.model.feed["in_1"] = Tensor::scalar(0.25F);

  const std::vector<float> gradient = problem.gradient(x);

  for (int64_t i = 0; i < 12; ++i) EXPECT_NEAR(gradient.at(i), 0.25 * problem.slope(x, i), 1e-3);
}

TEST(Gradients, EveryRuleHasACase) {
  // The last two need other trainers, and tests/transpiler/test_joined_batch.py has those.
  std::set<std::string, std::less<>> checked{"scale_gradient", "place_samples", "all_reduce"};
  for (const Case& given : all_cases()) checked.insert(given.op);
  for (const OpDef* def : RandomModel::registry().all()) {
    EXPECT_EQ(checked.contains(def->name), def->gradient != nullptr) << def->name;
  }
}

}  // namespace
}  // namespace cleave
