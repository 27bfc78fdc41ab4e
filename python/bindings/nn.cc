#include "engine/build/nn.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "engine/build/nn_parts.h"
#include "framework/base/error.h"
#include "python/bindings/operands.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;
using MaybeName = const std::optional<std::string>&;
using MaybeVariable = const std::optional<Variable>&;
using Axes = const std::optional<std::variant<int64_t, Ints>>&;

// Holds the functions, which cleave/nn.py gives their public names.
struct Namespace {};

nn::Name view(MaybeName name) {
  if (!name) return {};
  check_name(*name);
  return *name;
}

template <typename Argument>
Argument view(const Argument& other) {
  return other;
}

// A function of nn.h as it is, but for its name, which may be None.
template <typename... Arguments>
auto with_name(Variable (*function)(Arguments...)) {
  return
      [function](
          std::conditional_t<std::is_same_v<Arguments, nn::Name>, MaybeName, Arguments>... each) {
        return function(view(each)...);
      };
}

// Defines a function whose last argument is `name`, which is keyword-only.
template <typename Function, typename... Arguments>
void define(nb::class_<Namespace>& scope, const char* name, const char* doc, Function function,
            const Arguments&... arguments) {
  constexpr bool kHasKeywords = (std::is_same_v<Arguments, nb::kw_only> || ...);
  if constexpr (kHasKeywords) {
    scope.def_static(name, function, arguments..., "name"_a = nb::none(), doc);
  } else {
    scope.def_static(name, function, arguments..., nb::kw_only(), "name"_a = nb::none(), doc);
  }
}

DType to_dtype(std::string_view dtype) {
  if (dtype == "float32") return DType::kFloat32;
  if (dtype == "int64") return DType::kInt64;
  fail("the dtype must be 'float32' or 'int64', got '{}'", dtype);
}

template <typename Function>
struct Entry {
  const char* name;
  Function function;
  const char* doc;
};

void bind_elements(nb::class_<Namespace>& scope) {
  const Entry<Variable (*)(const Variable&, nn::Name)> unary[] = {
      {"identity", nn::identity, "`x`, under a new name."},
      {"stop_gradient", nn::stop_gradient, "`x`, with no gradient flowing back through it."},
      {"ones_like", nn::ones_like, "float32 ones in the shape of `x`."},
      {"relu", nn::relu, "max(x, 0)."},
      {"gelu", nn::gelu, "x times the standard normal distribution function of x."},
      {"sigmoid", nn::sigmoid, "1 / (1 + exp(-x))."},
      {"logit", nn::logit, "log(x / (1 - x)): the logit of a probability, kept finite at 0 and 1."},
      {"tanh", nn::tanh, "The hyperbolic tangent."},
      {"softplus", nn::softplus, "log(1 + exp(x))."},
      {"exp", nn::exp, "e to the power of x."},
      {"log", nn::log, "The natural logarithm."},
      {"log1p", nn::log1p, "log(1 + x)."},
      {"sqrt", nn::sqrt, "The square root."},
      {"square", nn::square, "x * x."},
      {"abs", nn::abs, "The absolute value."},
      {"silu", nn::silu, "x * sigmoid(x)."},
      {"prelu", nn::prelu, "x above 0, and otherwise x times NAME.weight, which starts at 0.25."},
      {"dice", nn::dice, "x above the batch's mean, and x times NAME.alpha below it, smoothly."},
      {"flatten", nn::flatten, "Joins all axes after the batch, or after the list."},
      {"log_softmax", nn::log_softmax, "The logarithm of the softmax over the last axis."},
      {"argmax", nn::argmax, "The place of the first highest element along the last axis."},
      {"sample_index", nn::sample_index,
       "0, 1, 2, ... for the samples of `x`: the labels for in-batch negatives."},
      {"metric", nn::metric, "Reports a scalar that is made of sums and means over the batch."}};
  for (const auto& entry : unary) {
    define(scope, entry.name, entry.doc, with_name(entry.function), "x"_a);
  }
  const Entry<Binary> binary[] = {{"add", nn::add, "a + b."},
                                  {"subtract", nn::subtract, "a - b."},
                                  {"multiply", nn::multiply, "a * b."},
                                  {"divide", nn::divide, "a / b."},
                                  {"maximum", nn::maximum, "The greater of each pair."},
                                  {"minimum", nn::minimum, "The lesser of each pair."},
                                  {"equal", nn::equal, "1.0 where a == b, else 0.0."},
                                  {"not_equal", nn::not_equal, "1.0 where a != b, else 0.0."},
                                  {"greater", nn::greater, "1.0 where a > b, else 0.0."},
                                  {"less", nn::less, "1.0 where a < b, else 0.0."}};
  for (const auto& entry : binary) {
    define(
        scope, entry.name, entry.doc,
        [function = entry.function](nb::handle a, nb::handle b, MaybeName name) {
          return apply(function, a, b, view(name));
        },
        "a"_a, "b"_a);
  }
  define(
      scope, "constant", "A number or an array, as a variable of the current program.",
      [](nb::handle value, std::string_view dtype, MaybeName name) {
        return nn::constant(current_builder(), to_tensor(value, to_dtype(dtype), "constant"),
                            view(name));
      },
      "value"_a, "dtype"_a = "float32");
  define(
      scope, "cast", "To 'float32', or to 'int64' by rounding towards zero.",
      [](const Variable& x, std::string_view dtype, MaybeName name) {
        return nn::cast(x, to_dtype(dtype), view(name));
      },
      "x"_a, "dtype"_a);
}

