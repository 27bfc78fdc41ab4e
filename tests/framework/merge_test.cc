#include "framework/runtime/merge.h"

#include <map>
#include <random>

#include "framework/base/thread_pool.h"
#include "tests/framework/support.h"

namespace cleave {
namespace {

using RowsById = std::map<int64_t, std::vector<float>>;

RowsById rows_by_id(const Value& value) {
  RowsById rows;
  for (int64_t i = 0; i < value.data.rows(); ++i) {
    const auto row =
        value.data.read<float>().subspan(i * value.data.row_size(), value.data.row_size());
    rows[value.index.defined() ? value.index.read<int64_t>()[i] : i].assign(row.begin(), row.end());
  }
  return rows;
}

Value random_gradient(std::mt19937& random, bool sparse) {
  Ints ids;
  for (int64_t id = 0; id < 900; ++id) {
    if (!sparse || random() % 3 == 0) ids.push_back(id);
  }
  Tensor rows;
  for (float& value : rows.reset<float>({std::ssize(ids), 5}))
    value = std::normal_distribution<float>()(random);
  return sparse ? Value::sparse(Tensor::of<int64_t>({std::ssize(ids)}, ids), rows) : Value(rows);
}

class Merging : public testing::TestWithParam<std::tuple<bool, bool>> {};

TEST_P(Merging, GivesTheMeanAndTheSameBitsWhateverWasMergedAheadOnAnyThreads) {
  const auto [sparse, weighted] = GetParam();
  std::mt19937 random(1);
  ThreadPool pool(3);
  for (const size_t trainers : {2, 3, 7, 12}) {
    std::vector<Value> gradients(trainers);
    std::vector<const Value*> terms(trainers);
    std::vector<float> weights(trainers);
    std::map<int64_t, std::array<double, 5>> exact;
    for (size_t i = 0; i < trainers; ++i) {
      if (i == 6) continue;  // it sits the step out
      terms[i] = &(gradients[i] = random_gradient(random, sparse));
      weights[i] = i == 4 ? 0 : static_cast<float>(1 + (random() % 100));
      for (const auto& [id, row] : rows_by_id(gradients[i])) {
        for (size_t at = 0; at < row.size(); ++at)
          exact[id][at] += row[at] * (weighted ? weights[i] : 1.0);
      }
    }
    const auto merge = [&, weighted = weighted](size_t first, size_t count) {
      Value merged;
      Merger().merge(std::span(terms).subspan(first, count),
                     weighted ? std::span(weights).subspan(first, count) : std::span<float>(),
                     merged);
      return merged;
    };
    const RowsById whole = rows_by_id(merge(0, trainers));
    ASSERT_EQ(whole.size(), exact.size());
    for (const auto& [id, row] : whole) {
      ASSERT_NEAR(row[4], exact[id][4] / (weighted ? Merger::sum_of(weights) : 1), 1e-5);
    }

    const ThreadPool::Use use(&pool);
    for (const auto& [first, count] : {std::pair<size_t, size_t>(0, 2), {4, 2}, {8, 4}}) {
      if (first + count > trainers) continue;
      gradients[first] = merge(first, count);
      weights[first] = Merger::sum_of(std::span(weights).subspan(first, count));
      for (size_t i = first + 1; i < first + count; ++i) terms[i] = nullptr, weights[i] = 0;
      EXPECT_TRUE(rows_by_id(merge(0, trainers)) == whole)
          << trainers << " trainers, from " << first;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Kinds, Merging, testing::Combine(testing::Bool(), testing::Bool()));

}  // namespace
}  // namespace cleave
