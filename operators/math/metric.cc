// AUC, as a histogram that adds up over batches and trainers, and the checks that other metrics,
// which are made of means, end in.
#include "operators/math/metric.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <vector>

#include "framework/base/auc.h"
#include "framework/ir/structural_ops.h"
#include "framework/tables/id_index.h"
#include "operators/math/families.h"
#include "operators/math/operands.h"

namespace cleave::math {
namespace {

constexpr float kUndefined = std::numeric_limits<float>::quiet_NaN();

Type histogram_type() { return {.kind = VarKind::kSparseRows, .shape = {kDynamic, 2}}; }

void auc_histogram(KernelContext& op) {
  struct Scratch {
    IdIndex index;
    std::vector<int64_t> bins;
    std::vector<int64_t> rows;
    std::vector<double> counts;  // a whole batch may tie
  };
  auto& [index, bins, rows, counts] = op.scratch<Scratch>();
  for (int i = 1; i < op.inputs(); ++i) expect_like(op, i, op.input(0), shape_of(op, 0));
  const auto scores = op.input(0).data.read<float>();
  const float* labels = read(op, 1);
  const float* weights = op.inputs() == 3 ? read(op, 2) : nullptr;
  bins.resize(scores.size());
  rows.resize(scores.size());
  std::ranges::transform(scores, bins.begin(), bin_of);
  index.reset(std::ssize(bins));
  index.insert(bins, rows);
  counts.assign(2 * index.size(), 0);
  for (size_t i = 0; i < scores.size(); ++i) {
    if (is_bad_label(labels[i])) fail("a label must be from 0 to 1, got {}", labels[i]);
    count_sample(scores[i], labels[i], weights == nullptr ? 1 : weights[i], &counts[2 * rows[i]]);
  }
  std::ranges::transform(counts, make_output(op, {}, {index.size(), 2}),
                         [](double count) { return static_cast<float>(count); });
  std::ranges::copy(index.ids(), op.output().index.reset<int64_t>({index.size()}).begin());
}

constexpr OpDef kAucHistogram{
    .name = ops::kAucHistogram,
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
  if (!std::ranges::is_sorted(bins)) std::ranges::sort(order);
  AucSum sum;
  for (const auto& [bin, row] : order) sum.add(counts[2 * row], counts[(2 * row) + 1]);
  *make_output(op, {}, {}) =
      sum.pairs() == 0 ? kUndefined : static_cast<float>(sum.ordered_pairs / sum.pairs());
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

struct GroupScore {
  int64_t group;
  int64_t bin;
  std::array<float, 2> counts;
};
constexpr int64_t kNumbersOfScore = sizeof(GroupScore) / sizeof(int64_t);

void group_scores(KernelContext& op) {
  for (int i = 1; i < op.inputs(); ++i) expect_like(op, i, op.input(0), shape_of(op, 0));
  const auto scores = op.input(0).data.read<float>();
  const float* labels = read(op, 1);
  const auto* groups = read<int64_t>(op, 2);
  const float* weights = op.inputs() == 4 ? read(op, 3) : nullptr;
  auto* out = make_output<int64_t>(op, {}, {std::ssize(scores), kNumbersOfScore});
  for (size_t i = 0; i < scores.size(); ++i) {
    if (is_bad_label(labels[i])) fail("a label must be from 0 to 1, got {}", labels[i]);
    GroupScore row{groups[i], bin_of(scores[i]), {}};
    count_sample(scores[i], labels[i], weights == nullptr ? 1 : weights[i], row.counts.data());
    std::memcpy(out + (i * kNumbersOfScore), &row, sizeof(row));
  }
}

constexpr OpDef kGroupScores{
    .name = ops::kGroupScores,
    .min_inputs = 3,
    .max_inputs = 4,
    .traits = kSumsBatch,
    .infer =
        [](ShapeContext& op) {
          for (int i = 1; i < op.inputs(); ++i) {
            expect_type(op, i,
                        with_dtype(float_input(op, 0), i == 2 ? DType::kInt64 : DType::kFloat32));
          }
          op.add_output(dense({kDynamic, kNumbersOfScore}, DType::kInt64));
        },
    .kernel = group_scores,
};

void group_auc(KernelContext& op) {
  std::vector<GroupScore> rows(op.input(0).data.rows());
  std::ranges::copy(op.input(0).data.bytes(), std::as_writable_bytes(std::span(rows)).begin());
  std::ranges::sort(rows, {}, [](const GroupScore& row) { return std::pair(row.group, row.bin); });
  double total = 0;
  double weight = 0;
  for (auto row = rows.begin(); row != rows.end();) {
    AucSum sum;
    for (const int64_t group = row->group; row != rows.end() && row->group == group;) {
      std::array<double, 2> tied{};
      for (const int64_t bin = row->bin;
           row != rows.end() && row->group == group && row->bin == bin; ++row) {
        tied = {tied[0] + row->counts[0], tied[1] + row->counts[1]};
      }
      sum.add(tied[0], tied[1]);
    }
    if (sum.pairs() == 0) continue;
    weight += sum.negatives + sum.positives;
    total += (sum.negatives + sum.positives) * sum.ordered_pairs / sum.pairs();
  }
  *make_output(op, {}, {}) = weight == 0 ? kUndefined : static_cast<float>(total / weight);
}

// (group_scores) -> the mean AUC of the groups that have both classes, weighted by their samples.
constexpr OpDef kGroupAuc{
    .name = "group_auc",
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 0, dense({kDynamic, kNumbersOfScore}, DType::kInt64));
          op.add_output(dense({}));
        },
    .kernel = group_auc,
};

void nan_if_zero(KernelContext& op) {
  pass_through(op);
  for (int i = 1; i < op.inputs(); ++i) {
    if (std::ranges::all_of(op.input(i).data.read<float>(), [](float n) { return n == 0; })) {
      op.output() = Tensor::scalar(kUndefined);
    }
  }
}

void infer_checked(ShapeContext& op) {
  for (int i = 1; i < op.inputs(); ++i) float_input(op, i);
  expect_type(op, 0, dense({}));
  op.add_output(dense({}));
}

constexpr OpDef kNanIfZero{
    .name = ops::kNanIfZero,
    .min_inputs = 2,
    .max_inputs = kAnyNumber,
    .infer = infer_checked,
    .gradient = [](GradBuilder& g) { g.add_grad(0, g.grad()); },
    .kernel = nan_if_zero,
};

void check_logits(KernelContext& op) {
  constexpr float kTelling = 100;
  if (*read(op, 1) >= kTelling && *read(op, 2) == 0) {
    fail(
        "all values of '{0}' are from 0 to 1, but a metric takes them as logits. If they are "
        "probabilities, give it nn.logit({0}); if they are logits, nn.sigmoid({0})",
        op.attrs().get<std::string>("of"));
  }
  pass_through(op);
}

// (metric, how many logits are between 0 and 1, how many are outside) {of} -> the metric. Throws if
// they look like probabilities.
constexpr OpDef kCheckLogits{
    .name = "check_logits",
    .min_inputs = 3,
    .infer =
        [](ShapeContext& op) {
          for (const int count : {1, 2}) expect_type(op, count, dense({}));
          std::ignore = op.attrs().get<std::string>("of");
          infer_checked(op);
        },
    .kernel = check_logits,
};

constexpr std::array kMetricOps{&kAucHistogram, &kAuc,       &kGroupScores,
                                &kGroupAuc,     &kNanIfZero, &kCheckLogits};

}  // namespace

Family metric_ops() { return kMetricOps; }

}  // namespace cleave::math