Ints to_axes(const std::variant<int64_t, Ints>& axis) {
  return axis.index() == 0 ? Ints{std::get<0>(axis)} : std::get<1>(axis);
}

void bind_choices(nb::class_<Namespace>& scope) {
  define(scope, "power", "x to the power of a number.", with_name(nn::power), "x"_a, "exponent"_a);
  define(scope, "leaky_relu", "x above 0, and otherwise x * slope.", with_name(nn::leaky_relu),
         "x"_a, "slope"_a = 0.01);
  define(scope, "clip", "x, held within the bounds. None is no bound.", with_name(nn::clip), "x"_a,
         "low"_a = nb::none(), "high"_a = nb::none());
  define(
      scope, "where", "a where the condition is not 0, and otherwise b.",
      [](const Variable& condition, nb::handle a, nb::handle b, MaybeName name) {
        return condition.builder().atomically([&] {
          const nb::handle typed = nb::isinstance<Variable>(a) ? a : b;
          const Variable beside = nb::isinstance<Variable>(typed)
                                      ? nb::cast<Variable>(typed)
                                      : nn::cast(condition, DType::kFloat32);
          const Operand first = to_operand(a, beside);
          return nn::where(condition, first, to_operand(b, beside), view(name));
        });
      },
      "condition"_a, "a"_a, "b"_a);
  define(scope, "if_training", "The first in a step, and the second in evaluate and predict.",
         with_name(nn::if_training), "training"_a, "otherwise"_a);
  const Entry<Variable (*)(const Variable&, const nn::ExtremeOptions&)> extremes[] = {
      {"max", nn::max, "The greatest along some axes of each sample. An empty list gives 0."},
      {"min", nn::min, "The least along some axes of each sample. An empty list gives 0."}};
  for (const auto& entry : extremes) {
    define(
        scope, entry.name, entry.doc,
        [function = entry.function](const Variable& x, const std::variant<int64_t, Ints>& axis,
                                    bool keepdims, MaybeName name) {
          return function(x, {to_axes(axis), keepdims, view(name)});
        },
        "x"_a, "axis"_a, nb::kw_only(), "keepdims"_a = false);
  }
  define(scope, "cumsum", "Each element plus those before it along an axis.", with_name(nn::cumsum),
         "x"_a, "axis"_a);
  define(scope, "gather", "The elements at these places along an axis, as NumPy's take_along_axis.",
         with_name(nn::gather), "x"_a, "axis"_a, "indices"_a);
  define(scope, "stack", "Joins variables of one shape along a new axis.", with_name(nn::stack),
         "parts"_a, "axis"_a = 1);
  scope.def_static(
      "split",
      [](const Variable& x, const std::variant<int64_t, Ints>& sizes, int64_t axis,
         MaybeName name) { return nn::split(x, sizes, axis, view(name)); },
      "x"_a, "sizes"_a, "axis"_a = -1, nb::kw_only(), "name"_a = nb::none(),
      "So many equal parts along an axis, or parts of the listed sizes: NAME.0, NAME.1, ...");
}

