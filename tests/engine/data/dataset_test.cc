#include "engine/data/dataset.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "formats/arrow.h"

namespace cleave::data {
namespace {

constexpr int64_t kRows = 40'000;  // several parcels

// The columns n, which counts up, and label, in batches of 10,000 rows.
class Counting final : public ArrowStream {
 public:
  std::optional<ArrowBatch> next() override {
    if (first_ == kRows) return std::nullopt;
    auto held = std::make_shared<Held>(std::exchange(first_, first_ + kBatchRows));
    return ArrowBatch{&held->schema, &held->array, held};
  }

 private:
  static constexpr int64_t kBatchRows = 10'000;

  struct Held {
    explicit Held(int64_t first) {
      std::iota(numbers.begin(), numbers.end(), first);
      for (size_t i = 0; i < labels.size(); ++i) labels[i] = static_cast<int8_t>(i % 2);
    }

    std::array<int64_t, kBatchRows> numbers{};
    std::array<int8_t, kBatchRows> labels{};
    std::array<const void*, 4> buffers{nullptr, numbers.data(), nullptr, labels.data()};
    ArrowSchema number_field{.format = "l", .name = "n"};
    ArrowSchema label_field{.format = "c", .name = "label"};
    std::array<ArrowSchema*, 2> fields{&number_field, &label_field};
    ArrowSchema schema{.format = "+s", .n_children = 2, .children = fields.data()};
    ArrowArray number_array{.length = kBatchRows, .n_buffers = 2, .buffers = buffers.data()};
    ArrowArray label_array{.length = kBatchRows, .n_buffers = 2, .buffers = &buffers[2]};
    std::array<ArrowArray*, 2> arrays{&number_array, &label_array};
    ArrowArray array{.length = kBatchRows, .n_children = 2, .children = arrays.data()};
  };

  int64_t first_ = 0;
};

Source table() {
  return {.name = "the table",
          .open_table = [](const Names&, const Opening&) { return std::make_unique<Counting>(); },
          .table_columns = {"n", "label"}};
}

Source text() {
  std::string lines = "n,label\n";
  for (int64_t n = 0; n < kRows; ++n) lines += fmt::format("{},{}\n", n, n % 2);
  return text_source("the text", lines);
}

Dataset dataset_of(const Source& source) {
  const Schema schema = infer_schema({source}, {.numeric = {"n"}, .scaling = "none"});
  return {{source}, schema, schema.inputs(), {.batch_size = 333, .shuffle_buffer = 5000}};
}

std::vector<float> numbers_of(Dataset& dataset, const Pass& pass) {
  std::vector<float> numbers;
  dataset.start(pass);
  while (const std::optional<Feed> batch = dataset.next()) {
    std::ranges::copy(batch->at("dense").data.read<float>(), std::back_inserter(numbers));
  }
  return numbers;
}

TEST(Dataset, GivesEachSampleOnceAndInOneOrderFromTextAndFromArrow) {
  Dataset from_text = dataset_of(text());
  Dataset from_table = dataset_of(table());

  std::vector<float> all;
  for (const int rank : {0, 1}) {
    const std::vector<float> share = numbers_of(from_text, {.rank = rank, .world_size = 2});
    EXPECT_EQ(numbers_of(from_table, {.rank = rank, .world_size = 2}), share);
    all.insert(all.end(), share.begin(), share.end());
  }

  std::vector<float> expected(kRows);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_NE(all, expected);
  std::ranges::sort(all);
  EXPECT_EQ(all, expected);
}

TEST(Dataset, CanAbandonAPassWhileItsThreadsAreAtWork) {
  for (const Source& source : {text(), table()}) {
    Dataset dataset = dataset_of(source);
    const std::vector<float> whole = numbers_of(dataset, {});
    for (int attempt = 0; attempt < 3; ++attempt) {
      dataset.start({});
      const Feed first = dataset.next().value_or(Feed());
      EXPECT_EQ(first.at("dense").data.read<float>()[0], whole[0]);
    }
  }
}

}  // namespace
}  // namespace cleave::data
