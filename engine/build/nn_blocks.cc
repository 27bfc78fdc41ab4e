// The part of nn.h on activations with parameters, norms, attention and recurrence.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/build/nn_support.h"
#include "engine/build/tally.h"
#include "framework/ir/structural_ops.h"

namespace cleave::nn {

using detail::compose;
using detail::last_length;
using detail::shaped;

namespace {

const ReduceOptions kOfLastAxis{.axes = Ints{-1}, .keepdims = true};

void check_epsilon(double epsilon) {
  if (std::isnan(epsilon) || epsilon <= 0) fail("epsilon must be above 0, got {}", epsilon);
}

// The slope below 0 also holds at 0, as in PyTorch.
Variable with_slope(const Variable& x, const Operand& slope, Name name) {
  const Variable above = relu(x);
  return add(above, (x - above) * slope, name);
}

Variable with_statistics(const Variable& x, const std::string& name, double momentum,
                         double epsilon, const std::optional<Variable>& weight = {},
                         const std::optional<Variable>& bias = {}) {
  Builder builder = x.builder();
  const Variable mean = builder.parameter(name + ".running_mean", {last_length(x)});
  const Variable variance =
      builder.parameter(name + ".running_var", {last_length(x)}, {.init = 1.0});
  return standardize_batch(x, mean, variance, momentum, epsilon, weight, bias);
}

// [batch, length, heads * width] as [batch, heads, length, width].
Variable by_head(const Variable& x, int64_t heads) {
  const Shape shape = x.shape();
  if (shape.back() % heads != 0) fail("{} heads cannot share a width of {}", heads, shape.back());
  if (heads == 1) return expand_dims(x, 1);
  return transpose(reshape(x, {shape[0], shape[1], heads, -1}), Ints{0, 2, 1, 3});
}

// Each query is at the place of the key that is as far from the end.
Variable causal_mask(const Builder& builder, int64_t queries, int64_t keys) {
  Tensor mask;
  const std::span<float> seen = mask.reset<float>({queries, keys});
  for (int64_t i = 0; i < std::ssize(seen); ++i)
    seen[i] = i % keys <= (i / keys) + keys - queries ? 1 : 0;
  return constant(builder, mask);
}

}  // namespace

Variable silu(const Variable& x, Name name) {
  return compose("silu", {x}, [&] { return multiply(x, sigmoid(x), name); });
}

Variable leaky_relu(const Variable& x, double slope, Name name) {
  return compose("leaky_relu", {x}, [&] { return with_slope(x, slope, name); });
}

Variable prelu(const Variable& x, Name name) {
  return compose("prelu", {x}, [&] {
    const std::string own = x.builder().new_name(name, "prelu");
    return with_slope(x, x.builder().parameter(own + ".weight", {last_length(x)}, {.init = 0.25}),
                      own);
  });
}

Variable dice(const Variable& x, Name name) {
  return compose("dice", {x}, [&] {
    const std::string own = x.builder().new_name(name, "dice");
    const Variable alpha = x.builder().parameter(own + ".alpha", {last_length(x)});
    const Variable share = sigmoid(with_statistics(x, own, 0.1, 1e-8));
    return multiply(x, (share * (1 - alpha)) + alpha, own);
  });
}

Variable layer_norm(const Variable& x, double epsilon, Name name) {
  return compose("layer_norm", {x}, [&] {
    check_epsilon(epsilon);
    Builder builder = x.builder();
    const std::string own = builder.new_name(name, "layer_norm");
    const Variable weight = builder.parameter(own + ".weight", {last_length(x)}, {.init = 1.0});
    const Variable bias = builder.parameter(own + ".bias", {last_length(x)});
    return add(standardize(x, epsilon) * weight, bias, own);
  });
}

Variable standardize(const Variable& x, double epsilon) {
  const Variable centred = x - mean(x, kOfLastAxis);
  return centred / sqrt(mean(square(centred), kOfLastAxis) + epsilon);
}

Variable rms_norm(const Variable& x, double epsilon, Name name) {
  return compose("rms_norm", {x}, [&] {
    check_epsilon(epsilon);
    const std::string own = x.builder().new_name(name, "rms_norm");
    const Variable weight = x.builder().parameter(own + ".weight", {last_length(x)}, {.init = 1.0});
    return multiply(x / sqrt(mean(square(x), kOfLastAxis) + epsilon), weight, own);
  });
}

Variable normalize(const Variable& x, int64_t axis, double epsilon, Name name) {
  return compose("normalize", {x}, [&] {
    check_epsilon(epsilon);
    const Variable squares = sum(square(x), {.axes = Ints{axis}, .keepdims = true});
    return divide(x, sqrt(maximum(squares, std::max(epsilon * epsilon, 1e-37))), name);
  });
}

Variable standardize_batch(const Variable& x, const Variable& running_mean,
                           const Variable& running_variance, double momentum, double epsilon,
                           const std::optional<Variable>& weight,
                           const std::optional<Variable>& bias) {
  check_epsilon(epsilon);
  if (std::isnan(momentum) || momentum < 0 || momentum > 1)
    fail("the momentum must be from 0 to 1, got {}", momentum);
  const Shape shape = x.shape();
  if (!shape.has_batch() || !shape.is_static(1))
    fail("the value must have a known shape for each sample");
  Ints axes(shape.rank() - 1);
  std::iota(axes.begin(), axes.end(), 0);
  const Variable count = detail::op(ops::kCount, {x}) * (shape.elements(1) / shape.back());
  const auto over = [](const Variable& total, const Variable& divisor) {
    return detail::op(ops::kNormalize, {total, divisor});
  };
  const Variable centre = over(sum(x, {.axes = axes}), count);
  // The variance has no slope along the mean. So the mean's gradient can go by way of the shift,
  // which spares the backward pass several passes over the batch.
  const Variable fixed = stop_gradient(centre);
  const Variable centred = x - if_training(fixed, running_mean);
  const Variable squares = sum(square(centred), {.axes = axes});
  const Variable deviation = sqrt(if_training(over(squares, count), running_variance) + epsilon);
  const Variable scale = weight ? *weight / deviation : 1 / deviation;
  const Variable shift = if_training(fixed - centre, running_mean * 0) * scale;
  const Variable result = (centred * scale) + (bias ? shift + *bias : shift);
  optim::track({{running_mean, centre}, {running_variance, over(squares, count - 1)}}, momentum);
  return result;
}

Variable batch_norm(const Variable& x, double momentum, double epsilon, Name name) {
  return compose("batch_norm", {x}, [&] {
    Builder builder = x.builder();
    const std::string own = builder.new_name(name, "batch_norm");
    const Variable weight = builder.parameter(own + ".weight", {last_length(x)}, {.init = 1.0});
    const Variable bias = builder.parameter(own + ".bias", {last_length(x)});
    return identity(with_statistics(x, own, momentum, epsilon, weight, bias), own);
  });
}

Variable attention(const Variable& query, const Variable& key, const Variable& value,
                   const AttentionOptions& options) {
  return compose("attention", {query, key, value}, [&] {
    const Variable queries = query.shape().rank() == 2 ? expand_dims(query, 1) : query;
    for (const Shape& shape : {queries.shape(), key.shape(), value.shape()}) {
      if (shape.rank() != 3 || !shape.is_static(1))
        fail("each must be [None, length, width]; nn.pad gives a list a length");
    }
    if (options.heads < 1) fail("heads must be at least 1, got {}", options.heads);
    const int64_t keys = key.shape()[1];
    std::optional<Variable> mask;
    if (options.mask) {
      const Shape shape = options.mask->shape();
      if (shape.rank() < 2 || shape.rank() > 3 || shape.back() != keys)
        fail("the mask must be [None, keys] or [None, queries, keys], got {}", to_string(shape));
      mask = detail::as_float(*options.mask);
      while (mask->shape().has_batch() && mask->shape().rank() < 4) mask = expand_dims(*mask, 1);
    }
    if (options.causal) {
      const Variable earlier = causal_mask(query.builder(), queries.shape()[1], keys);
      mask = mask ? *mask * earlier : earlier;
    }
    const double width =
        static_cast<double>(query.shape().back()) / static_cast<double>(options.heads);
    const Variable scores = matmul(by_head(queries * (1 / std::sqrt(width)), options.heads),
                                   by_head(key, options.heads), {.transpose_b = true});
    Variable shares = softmax(scores, mask);
    if (options.dropout != 0) shares = dropout(shares, options.dropout);
    Variable mixed = matmul(shares, by_head(value, options.heads));
    if (options.heads > 1) mixed = transpose(mixed, Ints{0, 2, 1, 3});
    Shape shape = math::with_last(query.shape(), value.shape().back());
    shape[0] = mixed.shape()[0];
    return detail::named(shaped(mixed, shape), options.name);
  });
}

Variable gru_states(const Variable& gates, const Variable& weight,
                    const std::optional<Variable>& bias, const std::optional<Variable>& start,
                    const std::optional<Variable>& mask) {
  const int64_t units = gates.shape().back() / 3;
  std::vector<Variable> states = split(flatten(gates), gates.shape()[1], 1);
  Variable state = start ? *start : stop_gradient(slice(states[0], 1, 0, units)) * 0;
  for (int64_t step = 0; Variable& given : states) {
    Variable recurrent = matmul(state, weight, {.transpose_b = true});
    if (bias) recurrent = recurrent + *bias;
    const Ints sizes{2 * units, units};
    const std::vector<Variable> input = split(given, sizes, 1);
    const std::vector<Variable> hidden = split(recurrent, sizes, 1);
    const std::vector<Variable> resets_and_keeps = split(sigmoid(input[0] + hidden[0]), 2, 1);
    const Variable fresh = tanh(input[1] + (resets_and_keeps[0] * hidden[1]));
    const Variable next = fresh + (resets_and_keeps[1] * (state - fresh));
    given = state = mask ? where(slice(*mask, 1, step, step + 1), next, state) : next;
    ++step;
  }
  return reshape(concat(states, 1), {kBatch, gates.shape()[1], units});
}

Variable gru(const Variable& x, int64_t units, const std::optional<Variable>& mask, Name name) {
  return compose("gru", {x}, [&] {
    const Shape shape = x.shape();
    if (shape.rank() != 3 || !shape.has_batch() || !shape.is_static(1))
      fail("the value must be [None, length, width]; nn.pad gives a list a length");
    if (units < 1) fail("units must be at least 1, got {}", units);
    if (mask && mask->shape() != Shape{kBatch, shape[1]})
      fail("the mask must be [None, {}], got {}", shape[1], to_string(mask->shape()));
    const std::string own = x.builder().new_name(name, "gru");
    const double bound = 1 / std::sqrt(static_cast<double>(units));
    const auto parameter = [&](const char* suffix, const Shape& size) {
      return x.builder().parameter(own + suffix, size, {.init = init::uniform(-bound, bound)});
    };
    const Variable products =
        matmul(x, parameter(".weight_ih", {3 * units, shape[2]}), {.transpose_b = true});
    const Variable gates = products + parameter(".bias_ih", {3 * units});
    const Variable weight = parameter(".weight_hh", {3 * units, units});
    return identity(gru_states(gates, weight, parameter(".bias_hh", {3 * units}), {}, mask), own);
  });
}

}  // namespace cleave::nn
