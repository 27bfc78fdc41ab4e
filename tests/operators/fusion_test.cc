#include <gmock/gmock.h>

#include "tests/operators/random_model.h"
#include "transpiler/optimize/passes.h"

namespace cleave {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsSupersetOf;
using testing::Not;

// Gathered rows beside numbers, two hidden layers, and the gradients of all but the numbers.
struct Layers {
  Layers(int64_t samples, int64_t width) : model(samples) {
    Names targets{model.input("float32[?, 16]"), model.input("float32[?, 5]")};
    const std::string many = model.op("gather", {targets[0], model.input("int64[batch, 3]")});
    const std::string one = model.op("gather", {targets[1], model.input("int64[batch]")});
    const std::string flat = model.op("reshape", {many}, {{"shape", Ints{kBatch, 48}}});
    Names parts{model.input("float32[batch, 2]"), flat};
    if (width % 2 == 1) {
      parts.push_back(one);
    } else {
      targets.pop_back();
    }
    std::string x = model.op("concat", parts, {{"axis", int64_t{1}}});
    for (const int64_t units : {width, width + 16, int64_t{1}}) {
      const Shape weight{model.program.var(x).type.shape.back(), units};
      targets.push_back(model.input(to_string(dense(weight))));
      x = model.op("matmul", {x, targets.back()});
      targets.push_back(model.input(to_string(dense({units}))));
      x = model.op("add", {x, targets.back()});
      if (units > 1) x = model.op("relu", {x});
    }
    fetch = {x, model.add_loss(x, targets)};
    for (const std::string& target : targets) fetch.push_back(grad_name(target));
  }

  RandomModel model;
  Names fetch;
};

void expect_same_results(const RandomModel& model, const Names& fetch) {
  const Feed fused =
      model.run(optimize_passes::fuse(model.program, fetch, RandomModel::registry()), fetch);
  for (const auto& [name, value] : model.run(model.program, fetch)) {
    EXPECT_EQ(fused.at(name).data.shape(), value.data.shape()) << name;
    EXPECT_EQ(elements(fused.at(name)), elements(value)) << name;
  }
}

TEST(Fusion, GivesTheSameValuesExactly) {
  for (const int64_t samples : {0, 7, 300}) {
    for (const int64_t width : {3, 64, 270, 529}) {
      SCOPED_TRACE(testing::Message() << samples << " samples, width " << width);
      const Layers network(samples, width);
      expect_same_results(network.model, network.fetch);
    }
  }
}

TEST(Fusion, LeavesOneOpForEachLayer) {
  const Layers network(4, 8);

  const Program fused =
      optimize_passes::fuse(network.model.program, network.fetch, RandomModel::registry());

  EXPECT_THAT(types_of(fused, kForwardBlock),
              ElementsAre("gather", "gather_concat", "linear", "linear", "linear", "multiply",
                          "reduce_sum"));
  EXPECT_THAT(types_of(fused, kBackwardBlock), Contains("gated_matmul").Times(2));
  EXPECT_THAT(types_of(fused, kBackwardBlock), Not(Contains("relu_grad")));
  EXPECT_EQ(fused.var("in_5@PART").type, dense({48, 8}));
  EXPECT_EQ(optimize_passes::fuse(fused, network.fetch, RandomModel::registry()), fused);
}

TEST(Fusion, KeepsWhatIsFetched) {
  Layers network(5, 8);
  network.fetch.insert(network.fetch.end(), {"gather", "matmul", "add_1"});

  const Program fused =
      optimize_passes::fuse(network.model.program, network.fetch, RandomModel::registry());

  EXPECT_THAT(types_of(fused, kForwardBlock), IsSupersetOf({"concat", "matmul", "add", "relu"}));
  expect_same_results(network.model, network.fetch);
}

TEST(Fusion, DoesNotMoveAProductPastAnUpdateOfItsWeightOrOutOfItsBlock) {
  const Program program = parse_text(R"(cleave 1
program {}
input x: float32[batch, 2]
input g: float32[2, 2]
input b: float32[2]
input rate: float32[]
parameter w: float32[2, 2] {init = "constant", init_args = [1.0]}
block first:
  before: float32[batch, 2] = matmul(x, w)
  w = sgd(w, g, rate)
  after: float32[batch, 2] = matmul(x, w)
  y: float32[batch, 2] = add(before, b)
block second:
  z: float32[batch, 2] = add(after, b)
)");

  EXPECT_EQ(optimize_passes::fuse(program, {}, RandomModel::registry()), program);
}

}  // namespace
}  // namespace cleave
