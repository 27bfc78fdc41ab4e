#include <limits>
#include <random>

#include "framework/ir/binary.h"
#include "framework/ir/format.h"
#include "framework/ir/program_file.h"
#include "tests/framework/support.h"

namespace cleave {
namespace {

constexpr std::string_view kText = R"(cleave 1
program {seed = 7}

input ids: ragged int64[batch, ?]
parameter emb: table float32[?, 4] {init = "normal", init_args = [0.0, 0.01]}
state "naïve \"rate\"": float32[] {init = "constant", init_args = [1e-05]}

block forward:
  rows: float32[batch, 4], n: int64[] {metric = true} = pool(emb, ids) {axes = [-1, 2], names = ["a"]}
  check(rows)

block update:
)";

std::string parse_error(std::string_view bytes) {
  return error_of([&] { parse_program(bytes); });
}

std::string repeated(std::string_view part, size_t times) {
  std::string all(part);
  while (all.size() < part.size() * times) all += all;
  return all.substr(0, part.size() * times);
}

TEST(ProgramText, MeansWhatItSays) {
  const Program program = parse_text(kText);

  EXPECT_EQ(program.seed(), 7);
  EXPECT_EQ(program.var("emb"),
            (Var{.name = "emb",
                 .role = Role::kParameter,
                 .type = {VarKind::kTable, DType::kFloat32, {kDynamic, 4}},
                 .attrs = {{"init", std::string("normal")}, {"init_args", Reals{0, 0.01}}}}));
  EXPECT_EQ(program.var("naïve \"rate\"").role, Role::kState);
  EXPECT_EQ(
      program.ops("forward").at(0),
      (Op{"pool", {"emb", "ids"}, {"rows", "n"}, {{"axes", Ints{-1, 2}}, {"names", Names{"a"}}}}));
  EXPECT_EQ(to_text(program), kText);
}

TEST(ProgramText, MayBeTypedLoosely) {
  const Program loose = parse_text(
      "\xEF\xBB\xBF# a model\r\n\r\ncleave  1\r\n\tinput x :float32 [ batch,2, ] on cuda # "
      "features\r\n"
      "block forward :\r\ny:float32[]=f( x, ){a=[1,2.5,],}");

  EXPECT_EQ(loose, program_of("input x: float32[batch, 2]\nblock forward:\n"
                              "y: float32[] = f(x) {a = [1.0, 2.5]}\n"));
}

TEST(ProgramText, ErrorsGiveLineAndColumn) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"x = f()", "1: expected input, parameter, state or block, found 'x'"},
      {"input x float32[]", "9: expected ':', found 'float32'"},
      {"input \"é\": é[]", "12: expected a type such as float32[batch, 4], found 'é'"},
      {"input x: float32[-1]", "18: expected a length, batch or ?, found '-1'"},
      {"input x: float32[1", "19: expected ',' or ']', found the end of the line"},
      {"input x: float32[] y", "20: expected the end of the line, found 'y'"},
      {"input x: byte[1,1,1,1,1,1,1,1,1]", "31: a shape can have at most 8 axes"},
      {"input \"x: byte[]", "7: this string has no closing quote"},
      {R"(input "x\n": byte[])", R"(9: the escapes are \", \\ and \x00 to \x7f)"},
      {"input \xFF: byte[]", "7: a program's text must be UTF-8"},
      {"program {\x01", "10: expected a name, found a control character"},
      {"program {a = 1, a = 2}", "17: the attribute 'a' is given twice"},
      {"program {a = 9223372036854775808}",
       "14: expected an integer of 64 bits, found '9223372036854775808'"},
      {"program {a = [\"x\", 1]}", "20: expected a quoted string, found '1'"},
      {"program {a = " + std::string(100'000, '['), "15: expected a number, found '['"},
  };
  for (const auto& [line, expected] : cases) {
    EXPECT_EQ(parse_error("cleave 1\n\n" + line), "line 3, column " + expected);
  }
  EXPECT_EQ(parse_error("cleave 1\ninput x: byte[]\nstate x: byte[]"),
            "line 3, column 7: 'x' is already declared");
  EXPECT_EQ(
      parse_error(""),
      "line 1, column 1: expected 'cleave 1', which starts a program, found the end of the line");
}

// Names that look like keywords, numbers or syntax, and numbers at the ends of their ranges.
Program awkward_program(uint64_t seed) {
  std::mt19937_64 random(seed);
  const Names words{"block", "input", "program", "on", "true", "1",  "-", "a b", "#",
                    "\"",    "\\",    "\n",      "表", "x:y",  "[]", "=", "",    "table"};
  const Reals reals{0.1, -0.0, 1e300, 5e-324, 3, 1e17, std::numeric_limits<double>::infinity()};
  const auto word = [&] { return words[random() % words.size()]; };
  const auto attrs = [&] {
    const auto integer = static_cast<int64_t>(random());
    const double real = reals[random() % reals.size()];
    const std::vector<Attr> values{true,
                                   integer,
                                   real,
                                   word(),
                                   Ints{integer, INT64_MIN},
                                   Ints{},
                                   Reals{real, 2},
                                   Names{word(), word()}};
    Attrs result;
    while (random() % 3 != 0) result.set(word(), values[random() % values.size()]);
    return result;
  };
  Program program;
  program.attrs = attrs();
  for (const std::string& name : words) {
    Type type{static_cast<VarKind>(random() % 4), static_cast<DType>(random() % 4)};
    for (auto axes = random() % 9; axes > 0; --axes) type.shape.push_back(random() % 5 - 2);
    program.add_var({name, static_cast<Role>(random() % 4), type, attrs()});
  }
  for (int op = 0; op < 8; ++op) {
    program.block(word()).ops.push_back(
        {word(), Names(random() % 3, word()), Names(random() % 3, word()), attrs()});
  }
  return program;
}

TEST(ProgramForms, BothGiveBackAnyProgram) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    const Program program = awkward_program(seed);
    const std::string text = to_text(program);
    ASSERT_EQ(parse_program(text), program) << text;
    ASSERT_EQ(parse_program(to_binary(program)), program) << text;
    ASSERT_EQ(to_text(parse_program(to_binary(program))), text);
  }
}

