// The part of nn.h on losses and metrics.
#include "engine/build/nn_support.h"

namespace cleave::nn {

using detail::as_float;
using detail::compose;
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

Variable sigmoid_cross_entropy(const Variable& logit, const Variable& label, Name name) {
  return compose("sigmoid_cross_entropy", {logit, label}, [&] {
    return op("sigmoid_cross_entropy", {logit, label_for(logit, label)}, {}, name);
  });
}

Variable softmax_cross_entropy(const Variable& logits, const Variable& label, Name name) {
  return compose("softmax_cross_entropy", {logits, label}, [&] {
    if (logits.shape().rank() > 0 && logits.shape().back() == 1) {
      fail("needs two classes or more; for one logit there is sigmoid_cross_entropy");
    }
    const Variable logs = log_softmax(logits);
    if (label.shape() == logits.shape()) {
      return multiply(sum(logs * as_float(label), {.axes = Ints{-1}}), -1, name);
    }
    const Variable picked = op("pick", {logs, classes_for(logits, label)});
    return multiply(shaped(picked, label.shape()), -1, name);
  });
}

Variable squared_error(const Variable& prediction, const Variable& label, Name name) {
  return compose("squared_error", {prediction, label},
                 [&] { return square(prediction - label_for(prediction, label), name); });
}

Variable metric(const Variable& x, Name name) {
  return report("metric", {x}, name, [&](Name own) {
    if (!is_one_number(x.type())) {
      fail("a metric must be one float32 number, such as a mean over the batch");
    }
    return identity(shaped(x, {}), own);
  });
}

Variable auc(const Variable& score, const Variable& label, const MetricOptions& options) {
  return report("auc", {score, label}, options.name, [&](Name name) {
    std::vector inputs{score, label_for(score, label)};
    if (options.weight) {
      const Variable weight = detail::aligned_weight(*options.weight, score);
      inputs.push_back(weight.type() == score.type() ? weight : ones_like(score) * weight);
    }
    return op("auc", {op("auc_histogram", inputs)}, {}, name);
  });
}

Variable log_loss(const Variable& logit, const Variable& label, const MetricOptions& options) {
  return report("log_loss", {logit, label}, options.name, [&](Name name) {
    const auto loss = is_binary(logit) ? sigmoid_cross_entropy : softmax_cross_entropy;
    return mean(loss(logit, label, {}), {.weight = options.weight, .name = name});
  });
}

Variable accuracy(const Variable& logit, const Variable& label, const MetricOptions& options) {
  return report("accuracy", {logit, label}, options.name, [&](Name name) {
    const bool binary = is_binary(logit);
    const Variable guess = binary ? greater(logit, 0) : argmax(logit);
    const Variable truth =
        binary ? greater(label_for(logit, label), 0.5) : classes_for(logit, label);
    return mean(equal(guess, truth), {.weight = options.weight, .name = name});
  });
}

Variable rmse(const Variable& prediction, const Variable& label, const MetricOptions& options) {
  return report("rmse", {prediction, label}, options.name, [&](Name name) {
    return sqrt(mean(squared_error(prediction, label), {.weight = options.weight}), name);
  });
}

Variable calibration(const Variable& logit, const Variable& label, const MetricOptions& options) {
  return report("calibration", {logit, label}, options.name, [&](Name name) {
    const Variable predicted = sum(sigmoid(logit), {.weight = options.weight});
    return divide(predicted, sum(label_for(logit, label), {.weight = options.weight}), name);
  });
}

}  // namespace cleave::nn
