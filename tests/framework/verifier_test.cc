#include "framework/ir/verifier.h"

#include "tests/framework/support.h"

namespace cleave {
namespace {

constexpr OpDef kCopy{.name = "copy",
                      .infer = [](ShapeContext& op) { op.add_output(op.input(0)); }};
constexpr OpDef kBump{.name = "bump", .infer = [](ShapeContext& op) { op.add_output_in_place(0); }};

std::string complaint(const Program& program) {
  OpRegistry registry;
  registry.add(std::array{&kCopy, &kBump});
  return error_of([&] { verify(program, registry); });
}

struct Case {
  std::string lines;
  std::string_view complaint;
};

void expect_complaints(const std::vector<Case>& cases, const std::string& before = "") {
  for (const auto& [lines, expected] : cases) {
    EXPECT_THAT(complaint(program_of(before + lines)), testing::EndsWith(std::string(expected)))
        << lines;
  }
}

const std::string kZero = R"(init = "constant", init_args = [0.0])";

TEST(Verifier, AcceptsEveryKindOfVariable) {
  EXPECT_EQ(complaint(program_of(R"(
    program {seed = 3, batch_scope = "trainer"}
    input x: float32[batch, 2] on cuda
    input clicks: ragged int64[batch, ?]
    input rows: sparse float32[9000000000000000000, 4]
    parameter emb: table float32[?, 4] {init = "normal", init_args = [0.0, 1.0], admit_after = 2, expire_after = 0}
    state emb.sum: table float32[?, 1] {init = "constant", init_args = [0.1], slot_of = "emb"}
    parameter w.block1: float32[1, 2] {init = "values", init_args = [1.0, 2, 3, 4], slice_of = "w", first_row = 1}
    state step: int64[] {init = "constant", init_args = [0.0]}
    block forward:
      y: float32[batch, 2] = copy(x)
    block update:
      z: float32[batch, 2] = copy(y)
      step = bump(step)
  )")),
            "no error");
}

TEST(Verifier, NamesTheVariableAndItsType) {
  EXPECT_EQ(complaint(program_of("input x: float32[2, batch]")),
            "variable 'x' (float32[2, batch]): only the first axis can be the batch axis");
}

TEST(Verifier, NamesTheBlockAndTheOp) {
  EXPECT_EQ(complaint(program_of("input x: int64[2]\nblock b:\ny: int64[2] = copy(x)\nfrob(y)")),
            "block 'b', op 1 (frob): there is no op 'frob'");
}

TEST(Verifier, ChecksNamesAndAttributes) {
  expect_complaints({
      {R"(input "": float32[])", "a name cannot be empty"},
      {"input " + std::string(1025, 'x') + ": float32[]", "a name can have at most 1024 bytes"},
      {R"(input "a\x0a": float32[])", "a name must be UTF-8 without control characters"},
      {R"(input x: float32[] {"" = 1})", "a name cannot be empty"},
      {"block \"\":", "a name cannot be empty"},
      {"block a:\nblock a:", "two blocks are named 'a'"},
      {"program {seed = 1.5}", "the attribute 'seed' must be an integer, not a real number"},
      {"input x: float32[] {trainable = 1}", "must be true or false, not an integer"},
      {"input x: float32[] {padding_id = \"0\"}", "must be an integer, not a string"},
      {"input x: float32[] {rate_multiplier = inf}", "rate_multiplier must be finite"},
      {"input x: float32[2] {metric = true}", "a metric must be one number"},
  });
}

TEST(Verifier, ChecksTypes) {
  expect_complaints({
      {"input x: float32[1048576, 1048577]", "it has over 1099511627776 elements"},
      {"input x: float32[0, 4294967296, 4294967296]", "it has over 1099511627776 elements"},
      {"input x: ragged int64[batch, 3]", "a ragged shape is [batch, ?] followed by known lengths"},
      {"input x: ragged int64[batch]", "a ragged shape is [batch, ?] followed by known lengths"},
      {"input x: sparse int64[?, 2]",
       "sparse rows are float32[? or a bound] followed by known lengths"},
      {"input x: sparse float32[]",
       "sparse rows are float32[? or a bound] followed by known lengths"},
      {"parameter x: table float32[?, 0]", "with a width from 1 to 1048576"},
      {"parameter x: table float32[0, 4]", "with a width from 1 to 1048576"},
      {"input x: table float32[?, 4]", "a table must be a parameter or state"},
      {"parameter x: float32[batch]",
       "parameters and state are tables, or dense with a known shape"},
      {"state x: byte[1]", "parameters and state cannot be bytes"},
      {"parameter x: int64[1] {minimizes = \"loss\"}", "only float32 can be trained"},
  });
  Program program;
  program.add_var({.name = "x", .role = Role::kInput, .type = dense({-3})});
  EXPECT_THAT(complaint(program), HasSubstr("an axis cannot have the length -3"));
}

TEST(Verifier, ChecksInitialValues) {
  expect_complaints(
      {
          {"float32[2]", "the attribute 'init' is missing"},
          {R"(float32[2] {init = "ones", init_args = []})", "uniform or values, not 'ones'"},
          {R"(float32[2] {init = "constant", init_args = []})", "a constant init takes [value]"},
          {R"(float32[2] {init = "constant", init_args = [1e39]})", "is not a finite float32"},
          {R"(float64[2] {init = "constant", init_args = [nan]})", "is not a finite float64"},
          {R"(int64[2] {init = "constant", init_args = [0.5]})", "is not a finite int64"},
          {R"(float32[2] {init = "values", init_args = [1.0]})", "has 1 values for 2 elements"},
          {R"(float32[2] {init = "normal", init_args = [0.0, -1]})", "a deviation of 0 or more"},
          {R"(float32[2] {init = "uniform", init_args = [1.0, 0]})", "with low at most high"},
          {R"(int64[2] {init = "normal", init_args = [0.0, 1]})", "can have a random init"},
          {R"(table float32[?, 1] {init = "values", init_args = [1.0]})", "from listed values"},
      },
      "parameter w: ");
}

TEST(Verifier, ChecksSlicesAndTableLimits) {
  expect_complaints(
      {
          {"float32[2] {first_row = 1}", "belongs to a slice of a dense variable that has rows"},
          {R"(float32[2] {slice_of = "v", first_row = -1})", "first_row cannot be -1"},
          {R"(float32[2] {slice_of = "v", first_row = 2, init = "values", init_args = [1.0, 2, 3]})",
           "init_args has 3 values for 2 elements"},
          {"float32[2] {admit_after = 2}", "only a table can have admit_after"},
          {"table float32[?, 1] {admit_after = 0}", "must be from 1 to 2^60 steps, not 0"},
          {"table float32[?, 1] {expire_after = -1}", "must be from 0 to 2^60 steps, not -1"},
      },
      "parameter w: ");
}

TEST(Verifier, ChecksSlots) {
  expect_complaints(
      {
          {"state s: table float32[9, 4] {" + kZero + "}", "state that is a table needs slot_of"},
          {"parameter s: float32[] {slot_of = \"t\", " + kZero + "}",
           "only state can have slot_of"},
          {"state s: float32[] {slot_of = \"u\", " + kZero + "}",
           "slot_of names 'u', which is not a parameter"},
          {"state s: table float32[?, 4] {slot_of = \"t\", " + kZero + "}",
           "'t' must be a table with the same bound, but it is table float32[9, 4]"},
          {R"(state s: table float32[9, 4] {slot_of = "t", init = "normal", init_args = [0.0, 1]})",
           "a table's slot has a constant init"},
      },
      "parameter t: table float32[9, 4] {" + kZero + "}\n");
}

TEST(Verifier, ChecksWhatOpsReadAndWrite) {
  expect_complaints(
      {
          {"y: float32[2] = copy(z)", "the program has no variable 'z'"},
          {"y = copy(x)", "the program has no variable 'y'"},
          {"y: float32[2] = copy(y)", "'y' is read before it is written"},
          {"y: float32[2] = copy(x)\ny = copy(x)", "'y' is written twice"},
          {"w, w = bump(w)", "'w' is written twice"},
          {"temporary y: float32[2]", "variable 'y': no op writes this temporary"},
          {"x = copy(w)", "'x' is an input, which no op can write"},
          {"w = copy(x)", "'w' is persistent, so only an op that updates it in place can write it"},
          {"w = copy(w)", "'w' is persistent, so only an op that updates it in place can write it"},
          {"y: float32[2] = bump(w)", "output 0 must be 'w', which is updated in place"},
          {"y: int64[2] = copy(x)", "'y' is declared as int64[2], but the op gives float32[2]"},
          {"y: float32[2] = copy()", "copy(): needs at least 1 inputs"},
          {"y: float32[2] = copy(x, w)",
           "copy(x: float32[2], w: float32[2]): takes at most 1 inputs"},
          {"copy(x)", "has 1 outputs, not 0"},
      },
      "input x: float32[2]\nparameter w: float32[2] {" + kZero + "}\nblock forward:\n");
}

}  // namespace
}  // namespace cleave
