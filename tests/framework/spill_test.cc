#include "framework/tables/spill.h"

#include <map>
#include <numeric>
#include <random>
#include <set>

#include "framework/base/thread_pool.h"
#include "framework/tables/snapshot.h"
#include "framework/tables/table.h"
#include "tests/framework/support.h"

namespace cleave {
namespace {

constexpr int64_t kLimit = 256 << 10;

Table table_with(const std::string& attrs, int64_t width, const TableStorage& storage) {
  const Program program = program_of(fmt::format(
      R"(parameter t: table float32[?, {}] {{init = "normal", init_args = [0.0, 1.0], {}}})", width,
      attrs));
  return Table(std::array{&program.var("t")}, 0, storage);
}

std::map<int64_t, std::vector<float>> contents_of(Table& table) {
  std::map<int64_t, std::vector<float>> rows;
  TableSnapshot(table, TableSnapshot::Kind::kAside).read([&](const RowBatch& batch) {
    for (const float* row = batch.columns[0].data(); const int64_t id : batch.ids) {
      rows[id].assign(row, row + table.width(0));
      row += table.width(0);
    }
  });
  EXPECT_EQ(std::ssize(rows), table.size());
  return rows;
}

// Low ids are far commoner than high ones.
Ints skewed_ids(std::mt19937& random, int draws, double most) {
  std::set<int64_t> ids;
  for (int i = 0; i < draws; ++i)
    ids.insert(std::pow(most, std::uniform_real_distribution()(random)));
  return {ids.begin(), ids.end()};
}

void count_up(Table& table, const Ints& ids) {
  table.update(ids, [](const Table::Part& part) {
    for (float* row : part.rows) ++*row;
  });
}

class Spilling : public testing::TestWithParam<const char*> {};

TEST_P(Spilling, ATableOnDiskAndOnThreadsEqualsOneInMemoryOnOneThread) {
  constexpr int64_t kWidth = 64;
  Spill spill(testing::TempDir(), kLimit + (GetParam()[0] == 'a' ? 2 << 20 : 0));
  ThreadPool pool(3);
  Table plain = table_with(GetParam(), kWidth, {});
  Table striped = table_with(GetParam(), kWidth, {.threads = 3});
  Table spilled = table_with(GetParam(), kWidth, {.threads = 3, .spill = &spill});
  std::mt19937 random(1);
  for (int step = 0; step < 60; ++step) {
    const Ints ids = skewed_ids(random, step % 10 == 0 ? 1500 : 500, 30'000);
    std::vector<float> expected(ids.size() * kWidth);
    std::vector<float> got(expected.size());
    plain.read(ids, 0, Table::Missing::kInitialValue, expected);
    count_up(plain, ids);
    const ThreadPool::Use use(&pool);
    for (Table* table : {&striped, &spilled}) {
      table->read_for_update(ids, 0, got);
      ASSERT_TRUE(got == expected) << "step " << step;
      count_up(*table, ids);
    }
  }

  EXPECT_EQ(spill.failure(), "");
  EXPECT_LE(spilled.bytes(), spill.limit());
  EXPECT_GT(plain.bytes(), spill.limit());
  EXPECT_TRUE(contents_of(striped) == contents_of(plain));
  EXPECT_TRUE(contents_of(spilled) == contents_of(plain));
}

INSTANTIATE_TEST_SUITE_P(Limits, Spilling,
                         testing::Values("", "expire_after = 20", "max_rows = 2500",
                                         "admit_after = 2, max_rows = 4100, expire_after = 40"));

TEST(Spill, BucketsSplitAndAreWrittenAnewWithNoRowLost) {
  Spill spill(testing::TempDir(), kLimit);
  Table table = table_with("", 1, {.spill = &spill});
  Table other = table_with("", 2000, {.spill = &spill});  // whose rows take several blocks each
  Ints ids(1000);
  std::vector<float> values(ids.size());
  for (int pass = 0; pass < 3; ++pass) {
    for (int64_t first = 0; first < 40'000; first += std::ssize(ids)) {
      std::iota(ids.begin(), ids.end(), first);
      std::iota(values.begin(), values.end(), static_cast<float>(first));
      pass == 0 ? table.write(ids, 0, values) : count_up(table, ids);
      count_up(other, {first});
    }
  }

  EXPECT_LE(table.bytes() + other.bytes(), kLimit);
  EXPECT_EQ(other.size(), 40);
  const auto rows = contents_of(table);
  EXPECT_EQ(rows.size(), 40'000);
  EXPECT_TRUE(
      std::ranges::all_of(rows, [](const auto& row) { return row.second[0] == row.first + 2; }));
}

TEST(Spill, ALimitThatTheIndexAlonePassesIsNamedAndNoRowIsLost) {
  Spill spill(testing::TempDir(), 20'000);
  Table table = table_with("", 1, {.spill = &spill});
  Ints ids(100);
  int64_t made = 0;
  for (; spill.failure().empty() && made < 100'000; made += std::ssize(ids)) {
    std::iota(ids.begin(), ids.end(), made);
    count_up(table, ids);
  }

  EXPECT_THAT(spill.failure(), testing::HasSubstr("with all rows on disk"));
  EXPECT_EQ(std::ssize(contents_of(table)), made);
}

}  // namespace
}  // namespace cleave