TEST(ProgramForms, ANewerFormatIsRefusedWhateverFollows) {
  const std::string start = to_binary({}).substr(0, 10);  // the magic, and the format's tag
  const char* const refusal = "has format 2, but this version of Cleave reads up to 1: upgrade";

  EXPECT_THAT(parse_error("cleave 2\n???"), HasSubstr(refusal));
  EXPECT_THAT(parse_error(start + "\x02???"), HasSubstr(refusal));
  EXPECT_THAT(parse_error("cleave 0"), HasSubstr("there is no program format 0"));
}

TEST(ProgramForms, EveryCutOfTheBinaryFormIsRefused) {
  const std::string bytes = to_binary(parse_text(kText));
  for (size_t size = 9; size < bytes.size(); ++size) {
    EXPECT_EQ(parse_error(bytes.substr(0, size)), "the program is damaged or cut short") << size;
  }
}

TEST(ProgramForms, LimitsAreEnforced) {
  const std::string empty = to_binary({});
  Program crowded;
  for (size_t i = 0; i < kMaxAttributes; ++i) crowded.attrs.set(std::to_string(i), true);
  EXPECT_EQ(parse_program(to_text(crowded)), crowded);
  crowded.attrs.set("one more", true);

  EXPECT_THAT(parse_error(to_text(crowded)), HasSubstr("at most 256 attributes"));
  EXPECT_THAT(parse_error(to_binary(crowded)), HasSubstr("at most 256 attributes"));
  const std::string_view empty_block("\x62\x00", 2);
  EXPECT_EQ(parse_error(empty + repeated(empty_block, kMaxProgramParts + 1)),
            "a program can have at most 16777216 parts");
  const std::string_view four_deep("\x62\x06\x52\x04\x52\x02\x52\x00", 8);
  EXPECT_EQ(parse_error(empty + std::string(four_deep)), "the program is damaged or cut short");
}

using ProgramFile = InFolder;

TEST_F(ProgramFile, TheNameChoosesTheFormOnlyWhenSaving) {
  const Program program = parse_text(kText);
  save_program(program, folder / "model.txt");
  save_program(program, folder / "model.cleave");
  std::filesystem::copy(folder / "model.cleave", folder / "binary.txt");

  EXPECT_EQ(content_of(folder / "model.txt"), kText);
  EXPECT_EQ(content_of(folder / "model.cleave"), to_binary(program));
  EXPECT_EQ(load_program(folder / "model.txt"), program);
  EXPECT_EQ(load_program(folder / "binary.txt"), program);
}

TEST_F(ProgramFile, ErrorsNameTheFile) {
  const auto load_error = [&](const char* name) {
    return error_of([&] { load_program(folder / name); });
  };
  write_to(folder / "bad", "cleave 1\n?");
  write_to(folder / "huge", "");
  std::filesystem::resize_file(folder / "huge", kMaxProgramBytes + 1);

  EXPECT_THAT(load_error("bad"), HasSubstr("/bad: line 2, column 1"));
  EXPECT_THAT(load_error("huge"), HasSubstr("/huge has 1073741825 bytes, over the limit"));
  EXPECT_THAT(load_error("none"), HasSubstr("/none: No such file or directory"));
  EXPECT_THAT(load_error("."), HasSubstr("is not a file"));
}

TEST(Program, NamesAreUniqueAndClonesMustAgree) {
  Program program = program_of("input x: byte[]\ninput x_1: byte[]\ntemporary unused: byte[]");
  const Var other = program_of("input x: int64[]").var("x");

  EXPECT_EQ(program.unique_name("x"), "x_2");
  EXPECT_EQ(error_of([&] { program.clone_variable(other); }), "the name 'x' is already taken");
  program.clone_variable(other, "y");
  program.clone_variable(other, "y");
  program.drop_unused_temporaries();
  EXPECT_EQ(program, program_of("input x: byte[]\ninput x_1: byte[]\ninput y: int64[]"));
}

}  // namespace
}  // namespace cleave
