// The part of nn.h on losses and metrics.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/build/all_ops.h"
#include "engine/build/nn_support.h"
#include "engine/build/probability.h"
#include "engine/build/tally.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/analysis/means.h"

namespace cleave::nn {

using detail::as_float;
using detail::compose;
using detail::is_probability;
using detail::op;
using detail::shaped;

namespace {

Shape without_last(const Shape& shape) {
  if (shape.rank() == 0) fail("the logits need an axis of classes");
  return math::subshape(shape, 0, shape.rank() - 1);
}

// The label as float32 in the prediction's shape, which may have one more or one less last axis of
// length 1. Broadcasting would hide a mistake here.
Variable label_for(const Variable& prediction, const Variable& label) {
  const Shape wanted = prediction.shape();
  const Shape given = label.shape();
  if (given != wanted && math::appended(given, 1) != wanted && math::appended(wanted, 1) != given) {
    fail("the label must have the shape {}", to_string(wanted));
  }
  return shaped(as_float(label), wanted);
}

Variable classes_for(const Variable& logits, const Variable& label) {
  const Shape wanted = without_last(logits.shape());
  if (label.shape() != wanted && label.shape() != math::appended(wanted, 1)) {
    fail("the label must have one class for each row of logits");
  }
  return shaped(cast(label, DType::kInt64), wanted);
}

bool is_binary(const Variable& logit) {
  const Shape shape = logit.shape();
  return shape.rank() < 2 || shape.back() == 1;
}

// What `function` was applied to, if x is its result or a view of that.
std::optional<Variable> argument_of(std::string_view function, const Variable& x) {
  const Builder builder = x.builder();
  const std::vector<Op>& forward = builder.program().ops(kForwardBlock);
  const auto writer = std::ranges::find(forward, Names{x.name()}, &Op::outputs);
  if (writer == forward.end() || writer->inputs.size() != 1) return {};
  Variable input = builder.variable(writer->inputs[0]);
  if (writer->type == function) return input;
  const bool is_view =
      writer->type == ops::kIdentity || (writer->type == ops::kReshape && function != "softmax");
  return is_view ? argument_of(function, input) : std::nullopt;
}

Variable finite_log(const Variable& x) { return log(maximum(x, 1e-30)); }

Variable class_logits(const Variable& x) {
  if (!detail::is_distribution(x)) return x;
  const std::optional<Variable> logits = argument_of("softmax", x);
  return logits ? *logits : finite_log(x);
}

// A mean with no weight is 0, which suits a loss, but would pass for a metric's value.
Variable where_weighted(const Variable& x, Name name = {}) {
  const Builder builder = x.builder();
  const BatchFlow flow(builder.program(), builder.program().ops(kForwardBlock), all_ops());
  std::vector inputs{x};
  for (const std::string& normaliser : means_behind(flow, x.name()).normalisers) {
    inputs.push_back(builder.variable(normaliser));
  }
  return op(inputs.size() == 1 ? ops::kIdentity : ops::kNanIfZero, inputs, {}, name);
}

// The metric that `finish` gives under a name, with a check of logits that are fed as they are.
Variable of_logits(const Variable& logits, Name name, const std::function<Variable(Name)>& finish) {
  if (!detail::is_fed(logits)) return finish(name);
  const Variable inside = sum(greater(logits, 0) * less(logits, 1));
  const Variable outside = sum(less(logits, 0) + greater(logits, 1));
  return op("check_logits", {finish({}), inside, outside}, {{"of", logits.name()}}, name);
}

Variable item_ids(const Variable& ids) {
  const Shape shape = ids.shape();
  if (ids.type() != dense(shape, DType::kInt64) ||
      (shape != Shape{kBatch} && shape != Shape{kBatch, 1})) {
    fail("the ids must be one int64 for each sample");
  }
  return shaped(ids, {kBatch});
}

Variable weight_of_each(const Variable& weight, const Variable& x) {
  const Variable aligned = detail::aligned_weight(weight, x);
  return aligned.type() == x.type() ? aligned : ones_like(x) * aligned;
}

// How many classes come before the label's.
Variable rank_of(const Variable& scores, const Variable& label, int64_t k) {
  if (k < 1) fail("k must be at least 1, got {}", k);
  const Variable classes = classes_for(scores, label);
  const Variable own = expand_dims(op("pick", {scores, classes}), -1);
  const Variable places = cumsum(ones_like(scores), -1) - 1;
  const Variable earlier = less(places, expand_dims(as_float(classes), -1));
  // A score that is NaN comes last.
  return sum(1 - less(scores, own) - (equal(scores, own) * (1 - earlier)), {.axes = Ints{-1}});
}

// `build` gets the name for its result.
Variable report(std::string_view function, const std::vector<Variable>& arguments, Name name,
                const std::function<Variable(Name)>& build) {
  return compose(function, arguments, [&] {
    const Builder builder = arguments.front().builder();
    const bool free = name.empty() && !builder.program().has_var(function);
    const Variable result = build(builder.new_name(free ? function : name, function));
    builder.edit().var_attrs(result.name()).set("metric", true);
    return result;
  });
}

}  // namespace

Variable logit(const Variable& x, Name name) {
  return compose("logit", {x}, [&] {
    if (const std::optional<Variable> exact = argument_of("sigmoid", x)) {
      return identity(shaped(*exact, x.shape()), name);
    }
    return op("logit", {x}, {}, name);
  });
}

Variable sigmoid_cross_entropy(const Variable& logit, const Variable& label, Name name) {
  return compose("sigmoid_cross_entropy", {logit, label}, [&] {
    const Variable x = is_probability(logit) ? nn::logit(logit) : logit;
    return op("sigmoid_cross_entropy", {x, label_for(logit, label)}, {}, name);
  });
}

Variable softmax_cross_entropy(const Variable& logits, const Variable& label, Name name) {
  return compose("softmax_cross_entropy", {logits, label}, [&] {
    if (logits.shape().rank() > 0 && logits.shape().back() == 1) {
      fail("needs two classes or more; for one logit there is sigmoid_cross_entropy");
    }
    const Variable logs = log_softmax(class_logits(logits));
    if (label.shape() == logits.shape()) {
      return multiply(sum(logs * as_float(label), {.axes = Ints{-1}}), -1, name);
    }
    const Variable picked = op("pick", {logs, classes_for(logits, label)});
    return multiply(shaped(picked, label.shape()), -1, name);
  });
}

Variable binary_cross_entropy(const Variable& probability, const Variable& label, Name name) {
  return compose("binary_cross_entropy", {probability, label}, [&] {
    return op("sigmoid_cross_entropy", {logit(probability), label_for(probability, label)}, {},
              name);
  });
}

Variable squared_error(const Variable& prediction, const Variable& label, Name name) {
  return compose("squared_error", {prediction, label},
                 [&] { return square(prediction - label_for(prediction, label), name); });
}

Variable in_batch_softmax(const Variable& query, const Variable& item, const Variable& ids,
                          Name name) {
  return compose("in_batch_softmax", {query, item, ids}, [&] {
    Builder builder = query.builder();
    const std::string own = builder.new_name(name, "in_batch_softmax");
    const Variable items = item_ids(ids);
    const Variable table = builder.table(own + ".seen", 1, {.init = 0.0});
    const Variable seen = lookup(table, items);
    const Variable logits =
        op(ops::kPairwiseDot, {query, item}) + op(ops::kInBatchOffsets, {items, seen});
    const Variable loss = softmax_cross_entropy(logits, sample_index(query), own);
    optim::tally(table, seen);
    return loss;
  });
}

Variable sampled_softmax_cross_entropy(const Variable& query, const Variable& table,
                                       const Variable& ids, int64_t negatives,
                                       std::optional<double> temperature, Name name) {
  return compose("sampled_softmax_cross_entropy", {query, table, ids}, [&] {
    if (negatives < 1) fail("negatives must be at least 1, got {}", negatives);
    if (temperature && (std::isnan(*temperature) || *temperature <= 0)) {
      fail("the temperature must be above 0, got {}", *temperature);
    }
    const Shape shape = without_last(query.shape());
    if (!shape.has_batch() || !shape.is_static(1))
      fail("the query must have a known shape for each sample");
    if (ids.shape() != shape && ids.shape() != math::appended(shape, 1))
      fail("there must be one id for each query");
    Builder builder = query.builder();
    const std::string own = builder.new_name(name, "sampled_softmax_cross_entropy");
    const auto padding = table.var().padding_id();
    const Variable counts = builder.table(own + ".seen", 1, {.init = 0.0, .padding_id = padding});
    const Variable matches = shaped(ids, shape);
    Attrs draw{{"count", negatives}};
    if (padding) draw.set("padding_id", *padding);
    const Variable others = op(ops::kDrawIds, {matches}, draw);
    const Variable seen = lookup(counts, matches);
    const ReduceOptions last{.axes = Ints{-1}, .keepdims = true};
    const auto rows_of = [&](const Variable& some) {
      return temperature ? normalize(lookup(table, some)) : lookup(table, some);
    };
    const Variable scaled = temperature ? normalize(query) * (1 / *temperature) : query;
    const Variable of_match = sum(scaled * rows_of(matches), last) - log1p(seen);
    // A sample's own ids are always in its batch, and would be its negatives far too often. Those
    // of other samples stay even if they are the same, or else frequent ids would be overrated.
    draw.set("samples", true);
    const Variable is_own = equal(expand_dims(as_float(sample_index(matches)), 1),
                                  as_float(op(ops::kDrawIds, {matches}, draw)));
    Variable handicaps = log1p(reshape(lookup(counts, others), {negatives})) + (is_own * 1e30);
    while (handicaps.shape().rank() < query.shape().rank()) handicaps = expand_dims(handicaps, 1);
    const Variable of_others = matmul(scaled, rows_of(others), {.transpose_b = true}) - handicaps;
    const Variable top =
        stop_gradient(maximum(max(of_others, {.axes = {-1}, .keepdims = true}), of_match));
    const Variable total = sum(exp(of_others - top), last) + exp(of_match - top);
    const Variable loss = shaped(log(total) + (top - of_match), ids.shape());
    const Variable result =
        padding ? where(not_equal(ids, *padding), loss, 0, own) : identity(loss, own);
    optim::tally(counts, seen);
    return result;
  });
}

Variable metric(const Variable& x, Name name) {
  return report("metric", {x}, name, [&](Name own) {
    if (!is_one_number(x.type())) {
      fail("a metric must be one float32 number, such as a mean over the batch");
    }
    return where_weighted(shaped(x, {}), own);
  });
}

Variable auc(const Variable& score, const Variable& label, const MetricOptions& options) {
  return report("auc", {score, label}, options.name, [&](Name name) {
    std::vector inputs{score, label_for(score, label)};
    if (options.weight) inputs.push_back(weight_of_each(*options.weight, score));
    return op("auc", {op(ops::kAucHistogram, inputs)}, {}, name);
  });
}

Variable group_auc(const Variable& score, const Variable& label, const Variable& group,
                   const MetricOptions& options) {
  const Variable result = report("group_auc", {score, label, group}, options.name, [&](Name name) {
    const Variable one = shaped(score, {kBatch});
    std::vector inputs{one, label_for(one, label), item_ids(group)};
    if (options.weight) inputs.push_back(weight_of_each(*options.weight, one));
    return op("group_auc", {op(ops::kGroupScores, inputs)}, {}, name);
  });
  score.builder().edit().var_attrs(result.name()).set("only_evaluated", true);
  return result;
}

Variable normalized_entropy(const Variable& logit, const Variable& label,
                            const MetricOptions& options) {
  return report("normalized_entropy", {logit, label}, options.name, [&](Name name) {
    const ReduceOptions weighted{.weight = options.weight};
    const Variable rate = mean(label_for(logit, label), weighted);
    const Variable entropy = -(rate * log(rate)) - ((1 - rate) * log(1 - rate));
    const Variable loss = mean(sigmoid_cross_entropy(logit, label), weighted);
    return of_logits(logit, name, [&](Name own) { return divide(loss, entropy, own); });
  });
}

Variable recall_at(const Variable& scores, const Variable& label, int64_t k,
                   const MetricOptions& options) {
  return report(fmt::format("recall_at_{}", k), {scores, label}, options.name, [&](Name name) {
    return where_weighted(mean(less(rank_of(scores, label, k), k), {.weight = options.weight}),
                          name);
  });
}

Variable ndcg_at(const Variable& scores, const Variable& label, int64_t k,
                 const MetricOptions& options) {
  return report(fmt::format("ndcg_at_{}", k), {scores, label}, options.name, [&](Name name) {
    const Variable rank = rank_of(scores, label, k);
    const Variable gain = less(rank, k) * std::numbers::ln2 / log(rank + 2);
    return where_weighted(mean(gain, {.weight = options.weight}), name);
  });
}

Variable log_loss(const Variable& logit, const Variable& label, const MetricOptions& options) {
  return report("log_loss", {logit, label}, options.name, [&](Name name) {
    const auto loss = is_binary(logit) ? sigmoid_cross_entropy : softmax_cross_entropy;
    const Variable value = mean(loss(logit, label, {}), {.weight = options.weight});
    return of_logits(logit, name, [&](Name own) { return where_weighted(value, own); });
  });
}

Variable accuracy(const Variable& logit, const Variable& label, const MetricOptions& options) {
  return report("accuracy", {logit, label}, options.name, [&](Name name) {
    const bool binary = is_binary(logit);
    const Variable guess = binary ? greater(logit, is_probability(logit) ? 0.5 : 0) : argmax(logit);
    const Variable truth =
        binary ? greater(label_for(logit, label), 0.5) : classes_for(logit, label);
    const Variable value = mean(equal(guess, truth), {.weight = options.weight});
    const auto finish = [&](Name own) { return where_weighted(value, own); };
    return binary ? of_logits(logit, name, finish) : finish(name);
  });
}

Variable rmse(const Variable& prediction, const Variable& label, const MetricOptions& options) {
  return report("rmse", {prediction, label}, options.name, [&](Name name) {
    const Variable errors = squared_error(prediction, label);
    return where_weighted(sqrt(mean(errors, {.weight = options.weight})), name);
  });
}

Variable calibration(const Variable& logit, const Variable& label, const MetricOptions& options) {
  return report("calibration", {logit, label}, options.name, [&](Name name) {
    const Variable predicted =
        sum(is_probability(logit) ? logit : sigmoid(logit), {.weight = options.weight});
    const Variable actual = sum(label_for(logit, label), {.weight = options.weight});
    return of_logits(logit, name, [&](Name own) { return divide(predicted, actual, own); });
  });
}

Variable in_batch_accuracy(const Variable& query, const Variable& item, const Variable& ids,
                           const MetricOptions& options) {
  return report("in_batch_accuracy", {query, item, ids}, options.name, [&](Name name) {
    const Variable scores =
        op(ops::kPairwiseDot, {query, item}) + op(ops::kInBatchOffsets, {item_ids(ids)});
    const Variable hits = equal(argmax(scores), sample_index(query));
    return where_weighted(mean(hits, {.weight = options.weight}), name);
  });
}

}  // namespace cleave::nn
