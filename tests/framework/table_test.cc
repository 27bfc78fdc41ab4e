#include "framework/tables/table.h"

#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "framework/runtime/scope.h"
#include "framework/tables/admission.h"
#include "framework/tables/id_index.h"
#include "framework/tables/initializer.h"
#include "framework/tables/row_index.h"
#include "framework/tables/sharding.h"
#include "tests/framework/support.h"

namespace cleave {
namespace {

using testing::ElementsAre;
using Floats = std::vector<float>;
using Missing = Table::Missing;

// Rows start as {10, 10}, with a slot of {0.5}.
Table make_table(const std::string& attrs = "") {
  const Program program = program_of(
      R"(parameter t: table float32[?, 2] {init = "constant", init_args = [10.0], )" + attrs +
      "}\n" + R"(state t.sum: table float32[?, 1] {init = "constant", init_args = [0.5]})");
  return Table(std::array{&program.var("t"), &program.var("t.sum")}, 0);
}

// One step that adds 1 to the first element of each id's row.
void step(Table& table, const Ints& ids) {
  table.update(ids, [](const Table::Part& part) {
    for (float* row : part.rows) ++*row;
  });
}

Floats read(const Table& table, const Ints& ids, Missing missing = Missing::kZeros,
            int column = 0) {
  Floats out(ids.size() * table.width(column));
  table.read(ids, column, missing, out);
  return out;
}

Ints ids_in_shard_zero(size_t count) {
  Ints ids;
  for (int64_t id = 0; ids.size() < count; ++id) {
    if (shard_of(id) == 0) ids.push_back(id);
  }
  return ids;
}

TEST(Table, ReadingMakesNoRow) {
  Table table = make_table();
  step(table, {5});

  EXPECT_THAT(read(table, {9, 5, 9}), ElementsAre(0, 0, 11, 10, 0, 0));
  EXPECT_THAT(read(table, {9, 5}, Missing::kInitialValue), ElementsAre(10, 10, 11, 10));
  EXPECT_THAT(read(table, {9, 5}, Missing::kZeros, 1), ElementsAre(0, 0.5));
  EXPECT_EQ(table.size(), 1);
}

TEST(Table, NoIdIsReservedAndRepeatsShareARow) {
  Table table = make_table();
  const Ints ids{0, -1, INT64_MIN, INT64_MAX, 5, (int64_t{1} << 32) + 5, 0};

  table.write(ids, 1, Floats{1, 2, 3, 4, 5, 6, 7});

  EXPECT_THAT(read(table, ids, Missing::kZeros, 1), ElementsAre(7, 2, 3, 4, 5, 6, 7));
  EXPECT_EQ(table.size(), 6);
  table.clear();
  EXPECT_THAT(read(table, {0}), ElementsAre(0, 0));
}

TEST(Table, ReadingForAnUpdateChangesNoResult) {
  for (const char* attrs : {"", "admit_after = 2", "expire_after = 2", "max_rows = 5"}) {
    Table plain = make_table(attrs);
    Table table = make_table(attrs);
    std::mt19937 random(1);
    Ints all(12);
    std::iota(all.begin(), all.end(), 0);
    Ints ids{0, 1, 2};
    Floats out(2 * ids.size());
    for (int turn = 0; turn < 3000; ++turn) {
      if (random() % 3 == 0) std::ranges::sample(all, ids.begin(), std::ssize(ids), random);
      const auto action = random() % 8;
      for (Table* each : {&plain, &table}) {
        if (action < 2) step(*each, ids);
        if (action == 2) each->write(ids, 1, Floats{1, 2, 3});
        if (action == 3)
          each->restore(ids, Ints{0, 1, 2}, {}, [](const Table::Part& part) {
            for (float* row : part.rows) row[0] = row[1] = 3;
          });
        if (action == 4 && turn % 5 == 0) each->clear();
      }
      if (action > 4) {
        table.read_for_update(ids, 0, out);
        ASSERT_EQ(out, read(plain, ids, Missing::kInitialValue));
      }
      ASSERT_EQ(read(table, all), read(plain, all)) << attrs << ", turn " << turn;
    }
  }
}

TEST(Table, RowsStayInPlaceAsItGrows) {
  Table table = make_table();
  Ints ids(200'000);
  std::iota(ids.begin(), ids.end(), -7);
  std::vector<float*> first;
  std::vector<float*> again;

  for (auto* rows : {&first, &again}) {
    table.update(
        ids, [&](const Table::Part& part) { rows->assign(part.rows.begin(), part.rows.end()); });
  }

  EXPECT_TRUE(first == again);
  EXPECT_EQ(table.size(), 200'000);
  EXPECT_GT(table.bytes(), 200'000 * (12 + 12));  // a row, and an entry of the index
}

TEST(Table, AnIdGetsItsRowAtTheKthStepThatHoldsIt) {
  Table table = make_table("admit_after = 3");
  step(table, {1, 2});
  step(table, {});
  step(table, {1});
  EXPECT_EQ(table.size(), 0);

  step(table, {2, 1});

  EXPECT_THAT(read(table, {1, 2}), ElementsAre(11, 10, 0, 0));
}

TEST(Table, AdmissionForgetsTheIdOfAShardThatWasSeenLongestAgo) {
  Table table = make_table("admit_after = 2");
  const Ints ids = ids_in_shard_zero(Admission::kIdsPerShard + 1);
  step(table, Ints(ids.rbegin(), ids.rend()));  // within a step, the lowest id counts as oldest
  EXPECT_EQ(table.admission().size(), Admission::kIdsPerShard);

  step(table, {ids[1]});
  step(table, {ids[0]});

  EXPECT_THAT(read(table, {ids[0], ids[1]}), ElementsAre(0, 0, 11, 10));
}

TEST(Table, ARowExpiresWhenItsLastUpdateIsOverNStepsAgo) {
  Table table = make_table("expire_after = 2");
  step(table, {1, 2});
  step(table, {});
  step(table, {});
  EXPECT_THAT(read(table, {1}), ElementsAre(11, 10));

  step(table, {2});  // it updates the row that it read
  EXPECT_THAT(read(table, {1, 2}), ElementsAre(0, 0, 12, 10));
  EXPECT_EQ(table.size(), 1);

  step(table, {1});
  EXPECT_THAT(read(table, {1}), ElementsAre(11, 10));
}

TEST(Table, ExpiredRowsGiveTheirMemoryToNewOnes) {
  Table table = make_table("expire_after = 9");
  Ints ids(100);
  for (int64_t first = 0; first < 200'000; first += 100) {
    std::iota(ids.begin(), ids.end(), first);
    step(table, ids);
  }

  EXPECT_EQ(table.size(), 1000);
  EXPECT_LT(table.bytes(), 1000 * 100);
}

TEST(Table, AdmissionAndExpiryFollowAPlainModel) {
  struct Entry {
    int seen = 0;
    int updated = -100;
    float value = 0;
  };
  std::map<int64_t, Entry> model;
  Table table = make_table("admit_after = 2, expire_after = 5");
  std::mt19937 random(1);
  for (int now = 0; now < 500; ++now) {
    std::set<int64_t> ids;
    for (auto count = random() % 30; count > 0; --count) ids.insert(random() % 100);
    step(table, Ints(ids.begin(), ids.end()));
    for (const int64_t id : ids) {
      Entry& entry = model[id];
      if (now - entry.updated <= 5) {
        entry = {0, now + 1, entry.value + 1};
      } else if (++entry.seen == 2) {
        entry = {0, now + 1, 11};
      }
    }
    int64_t live = 0;
    for (const auto& [id, entry] : model) {
      const bool present = now + 1 - entry.updated <= 5;
      live += present ? 1 : 0;
      ASSERT_EQ(read(table, {id})[0], present ? entry.value : 0) << "step " << now << ", id " << id;
    }
    ASSERT_EQ(table.size(), live);
  }
}

TEST(RowIndex, FindsWhatWasInsertedAndNotErasedWhileItGrows) {
  constexpr RowIndex::Row kCount = 1'500'000;  // past the size at which growth slows
  const auto id_of = [](RowIndex::Row row) { return int64_t{row} << 20U; };
  RowIndex index;
  for (RowIndex::Row row = 1; row <= kCount; ++row) {
    index.insert(id_of(row), row);
    if (row % 6 == 0) index.erase(id_of(row / 2));
  }

  int wrong = 0;
  for (RowIndex::Row row = 1; row <= kCount; ++row) {
    const bool erased = row % 3 == 0 && row <= kCount / 2;
    wrong += index.find(id_of(row)) == (erased ? RowIndex::kNone : row) ? 0 : 1;
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_EQ(index.size(), kCount - (kCount / 6));
}

TEST(IdIndex, NumbersIdsInOrderOfFirstAppearanceBeyondTheExpectedCount) {
  std::mt19937_64 random(2);
  Ints ids{0, INT64_MIN, -1, 0};
  for (int i = 0; i < 5000; ++i) ids.push_back(static_cast<int64_t>((random() % 2000) << 50U));
  std::map<int64_t, int64_t> seen;
  Ints expected;
  for (const int64_t id : ids) expected.push_back(seen.emplace(id, seen.size()).first->second);
  IdIndex index;
  index.insert(77);
  index.reset(4);

  Ints numbers(ids.size());
  index.insert(ids, numbers);

  EXPECT_EQ(numbers, expected);
  EXPECT_EQ(index.size(), seen.size());
  EXPECT_EQ(index.ids()[1], INT64_MIN);
}

TEST(RepeatFinder, FindsARepeatOfAnyOneId) {
  std::mt19937_64 random(1);
  Ints ids(1000);
  std::ranges::generate(ids, random);
  RepeatFinder finder;
  EXPECT_EQ(finder.find({}), std::nullopt);
  EXPECT_EQ(finder.find(ids), std::nullopt);

  for (size_t place = 0; place < ids.size(); ++place) {
    // Side by side, both can lose their slot to a later id.
    for (const size_t other : {place + 1, ids.size()}) {
      Ints repeated = ids;
      repeated.insert(repeated.begin() + static_cast<int64_t>(other), ids[place]);
      ASSERT_EQ(finder.find(repeated), ids[place]);
    }
  }
  EXPECT_EQ(finder.find(ids), std::nullopt);
}

TEST(Sharding, ConsecutiveIdsSpreadEvenly) {
  std::array<int, 3> counts{};
  for (int64_t id = -15'000; id < 15'000; ++id) ++counts.at(owner_of(id, 3));

  for (const int count : counts) EXPECT_NEAR(count, 10'000, 300);
}

Floats initial(const std::string& declaration, uint64_t seed = 7) {
  const Tensor tensor = initial_value(program_of("parameter " + declaration).vars()[0], seed);
  return {tensor.read<float>().begin(), tensor.read<float>().end()};
}

// The Kolmogorov-Smirnov statistic, which true draws keep under 1.95 in 999 of 1000 samples.
template <typename Cdf>
double distance(Floats values, Cdf cdf) {
  std::ranges::sort(values);
  const auto count = static_cast<double>(values.size());
  double most = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    most = std::max(most, std::abs(cdf(values[i]) - (static_cast<double>(i) / count)));
  }
  return most * std::sqrt(count);
}

TEST(InitialValues, HaveTheirDistribution) {
  const auto normal = [](double x) { return std::erfc((1 - x) / (2 * std::sqrt(2))) / 2; };
  const std::string attrs = R"({init = "normal", init_args = [1.0, 2.0]})";
  const InitialValues rows(program_of("parameter t: table float32[?, 5] " + attrs).vars()[0], 7);
  Floats table(100'000);
  for (int id = 0; id < 20'000; ++id)
    rows.fill_rows(std::array{InitialValues::Row{id, &table[id * 5]}}, 0, 5);

  EXPECT_LT(distance(table, normal), 1.95);
  EXPECT_LT(distance(initial("w: float32[100000] " + attrs), normal), 1.95);
  EXPECT_LT(distance(initial(R"(w: float32[100000] {init = "uniform", init_args = [-1.0, 3.0]})"),
                     [](double x) { return (x + 1) / 4; }),
            1.95);
}

TEST(InitialValues, DependOnSeedNameAndPlaceInTheWholeOnly) {
  const std::string normal = R"({init = "normal", init_args = [0.0, 1.0])";
  const Floats whole = initial("w: float32[9, 3] " + normal + "}");

  EXPECT_EQ(initial("part: float32[4, 3] " + normal + R"(, slice_of = "w", first_row = 3})"),
            Floats(whole.begin() + 9, whole.begin() + 21));
  EXPECT_NE(initial("v: float32[9, 3] " + normal + "}"), whole);
  EXPECT_NE(initial("w: float32[9, 3] " + normal + "}", 8), whole);
  EXPECT_THAT(initial(R"(part: float32[2] {init = "values", init_args = [1.0, 2, 3],)"
                      R"( slice_of = "w", first_row = 1})"),
              ElementsAre(2, 3));
}

}  // namespace
}  // namespace cleave
