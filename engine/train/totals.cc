#include "engine/train/totals.h"

#include <algorithm>
#include <limits>

#include "framework/base/error.h"
#include "framework/ir/structural_ops.h"

namespace cleave {
namespace {

template <typename Visit>
void with_element_type(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat32) {
    visit(float{});
  } else if (dtype == DType::kInt64) {
    visit(int64_t{});
  } else {
    visit(double{});
  }
}

bool lacks_weight(const Means& means, const Scope& scope) {
  const auto is_zero = [&](const std::string& name) {
    return std::ranges::all_of(scope.at(name).data.read<float>(), [](float n) { return n == 0; });
  };
  return means.alone && !means.normalisers.empty() &&
         std::ranges::all_of(means.normalisers, is_zero);
}

}  // namespace

Totals::Totals(const Analysis& analysis, Names results) : results_(std::move(results)) {
  const Summary summary = analysis.flow.summarize(results_);
  Program program;
  program.block(kForwardBlock);
  for (const Names* leaves : {&summary.sums, &summary.opaque, &summary.shared}) {
    for (const std::string& name : *leaves) {
      const Var& var = program.add_var(
          {.name = name, .role = Role::kInput, .type = analysis.source.var(name).type});
      totals_.push_back({.var = var, .flow = analysis.flow.of(name)});
      if (totals_.back().flow != Flow::kBatchSum) continue;
      const std::string& type = analysis.flow.writer(name)->type;
      if (type == ops::kAucHistogram) totals_.back().sketch.emplace();
      if (type == ops::kGroupScores) totals_.back().listed.emplace();
    }
  }
  for (const Op& op : summary.finishing) append_op(program, kForwardBlock, op, *analysis.registry);
  Names kept = results_;
  for (const std::string& name : results_) {
    const Means& means = means_.emplace_back(means_behind(analysis.flow, name));
    kept.insert(kept.end(), means.normalisers.begin(), means.normalisers.end());
  }
  finishing_ = std::make_shared<CompiledProgram>(std::move(program), *analysis.registry, kept);
  clear();
}

Names Totals::needs() const {
  Names names;
  for (const Total& total : totals_) names.push_back(total.var.name);
  return names;
}

void Totals::clear() {
  samples_ = parts_ = 0;
  for (Total& total : totals_) {
    total.ids.reset(0);
    total.sums.clear();
    if (total.sketch) total.sketch.emplace();
    if (total.listed) total.listed.emplace();
  }
}

void Totals::Total::add(const Value& value, double factor) {
  if (sketch) return sketch->add(value);
  if (listed)
    return void(std::ranges::copy(value.data.read<int64_t>(), std::back_inserter(*listed)));
  const Shape given = sparse() ? value.data.shape().with_rows(1) : value.data.shape();
  if (flow == Flow::kShared) sums.clear();
  if (!sums.empty() && given != shape) fail("'{}' differs in shape between batches", var.name);
  shape = given;
  const int64_t width = shape.elements();
  with_element_type(value.data.dtype(), [&]<typename T>(T) {
    const T* from = value.data.read<T>().data();
    const auto add_row = [&](int64_t row) {
      sums.resize(std::max<size_t>(sums.size(), (row + 1) * width));
      for (int64_t i = 0; i < width; ++i)
        sums[(row * width) + i] += factor * static_cast<double>(*from++);
    };
    if (!sparse()) return add_row(0);
    for (const int64_t id : value.index.read<int64_t>()) add_row(ids.insert(id));
  });
}

Value Totals::Total::value(DType dtype, double factor) const {
  if (sketch) return sketch->histogram(dtype);
  if (const int64_t width = var.type.shape.row_size(); listed)
    return Tensor::of<int64_t>({std::ssize(*listed) / width, width}, *listed);
  Value result;
  result.kind = var.type.kind;
  if (sparse()) result.index = Tensor::of<int64_t>({ids.size()}, ids.ids());
  with_element_type(dtype, [&]<typename T>(T) {
    const auto out = result.data.reset<T>(sparse() ? shape.with_rows(ids.size()) : shape);
    std::ranges::transform(sums, out.begin(),
                           [&](double sum) { return static_cast<T>(sum * factor); });
  });
  return result;
}

void Totals::add(const Scope& scope, int64_t samples) {
  for (Total& total : totals_) {
    const Value& value = scope.at(total.var.name);
    if (total.flow != Flow::kOpaque) {
      total.add(value, 1);
    } else if (samples > 0 || total.sums.empty()) {
      // What is not a sum over samples is averaged over them.
      total.add(value, static_cast<double>(samples));
      if (samples == 0) std::ranges::fill(total.sums, 0.0);
    }
  }
  samples_ += samples;
  ++parts_;
}

std::vector<Value> Totals::pack() const {
  if (empty()) return {};
  std::vector<Value> packed{Tensor::scalar(samples_)};
  for (const Total& total : totals_) packed.push_back(total.value(DType::kFloat64, 1));
  return packed;
}

void Totals::add_packed(std::span<const Value> packed) {
  if (packed.empty()) return;
  if (packed.size() != totals_.size() + 1) fail("the trainers disagree on what they measure");
  for (size_t i = 0; i < totals_.size(); ++i) {
    Type type = totals_[i].var.type;
    if (!totals_[i].listed) type.dtype = DType::kFloat64;
    check_value(packed[i + 1], type);
    totals_[i].add(packed[i + 1], 1);
  }
  samples_ += packed[0].data.item<int64_t>();
  ++parts_;
}

Feed Totals::compute(bool as_report) const {
  Feed results;
  if (empty()) return results;
  Scope scope(finishing_->program());
  for (const Total& total : totals_) {
    const double divisor =
        total.flow == Flow::kOpaque ? std::max<double>(1, static_cast<double>(samples_)) : 1;
    scope.at(total.var.name) = total.value(total.var.type.dtype, 1 / divisor);
  }
  finishing_->run(0, scope, {.training = false});
  for (size_t i = 0; i < results_.size(); ++i) {
    const bool undefined = as_report && lacks_weight(means_[i], scope);
    results[results_[i]] =
        undefined ? Tensor::scalar(std::numeric_limits<float>::quiet_NaN()) : scope.at(results_[i]);
  }
  return results;
}

}  // namespace cleave
