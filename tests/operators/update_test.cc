#include <cmath>
#include <limits>
#include <random>

#include "framework/tables/table.h"
#include "tests/operators/text_run.h"

// The formulas are tested in test_optimizers.py. These tests need values that no program makes.
namespace cleave {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kTable = R"(
input g: sparse float32[10, 1]
input rate: float32[]
parameter t: table float32[10, 1] {init = "constant", init_args = [1.0], padding_id = 0}
parameter u: table float32[10, 1] {init = "constant", init_args = [1.0]}
parameter w: float32[10, 1] {init = "constant", init_args = [1.0]}
state t.m: table float32[10, 1] {init = "constant", init_args = [0.0], slot_of = "t"}
state t.v: table float32[10, 1] {init = "constant", init_args = [0.0], slot_of = "t"}
state t.step: int64[] {init = "constant", init_args = [0.0], slot_of = "t"}
state small: float32[9, 1] {init = "constant", init_args = [0.0]}
)";

TEST(Optimizer, RefusesABadGradientOrRateBeforeChangingAnything) {
  TextRun run(kTable,
              "t, t.m, t.v, t.step = adam(t, g, rate, t.m, t.v, t.step) "
              "{beta1 = 0.9, beta2 = 0.9, eps = 0.0}");
  const auto complaint = [&](const Value& gradient, float rate = 1) {
    return refusal([&] { run({{"g", gradient}, {"rate", Tensor::scalar(rate)}}); });
  };

  EXPECT_THAT(complaint(sparse_rows({1, 2, 1}, 1, {1, 1, 1})), HasSubstr("the id 1 twice"));
  EXPECT_THAT(complaint(sparse_rows({1, 10}, 1, {1, 1})), HasSubstr("id 10 is outside"));
  EXPECT_THAT(complaint(sparse_rows({1, 0}, 1, {1, 1})), HasSubstr("padding id"));
  EXPECT_THAT(complaint(sparse_rows({1, 2}, 1, {1})), HasSubstr("2 ids for 1 rows"));
  EXPECT_THAT(complaint(sparse_rows({1}, 1, {1}), NAN), HasSubstr("learning rate"));
  EXPECT_EQ(run.at("t").table->size(), 0);
  EXPECT_THAT(run.ints("t.step"), ElementsAre(0));

  run({{"g", sparse_rows({}, 1, {})}, {"rate", Tensor::scalar(1.0F)}});
  EXPECT_THAT(run.ints("t.step"), ElementsAre(1));
}

TEST(UpdateShapeRules, RefuseWhatTheKernelsCouldNotRun) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {"u, t.m = adagrad(u, g, rate, t.m) {eps = 0.1}", "must be a slot of 'u'"},
      {"w, small = adagrad(w, g, rate, small) {eps = 0.1}", "of type float32[10, 1]"},
      {"t, t.m = adagrad(t, g, rate, t.m)", "'eps' is missing"},
      {"t, t.m = adagrad(t, g, rate, t.m) {eps = -1.0}", "eps must be"},
      {"t = sgd(t, w, rate)", "not a gradient of 't'"},
      {"w = sgd(w, w, rate)", "cannot be a parameter"},
      {"w = sgd(w, g, small)", "one float32 number"},
      {"r: float32[] = warmup(rate, t.step) {steps = 0}", "at least 1"},
      {"r: float32[] = piecewise_decay(rate, t.step) {boundaries = [1, 2], factors = [0.5]}",
       "a factor for each boundary"},
      {"s: int64[21] = sum_squares(t)", "or sparse rows"},
  };
  for (const auto& [op, complaint] : cases) {
    EXPECT_THAT(refusal([&] { TextRun(kTable, op); }), HasSubstr(complaint)) << op;
  }
}

TEST(SumSquares, OfSlicesInAnyOrderEqualsThatOfTheWhole) {
  std::mt19937 random(3);
  std::vector<float> elements(1100);
  for (float& element : elements) {
    element =
        std::ldexp(std::normal_distribution<float>()(random), static_cast<int>(random() % 40));
  }
  TextRun run("input g: float32[100, 11]",
              "whole: int64[21] = sum_squares(g)\n"
              "a: float32[37, 11], b: float32[1, 11], c: float32[62, 11] = split(g) "
              "{rows = [37, 1, 62]}\n"
              "first: int64[21] = sum_squares(c, a)\nsecond: int64[21] = sum_squares(b)\n"
              "parts: int64[21] = sum(second, first)");

  run({{"g", float_rows(11, elements)}});

  EXPECT_EQ(run.ints("parts"), run.ints("whole"));
}

TEST(ClipFactor, IsRightOverTheWholeRangeOfFloats) {
  using Limits = std::numeric_limits<float>;
  for (const float unit : {Limits::denorm_min(), 1e-30F, 1.0F, 1e30F, Limits::max() / 4}) {
    TextRun run("input g: float32[2, 1]",
                fmt::format("s: int64[21] = sum_squares(g)\n"
                            "factor: float32[] = clip_factor(s) {{clip_norm = {:.17e}}}",
                            double{unit}));
    run({{"g", float_rows(1, {3 * unit, -4 * unit})}});
    EXPECT_FLOAT_EQ(run.floats("factor")[0], 0.2F) << unit;
    run({{"g", float_rows(1, {0, 0})}});
    EXPECT_EQ(run.floats("factor")[0], 1) << unit;
    EXPECT_THAT(refusal([&] { run({{"g", float_rows(1, {1, INFINITY})}}); }),
                HasSubstr("'g' is not finite"));
  }
}

}  // namespace
}  // namespace cleave