void bind_compound_layers(nb::class_<Namespace>& scope) {
  scope.def_static(
      "einsum",
      [](std::string_view equation, const nb::args& operands, MaybeName name) {
        std::vector<Variable> variables;
        if (!nb::try_cast(operands, variables)) fail("einsum: each operand must be a Variable");
        return nn::einsum(equation, variables, view(name));
      },
      "equation"_a, "operands"_a, "name"_a = nb::none(), "As NumPy's, from left to right.");
  define(scope, "rms_norm",
         "Divides the last axis by its root mean square, then applies NAME.weight.",
         with_name(nn::rms_norm), "x"_a, nb::kw_only(), "eps"_a = 1e-6);
  define(scope, "normalize", "Divides by the length along an axis, or by `eps` if that is more.",
         with_name(nn::normalize), "x"_a, "axis"_a = -1, nb::kw_only(), "eps"_a = 1e-12);
  define(
      scope, "batch_norm",
      "Standardises each place of the last axis over the batch of all sync trainers, then applies "
      "NAME.weight and NAME.bias. Evaluating and predicting use running figures.",
      with_name(nn::batch_norm), "x"_a, nb::kw_only(), "momentum"_a = 0.1, "eps"_a = 1e-5);
  define(
      scope, "attention",
      "Scaled dot-product attention on [None, length, width]. 0 in `mask` hides a key.",
      [](const Variable& query, const Variable& key, const Variable& value, int64_t heads,
         MaybeVariable mask, bool causal, double dropout, MaybeName name) {
        return nn::attention(query, key, value, {heads, mask, causal, dropout, view(name)});
      },
      "query"_a, "key"_a, "value"_a, "heads"_a = 1, "mask"_a = nb::none(), "causal"_a = false,
      nb::kw_only(), "dropout"_a = 0.0);
  define(scope, "gru",
         "The state after each step of [None, length, width]. 0 in `mask` skips a step.",
         with_name(nn::gru), "x"_a, "units"_a, nb::kw_only(), "mask"_a = nb::none());
  // For cleave.torch, whose modules bring their parameters.
  scope.def_static("standardize", nn::standardize)
      .def_static("standardize_batch", nn::standardize_batch, "x"_a, "mean"_a, "variance"_a,
                  "momentum"_a, "eps"_a, "weight"_a.none(), "bias"_a.none())
      .def_static("gru_states", nn::gru_states, "gates"_a, "weight"_a, "bias"_a.none(),
                  "start"_a.none(), "mask"_a.none());
}

void bind_shapes(nb::class_<Namespace>& scope) {
  define(
      scope, "reshape", "The batch stays first, as None or -1; one other -1 takes what is left.",
      [](const Variable& x, const std::vector<std::optional<int64_t>>& shape, MaybeName name) {
        Ints lengths;
        for (const auto& length : shape) lengths.push_back(length.value_or(-1));
        return nn::reshape(x, lengths, view(name));
      },
      "x"_a, "shape"_a);
  define(scope, "expand_dims", "Adds an axis of length 1.", with_name(nn::expand_dims), "x"_a,
         "axis"_a);
  define(scope, "transpose", "Reorders the axes; by default, swaps the last two.",
         with_name(nn::transpose), "x"_a, "axes"_a = nb::none());
  define(scope, "concat", "Joins variables along an axis of known length.", with_name(nn::concat),
         "parts"_a, "axis"_a = -1);
  define(scope, "slice", "The places from `start` up to `stop` along an axis of known length.",
         with_name(nn::slice), "x"_a, "axis"_a, "start"_a, "stop"_a = nb::none());
  define(scope, "take", "The listed places along an axis of known length.", with_name(nn::take),
         "x"_a, "axis"_a, "indices"_a);
}

