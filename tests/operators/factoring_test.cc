#include <gmock/gmock.h>

#include "framework/base/error.h"
#include "framework/ir/verifier.h"
#include "tests/operators/random_model.h"
#include "transpiler/optimize/passes.h"

namespace cleave {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

constexpr int64_t kRows = 2000;

// Two gathered parts around numbers, and a hidden layer. Column i of the positions draws from the
// first spreads[i] rows and from padding, so each batch has columns that repeat and some that do
// not.
struct Network {
  Network(int64_t samples, int64_t units, const Ints& spreads) : model(samples) {
    const int64_t columns = std::ssize(spreads);
    targets = {model.input(fmt::format("float32[{}, 16]", kRows)),
               model.input(fmt::format("float32[{}, 9]", kRows))};
    many = model.op("gather", {targets[0], positions(fmt::format("batch, {}", columns), spreads)});
    const std::string flat = model.op("reshape", {many}, {{"shape", Ints{kBatch, 16 * columns}}});
    const std::string one = model.op("gather", {targets[1], positions("batch", {spreads[0]})});
    joined =
        model.op("concat", {flat, model.input("float32[batch, 3]"), one}, {{"axis", int64_t{1}}});
    output = model.op("relu", {layer(joined, units)});
  }

  std::string layer(const std::string& x, int64_t units) {
    targets.push_back(model.input(to_string(dense({model.program.var(x).type.shape[1], units}))));
    const std::string product = model.op("matmul", {x, targets.back()});
    targets.push_back(model.input(to_string(dense({units}))));
    return model.op("add", {product, targets.back()});
  }

  // Adds the gradients, and returns what is worth fetching.
  Names finish() {
    model.add_loss(output, targets);
    Names fetch{output};
    for (const std::string& target : targets) fetch.push_back(grad_name(target));
    return fetch;
  }

  std::string positions(const std::string& shape, const Ints& spreads) {
    std::string name = model.input("int64[" + shape + "]");
    for (size_t i = 0; int64_t& position : model.feed[name].data.write<int64_t>()) {
      position = static_cast<int64_t>(bits() % (spreads[i++ % spreads.size()] + 1)) - 1;
    }
    return name;
  }

  [[nodiscard]] Program optimized(const Names& fetch) const {
    const OpRegistry& ops = RandomModel::registry();
    Program program =
        optimize_passes::fuse(optimize_passes::factor(model.program, fetch, ops), fetch, ops);
    verify(program, ops);
    return program;
  }

  RandomModel model;
  std::mt19937 bits{static_cast<uint32_t>(kRows)};
  Names targets;
  std::string many;
  std::string joined;
  std::string output;
};

// With small whole numbers, no order of summing rounds.
void expect_same_results(Network& network, const Names& fetch) {
  for (auto& [name, value] : network.model.feed) {
    if (value.data.dtype() != DType::kFloat32) continue;
    for (float& element : value.data.write<float>()) element = std::round(2 * element);
  }
  const Program program = network.optimized(fetch);
  ASSERT_THAT(types_of(program, kBackwardBlock), Contains("gather_matmul_grad"));
  const Feed factored = network.model.run(program, fetch);
  for (const auto& [name, value] : network.model.run(network.model.program, fetch)) {
    EXPECT_EQ(factored.at(name).data.shape(), value.data.shape()) << name;
    EXPECT_TRUE(elements(factored.at(name)) == elements(value)) << name;
  }
}

TEST(Factoring, GivesTheSameSumsWhicheverColumnsRepeat) {
  const Ints several_groups(12, 200);
  for (const Ints& spreads : {Ints{3, kRows, 40}, Ints{kRows, kRows}, Ints{0}, several_groups}) {
    for (const int64_t samples : {0, 1, 7, 400}) {
      for (const int64_t units : {16, 65, 149}) {
        SCOPED_TRACE(testing::Message() << samples << " samples, " << units << " units, "
                                        << testing::PrintToString(spreads));
        Network network(samples, units, spreads);
        expect_same_results(network, network.finish());
      }
    }
  }
}

TEST(Factoring, NeverJoinsTheRowsOfAllSamples) {
  Network network(4, 16, {3, 3});

  const Program program = network.optimized(network.finish());

  EXPECT_THAT(types_of(program, kForwardBlock),
              ElementsAre("gather_linear", "multiply", "reduce_sum"));
  EXPECT_THAT(types_of(program, kBackwardBlock), Not(Contains("gather_grad")));
}

TEST(Factoring, ServesTwoLayersOnOneValue) {
  Network network(50, 16, {3, kRows});
  network.output = network.model.op("add", {network.output, network.layer(network.joined, 16)});

  expect_same_results(network, network.finish());
}

TEST(Factoring, AddsTheGradientFromASecondReaderOfTheRows) {
  Network network(50, 16, {3, kRows});
  const std::string pooled = network.model.op("reduce_sum", {network.many}, {{"axes", Ints{1}}});
  network.output = network.model.op("add", {network.output, pooled});

  expect_same_results(network, network.finish());
}

TEST(Factoring, GivesTheRowsTheirGradientWhateverElseReadsThem) {
  Network network(50, 16, {3, kRows});
  const std::string pooled = network.model.op("reduce_sum", {network.many}, {{"axes", Ints{1}}});
  const std::string gated =
      network.model.op("multiply", {network.joined, network.layer(network.joined, 44)});
  network.output =
      network.model.op("concat", {network.output, pooled, gated}, {{"axis", int64_t{1}}});
  const Names fetch = network.finish();

  const Program program = network.optimized(fetch);

  EXPECT_THAT(types_of(program, kBackwardBlock), Not(Contains("matmul")));
  expect_same_results(network, fetch);
}

TEST(Factoring, LeavesFrozenRowsWithoutAGradient) {
  Network network(50, 16, {3, kRows});
  network.targets.erase(network.targets.begin());

  expect_same_results(network, network.finish());
}

TEST(Factoring, WhatIsFetchedChangesNoBit) {
  Network network(100, 32, {5, 20});
  const Names fetch = network.finish();
  Names more = fetch;
  more.insert(more.end(), {network.many, network.joined, grad_name(network.joined), "matmul"});

  const Feed with_more = network.model.run(network.optimized(more), more);

  for (const auto& [name, value] : network.model.run(network.optimized(fetch), fetch)) {
    EXPECT_TRUE(elements(with_more.at(name)) == elements(value)) << name;
  }
}

TEST(Factoring, LeavesAProgramWithoutGradientsAlone) {
  const Network network(4, 16, {3});

  EXPECT_EQ(
      optimize_passes::factor(network.model.program, {network.output}, RandomModel::registry()),
      network.model.program);
}

TEST(Factoring, RefusesAPositionPastTheRows) {
  Network network(4, 16, {3});
  const Names fetch = network.finish();
  network.model.feed["in_2"].data.write<int64_t>()[1] = kRows;

  EXPECT_THAT([&] { return network.model.run(network.optimized(fetch), fetch); },
              ThrowsMessage<Error>(HasSubstr(std::to_string(kRows))));
}

}  // namespace
}  // namespace cleave
