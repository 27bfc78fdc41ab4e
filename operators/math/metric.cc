// AUC, as a histogram that adds up over batches and trainers. Other metrics are made of means.
#include "operators/math/metric.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <vector>

#include "framework/storage/id_index.h"
#include "operators/math/families.h"
#include "operators/math/operands.h"

namespace cleave::math {
namespace {

Type histogram_type() { return {.kind = VarKind::kSparseRows, .shape = {1U << kBinBits, 2}}; }

void auc_histogram(KernelContext& op) {
  struct Scratch {
    IdIndex index;
    std::vector<int64_t> bins;
    std::vector<int64_t> rows;
  };
  auto& [index, bins, rows] = op.scratch<Scratch>();
  for (int i = 1; i < op.inputs(); ++i) expect_like(op, i, op.input(0), shape_of(op, 0));
  const auto scores = op.input(0).data.read<float>();
  const float* labels = read(op, 1);
  const float* weights = op.inputs() == 3 ? read(op, 2) : nullptr;
  bins.resize(scores.size());
  rows.resize(scores.size());
  std::ranges::transform(scores, bins.begin(), bin_of);
  index.reset(std::ssize(bins));
  index.insert(bins, rows);
  float* counts = make_zeros(op, {}, {index.size(), 2});
  for (size_t i = 0; i < scores.size(); ++i) {
    if (is_bad_label(labels[i])) fail("a label must be from 0 to 1, got {}", labels[i]);
    count_sample(scores[i], labels[i], weights == nullptr ? 1 : weights[i], counts + (2 * rows[i]));
  }
  std::ranges::copy(index.ids(), op.output().index.reset<int64_t>({index.size()}).begin());
}

// (score, label, weight?) -> for each bin, the weight of its negatives and of its positives.
constexpr OpDef kAucHistogram{
    .name = "auc_histogram",
    .min_inputs = 2,
    .max_inputs = 3,
    .traits = kSumsBatch,
    .infer =
        [](ShapeContext& op) {
          for (int i = 1; i < op.inputs(); ++i) expect_type(op, i, float_input(op, 0));
          op.add_output(histogram_type());
        },
    .kernel = auc_histogram,
};

void auc(KernelContext& op) {
  const auto bins = op.input(0).index.read<int64_t>();
  const float* counts = read(op, 0);
  auto& order = op.scratch<std::vector<std::pair<int64_t, int64_t>>>();
  order.resize(bins.size());
  for (int64_t row = 0; row < std::ssize(bins); ++row) order[row] = {bins[row], row};
  std::ranges::sort(order);
  double negatives = 0;
  double positives = 0;
  double ordered_pairs = 0;
  for (const auto& [bin, row] : order) {
    const double own_negatives = counts[2 * row];
    const double own_positives = counts[(2 * row) + 1];
    ordered_pairs += own_positives * (negatives + (own_negatives / 2));
    negatives += own_negatives;
    positives += own_positives;
  }
  const double pairs = negatives * positives;
  *make_output(op, {}, {}) = pairs == 0 ? std::numeric_limits<float>::quiet_NaN()
                                        : static_cast<float>(ordered_pairs / pairs);
}

// (histogram) -> the area under the ROC curve; NaN if a class is missing.
constexpr OpDef kAuc{
    .name = "auc",
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 0, histogram_type());
          op.add_output(dense({}));
        },
    .kernel = auc,
};

constexpr std::array kOps{&kAucHistogram, &kAuc};

}  // namespace

Family metric_ops() { return kOps; }

}  // namespace cleave::math