void bind_layers(nb::class_<Namespace>& scope) {
  const Entry<Variable (*)(const Variable&, const nn::ReduceOptions&)> reductions[] = {
      {"sum", nn::sum, "The sum of `x * weight` along some axes, by default all."},
      {"mean", nn::mean,
       "The mean along some axes, by default all. With `weight`, the weighted sum is divided by "
       "the sum of the weights. The mean of nothing is 0."}};
  for (const auto& entry : reductions) {
    define(
        scope, entry.name, entry.doc,
        [function = entry.function](const Variable& x, Axes axis, bool keepdims,
                                    MaybeVariable weight, MaybeName name) {
          std::optional<Ints> axes;
          if (axis) axes = to_axes(*axis);
          return function(x, {axes, keepdims, weight, view(name)});
        },
        "x"_a, "axis"_a = nb::none(), nb::kw_only(), "keepdims"_a = false, "weight"_a = nb::none());
  }
  define(
      scope, "matmul",
      "a @ b, as in NumPy. With `transpose_b`, two [None, k] values give each sample's product "
      "with every sample.",
      [](const Variable& a, const Variable& b, bool transpose_b, MaybeName name) {
        return nn::matmul(a, b, {transpose_b, view(name)});
      },
      "a"_a, "b"_a, nb::kw_only(), "transpose_b"_a = false);
  define(
      scope, "linear",
      "x @ NAME.weight + NAME.bias. By default these start as Xavier's uniform and as zeros.",
      [](const Variable& x, int64_t units, bool bias, nb::handle init, nb::handle bias_init,
         bool trainable, MaybeName name) {
        const std::string stem = name.value_or("linear");
        return nn::linear(x, units,
                          {view(name), bias, to_initializer(init, stem + ".weight"),
                           to_initializer(bias_init, stem + ".bias"), trainable});
      },
      "x"_a, "units"_a, nb::kw_only(), "bias"_a = true, "init"_a = nb::none(),
      "bias_init"_a = nb::none(), "trainable"_a = true);
  define(scope, "layer_norm", "Standardises the last axis, then applies NAME.weight and NAME.bias.",
         with_name(nn::layer_norm), "x"_a, nb::kw_only(), "eps"_a = 1e-5);
  define(scope, "dropout", "While training, zeroes this share of elements and scales up the rest.",
         with_name(nn::dropout), "x"_a, "rate"_a);
  define(scope, "softmax",
         "Over the last axis. The result is 0 where `mask` is, even in a whole row.",
         with_name(nn::softmax), "x"_a, nb::kw_only(), "mask"_a = nb::none());
}

nn::Pool to_pool(MaybeName pool) {
  if (!pool) return nn::Pool::kNone;
  if (*pool == "sum") return nn::Pool::kSum;
  if (*pool == "mean") return nn::Pool::kMean;
  if (*pool == "max") return nn::Pool::kMax;
  fail("lookup: pool must be 'sum', 'mean', 'max' or None, got '{}'", *pool);
}

void bind_ids(nb::class_<Namespace>& scope) {
  define(
      scope, "lookup",
      "The rows of a table or a matrix, times `weights`. `pool` is 'sum', 'mean' or 'max', over "
      "the last "
      "axis of the ids; padding is left out, and a mean divides by the sum of the weights.",
      [](const Variable& table, const Variable& ids, MaybeName pool, MaybeVariable weights,
         MaybeName name) { return nn::lookup(table, ids, {to_pool(pool), weights, view(name)}); },
      "table"_a, "ids"_a, "pool"_a = nb::none(), "weights"_a = nb::none());
  define(
      scope, "pad",
      "Cuts each list to `length`, or fills it up with `value`. Gives that and NAME.mask, which "
      "is 1.0 for the list's own entries.",
      [](const Variable& ids, int64_t length, int64_t value, bool keep_last, MaybeName name) {
        const nn::Padded padded = nn::pad(ids, length, {value, keep_last, view(name)});
        return std::pair(padded.values, padded.mask);
      },
      "ids"_a, "length"_a, nb::kw_only(), "value"_a = 0, "keep_last"_a = false);
  define(scope, "hash", "Spreads ids over all 64 bits, or over 0 to `buckets - 1`.",
         with_name(nn::hash), "ids"_a, "buckets"_a = nb::none(), nb::kw_only(), "seed"_a = 0);
  define(scope, "cross", "An id for each combination of two or more ids, broadcast together.",
         with_name(nn::cross), "ids"_a, "buckets"_a = nb::none());
  define(scope, "bucketize", "How many of the rising boundaries are at most x, as an id.",
         with_name(nn::bucketize), "x"_a, "boundaries"_a);
}

