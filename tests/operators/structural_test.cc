#include <cmath>
#include <limits>
#include <map>
#include <random>

#include "framework/tables/sharding.h"
#include "tests/operators/text_run.h"

namespace cleave {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(Sum, AddsSparseRowsIntoADenseWhole) {
  TextRun run("input a: sparse float32[3, 2]\ninput b: float32[3, 2]",
              "c: float32[3, 2] = sum(a, b)");

  run({{"a", sparse_rows({2, 0}, 2, {1, 2, 3, 4})}, {"b", float_rows(2, {1, 1, 1, 1, 1, 1})}});
  EXPECT_THAT(run.floats("c"), ElementsAre(4, 5, 1, 1, 2, 3));

  EXPECT_THAT(refusal([&] { run({{"a", sparse_rows({3}, 2, {1, 2})}}); }), HasSubstr("id 3"));
}

TEST(Sum, RefusesValuesThatDifferInLength) {
  TextRun plain("input a: float32[?, 1]\ninput b: float32[?, 1]", "c: float32[?, 1] = sum(a, b)");
  EXPECT_THAT(refusal([&] { plain({{"a", float_rows(1, {1})}, {"b", float_rows(1, {1, 2})}}); }),
              HasSubstr("cannot add [1, 1] and [2, 1]"));

  TextRun lists("input a: ragged int64[batch, ?]\ninput b: ragged int64[batch, ?]",
                "c: ragged int64[batch, ?] = sum(a, b)");
  const Value one = Value::ragged(id_list({1, 2}), id_list({0, 0, 2}));
  const Value other = Value::ragged(id_list({1, 2}), id_list({0, 1, 2}));
  lists({{"a", one}, {"b", one}});
  EXPECT_THAT(lists.ints("c"), ElementsAre(2, 4));
  EXPECT_THAT(lists.index("c"), ElementsAre(0, 0, 2));
  EXPECT_THAT(refusal([&] { lists({{"b", other}}); }), HasSubstr("different lengths"));
}

TextRun merge_of_three(const std::string& type) {
  return {"input n0: float32[]\ninput n1: float32[]\ninput n2: float32[]\ninput g0: " + type +
              "\ninput g1: " + type + "\ninput g2: " + type,
          "n: float32[], s: float32[3] = shares(n0, n1, n2)\ng: " + type +
              " = merge(s, g0, g1, g2) {weighted = true}"};
}

TEST(Merge, WeighsThoseWhoSentByTheirShare) {
  TextRun run = merge_of_three("float32[1, 2]");

  run({{"n0", Tensor::scalar(3.0F)},
       {"g0", float_rows(2, {4, 8})},
       {"n2", Tensor::scalar(1.0F)},
       {"g2", float_rows(2, {20, -4})}});

  EXPECT_THAT(run.floats("n"), ElementsAre(4));
  EXPECT_THAT(run.floats("g"), ElementsAre(8, 5));
}

TEST(Merge, KeepsARowWhoseShareIsZeroAndAddsRepeats) {
  TextRun run = merge_of_three("sparse float32[?, 1]");

  run({{"n0", Tensor::scalar(1.0F)},
       {"g0", sparse_rows({-7, 5, -7}, 1, {2, 4, 6})},
       {"n1", Tensor::scalar(0.0F)},
       {"g1", sparse_rows({9}, 1, {100})},
       {"n2", Tensor::scalar(1.0F)},
       {"g2", sparse_rows({5}, 1, {10})}});

  EXPECT_THAT(run.index("g"), ElementsAre(-7, 5, 9));
  EXPECT_THAT(run.floats("g"), ElementsAre(4, 7, 0));
}

TEST(Merge, RefusesAStepWithNoGradient) {
  TextRun run = merge_of_three("float32[1, 2]");
  EXPECT_THAT(refusal([&] { run({}); }), HasSubstr("no input has a value"));
  EXPECT_THAT(run.floats("s"), ElementsAre(0, 0, 0));
}

TEST(Merge, UnitesRowsOfAnyWidthAsAMapWouldAndThenAllocatesNothing) {
  std::mt19937 random(1);
  for (const int64_t width : {1, 3, 8, 15, 16, 21}) {
    TextRun run = merge_of_three(fmt::format("sparse float32[?, {}]", width));
    std::map<int64_t, std::vector<float>> expected;
    Feed feed;
    for (int trainer = 0; trainer < 3; ++trainer) {
      Ints ids;
      std::vector<float> rows;
      for (int64_t id = -200; id < 200; id += 1 + static_cast<int64_t>(random() % 3)) {
        ids.push_back(id);
        expected[id].resize(width);
        for (float& total : expected[id]) {
          total += (trainer == 2 ? 0.5F : 0.25F) * rows.emplace_back(random() % 1000);
        }
      }
      feed[fmt::format("n{}", trainer)] = Tensor::scalar(trainer == 2 ? 2.0F : 1.0F);
      feed[fmt::format("g{}", trainer)] = sparse_rows(ids, width, rows);
    }
    run(feed);
    const int64_t allocations = Buffer::system_allocations();
    run(feed);

    EXPECT_EQ(Buffer::system_allocations(), allocations);
    std::vector<float> rows;
    for (const int64_t id : run.index("g")) {
      rows.insert(rows.end(), expected.at(id).begin(), expected.at(id).end());
    }
    EXPECT_EQ(run.index("g").size(), expected.size());
    EXPECT_EQ(run.floats("g"), rows);
  }
}

TEST(Deduplicate, NumbersIdsAcrossInputsAndSetsPaddingAside) {
  TextRun run("input a: int64[batch]\ninput b: ragged int64[batch, ?]",
              "ids: int64[?], p: int64[batch], q: ragged int64[batch, ?] = deduplicate(a, b) "
              "{num_rows = 10, padding_id = -1, table = \"emb\"}");

  run({{"a", id_list({9, -1})}, {"b", Value::ragged(id_list({2, 9, 0, 2}), id_list({0, 4, 4}))}});
  EXPECT_THAT(run.ints("ids"), ElementsAre(9, 2, 0));
  EXPECT_THAT(run.ints("p"), ElementsAre(0, -1));
  EXPECT_THAT(run.ints("q"), ElementsAre(1, 0, 2, 1));
  EXPECT_THAT(run.index("q"), ElementsAre(0, 4, 4));

  EXPECT_THAT(refusal([&] { run({{"a", id_list({1, 10})}}); }),
              HasSubstr("the id 10 is outside 'emb', which has 10 rows"));

  run({{"a", id_list({})}, {"b", Value::ragged(id_list({}), id_list({0}))}});
  EXPECT_THAT(run.ints("ids"), IsEmpty());
}

TEST(SplitIds, SendsEachRowToItsOwnerAndMergeIdsBringsItBack) {
  Ints ids{std::numeric_limits<int64_t>::min(), std::numeric_limits<int64_t>::max()};
  for (int64_t id = -50; id < 50; ++id) ids.push_back(id);
  std::vector<float> rows(ids.size() * 3);
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = static_cast<float>(i);
  TextRun split("input ids: int64[?]\ninput rows: float32[?, 3]",
                "i0: int64[?], i1: int64[?] = split_ids(ids) {parts = 2}\n"
                "g: sparse float32[?, 3] = as_sparse(ids, rows) {shape = [-2, 3]}\n"
                "g0: sparse float32[?, 3], g1: sparse float32[?, 3] = split_ids(g) {parts = 2}");
  TextRun merge("input ids: int64[?]\ninput r0: float32[?, 3]\ninput r1: float32[?, 3]",
                "rows: float32[?, 3] = merge_ids(ids, r0, r1)");

  split({{"ids", id_list(ids)}, {"rows", float_rows(3, rows)}});
  merge({{"ids", id_list(ids)}, {"r0", split.at("g0").data}, {"r1", split.at("g1").data}});

  Ints second = ids;
  std::erase_if(second, [](int64_t id) { return owner_of(id, 2) != 1; });
  EXPECT_EQ(split.ints("i1"), second);
  EXPECT_EQ(split.index("g1"), second);
  EXPECT_EQ(merge.floats("rows"), rows);
  EXPECT_THAT(refusal([&] { merge({{"r1", float_rows(3, {1, 2, 3})}}); }),
              HasSubstr("but its rows are [1, 3]"));
  EXPECT_THAT(refusal([&] { split({{"ids", id_list({1})}}); }), HasSubstr("1 ids for 102 rows"));
}

TEST(Split, CountsASparseBlocksIdsFromItsFirstRow) {
  TextRun run("input g: sparse float32[5, 1]\ninput w: float32[3, 1]",
              "a: sparse float32[3, 1], b: sparse float32[2, 1] = split(g) {rows = [3, 2]}\n"
              "u: float32[1, 1], v: float32[2, 1] = split(w) {rows = [1, 2]}");

  run({{"g", sparse_rows({4, 2, 3}, 1, {40, 20, 30})}, {"w", float_rows(1, {1, 2, 3})}});

  EXPECT_THAT(run.index("a"), ElementsAre(2));
  EXPECT_THAT(run.index("b"), ElementsAre(1, 0));
  EXPECT_THAT(run.floats("b"), ElementsAre(40, 30));
  EXPECT_THAT(run.floats("v"), ElementsAre(2, 3));
  EXPECT_THAT(refusal([&] { run({{"g", sparse_rows({5}, 1, {1})}}); }), HasSubstr("id 5"));
}

TEST(CheckFinite, NamesTheVariableWhereverTheBadElementIs) {
  TextRun run("input a: float32[?, 1]", "check_finite(a)");
  for (size_t place = 0; place < 37; ++place) {
    std::vector<float> values(37, -std::numeric_limits<float>::max());
    EXPECT_TRUE(run({{"a", float_rows(1, values)}}));
    values[place] = place % 2 == 0 ? -NAN : -INFINITY;
    EXPECT_THROW(run({{"a", float_rows(1, values)}}), NotFinite);
  }
  EXPECT_EQ(refusal([&] { run({}); }), "'a' is not finite: it holds a NaN");
}

TEST(SkipIfZero, EndsAStepThatHasNoSamples) {
  TextRun run("input x: int64[batch]\nstate step: int64[] {init = \"constant\", init_args = [0.0]}",
              "n: float32[] = count(x)\nskip_if_zero(n)\nstep = increment(step)");

  EXPECT_TRUE(run({{"x", id_list({0, 0})}}));
  EXPECT_FALSE(run({{"x", id_list({})}}));

  EXPECT_THAT(run.ints("step"), ElementsAre(1));
}

TEST(StructuralShapeRules, RefuseWhatTheKernelsCouldNotRun) {
  const std::string inputs =
      "input ids: int64[?]\ninput x: float32[4, 2]\ninput per_sample: float32[batch, 2]\n"
      "input r: float32[?, 2]\ninput s: sparse float32[?, 2]\ninput two: float32[2]";
  const std::vector<std::pair<const char*, const char*>> cases{
      {"y: float32[?] = fill() {shape = [-2], value = 0.0}", "must be known"},
      {"y: float32[] = fill() {shape = [], value = 1e300}", "too large"},
      {"y: float32[] = count(x)", "no batch axis"},
      {"check_finite(ids)", "must be float32"},
      {"skip_if_zero(two)", "one float32 number"},
      {"y: float32[?, 2] = sum(r, s)", "one type"},
      {"y: float32[4, 2] = sum(x, two)", "one type"},
      {"y: float32[4, 2] = merge(two, x) {weighted = true}", "shares must be float32[1]"},
      {"y: float32[2] = merge(two) {weighted = true}", "nothing to merge"},
      {"y: float32[batch, 2] = merge(per_sample)", "known shape"},
      {"y: int64[?], p: float32[4, 2] = deduplicate(x) {table = \"t\"}", "int64"},
      {"y: sparse float32[?, 3] = as_sparse(ids, r) {shape = [-2, 3]}", "not rows of"},
      {"y: int64[?] = split_ids(ids) {parts = 9999999999}", "1 to 65536 parts"},
      {"y: float32[4, 2] = merge_ids(ids, x)", "float32[?, width]"},
      {"y: float32[3, 2] = split(x) {rows = [3]}", "leave out 1 rows"},
      {"y: float32[5, 2] = split(x) {rows = [5]}", "5 of the 4 rows"},
  };
  for (const auto& [op, complaint] : cases) {
    EXPECT_THAT(refusal([&] { TextRun(inputs, op); }), HasSubstr(complaint)) << op;
  }
}

}  // namespace
}  // namespace cleave