void bind_losses(nb::class_<Namespace>& scope) {
  define(scope, "sigmoid_cross_entropy", "The log loss of each element.",
         with_name(nn::sigmoid_cross_entropy), "logit"_a, "label"_a);
  define(scope, "softmax_cross_entropy",
         "The log loss of each sample. The label is a class, or a probability for each.",
         with_name(nn::softmax_cross_entropy), "logits"_a, "label"_a);
  define(scope, "binary_cross_entropy", "The log loss of each probability.",
         with_name(nn::binary_cross_entropy), "probability"_a, "label"_a);
  define(scope, "sampled_softmax_cross_entropy",
         "The log loss of each query with the row of its id, among rows that are drawn from the "
         "batch's ids, with the log Q correction.",
         with_name(nn::sampled_softmax_cross_entropy), "query"_a, "table"_a, "ids"_a,
         "negatives"_a = 1024, "temperature"_a = nb::none());
  define(scope, "squared_error", "The squared difference of each element.",
         with_name(nn::squared_error), "prediction"_a, "label"_a);

  using Metric = Entry<Variable (*)(const Variable&, const Variable&, const nn::MetricOptions&)>;
  const std::pair<Metric, const char*> metrics[] = {
      {{"auc", nn::auc, "A metric: the area under the ROC curve; NaN unless both classes occur."},
       "score"},
      {{"log_loss", nn::log_loss, "A metric, for one logit a sample or one a class."}, "logit"},
      {{"accuracy", nn::accuracy, "A metric, for one logit a sample or one a class."}, "logit"},
      {{"rmse", nn::rmse, "A metric: the root of the mean squared error."}, "prediction"},
      {{"normalized_entropy", nn::normalized_entropy,
        "A metric: the log loss over that of always predicting the mean label."},
       "logit"},
      {{"calibration", nn::calibration, "A metric: predicted positives over actual ones."},
       "logit"}};
  for (const auto& [entry, first] : metrics) {
    define(
        scope, entry.name, entry.doc,
        [function = entry.function](const Variable& x, const Variable& label, MaybeVariable weight,
                                    MaybeName name) {
          return function(x, label, {weight, view(name)});
        },
        nb::arg(first), "label"_a, nb::kw_only(), "weight"_a = nb::none());
  }
  const Entry<Variable (*)(const Variable&, const Variable&, int64_t, const nn::MetricOptions&)>
      rankings[] = {
          {"recall_at", nn::recall_at,
           "A metric: how often the label is among the k highest scores."},
          {"ndcg_at", nn::ndcg_at, "A metric: 1 / log2(1 + the label's rank), or 0 beyond k."}};
  for (const auto& entry : rankings) {
    define(
        scope, entry.name, entry.doc,
        [function = entry.function](const Variable& scores, const Variable& label, int64_t k,
                                    MaybeVariable weight, MaybeName name) {
          return function(scores, label, k, {weight, view(name)});
        },
        "scores"_a, "label"_a, "k"_a, nb::kw_only(), "weight"_a = nb::none());
  }
  define(
      scope, "group_auc",
      "A metric of evaluate: the mean AUC of the groups with both classes, weighted by their "
      "samples.",
      [](const Variable& score, const Variable& label, const Variable& group, MaybeVariable weight,
         MaybeName name) { return nn::group_auc(score, label, group, {weight, view(name)}); },
      "score"_a, "label"_a, "group"_a, nb::kw_only(), "weight"_a = nb::none());
  define(scope, "in_batch_softmax",
         "The log loss of each query with its own item among those of its batch, with the log Q "
         "correction. Items with its own item's id are not its negatives.",
         with_name(nn::in_batch_softmax), "query"_a, "item"_a, "ids"_a);
  define(
      scope, "in_batch_accuracy",
      "A metric: how often a query scores its own item above the others of its batch.",
      [](const Variable& query, const Variable& item, const Variable& ids, MaybeVariable weight,
         MaybeName name) { return nn::in_batch_accuracy(query, item, ids, {weight, view(name)}); },
      "query"_a, "item"_a, "ids"_a, nb::kw_only(), "weight"_a = nb::none());
}

}  // namespace

void bind_nn(nb::module_& module) {
  bind_variable_operators();
  nb::class_<Namespace> scope(module, "nn");
  bind_elements(scope);
  bind_choices(scope);
  bind_shapes(scope);
  bind_layers(scope);
  bind_compound_layers(scope);
  bind_ids(scope);
  bind_losses(scope);
}

}  // namespace cleave::python
