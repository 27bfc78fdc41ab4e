#include "engine/build/nn.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "framework/base/error.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;
using MaybeName = const std::optional<std::string>&;
using MaybeVariable = const std::optional<Variable>&;
using Axes = const std::optional<std::variant<int64_t, Ints>>&;
using Binary = Variable (*)(const Operand&, const Operand&, nn::Name);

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

Operand to_operand(nb::handle object, const Variable& beside) {
  if (nb::isinstance<Variable>(object)) return nb::cast<Variable>(object);
  // Such as `x * (a == b)`, which would silently be 0.
  if (nb::isinstance<nb::bool_>(object)) {
    fail("the operand of '{}' is a bool; to compare elements, use nn.equal or nn.not_equal",
         beside.name());
  }
  if (nb::isinstance<nb::float_>(object)) return nb::cast<double>(object);
  const Tensor value =
      to_tensor(object, beside.type().dtype, fmt::format("the operand of '{}'", beside.name()));
  if (value.shape().rank() > 0) return nn::constant(beside.builder(), value);
  return value.dtype() == DType::kInt64 ? Operand(value.item<int64_t>()) : value.item<float>();
}

// Either may be a number or an array.
Variable apply(Binary function, nb::handle a, nb::handle b, nn::Name name) {
  const nb::handle variable = nb::isinstance<Variable>(a) ? a : b;
  if (!nb::isinstance<Variable>(variable)) fail("one of the two operands must be a Variable");
  const auto beside = nb::cast<Variable>(variable);
  return beside.builder().atomically([&] {
    const Operand left = to_operand(a, beside);
    return function(left, to_operand(b, beside), name);
  });
}

Variable product(const Operand& a, const Operand& b, nn::Name name) {
  const auto* left = std::get_if<Variable>(&a.value());
  const auto* right = std::get_if<Variable>(&b.value());
  if (left == nullptr || right == nullptr) fail("matmul: a number is multiplied with *");
  return nn::matmul(*left, *right, {.name = name});
}

void bind_operators() {
  auto variable = nb::borrow<nb::class_<Variable>>(nb::type<Variable>());
  const std::pair<const char*, Binary> operators[] = {{"add", nn::add},
                                                      {"sub", nn::subtract},
                                                      {"mul", nn::multiply},
                                                      {"truediv", nn::divide},
                                                      {"matmul", product}};
  for (const auto& [stem, function] : operators) {
    for (const bool reflected : {false, true}) {
      variable.def(fmt::format("__{}{}__", reflected ? "r" : "", stem).c_str(),
                   [function = function, reflected](nb::handle_t<Variable> self, nb::handle other) {
                     return reflected ? apply(function, other, self, {})
                                      : apply(function, self, other, {});
                   });
    }
  }
  variable.def("__neg__", [](const Variable& self) { return -self; });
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
          if (axis) axes = axis->index() == 0 ? Ints{std::get<0>(*axis)} : std::get<1>(*axis);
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
  fail("lookup: pool must be 'sum', 'mean' or None, got '{}'", *pool);
}

void bind_ids(nb::class_<Namespace>& scope) {
  define(
      scope, "lookup",
      "The rows of a table or a matrix, times `weights`. `pool` is 'sum' or 'mean', over the last "
      "axis of the ids; a mean leaves padding out and divides by the sum of the weights.",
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
  define(scope, "squared_error", "The squared difference of each element.",
         with_name(nn::squared_error), "prediction"_a, "label"_a);

  using Metric = Entry<Variable (*)(const Variable&, const Variable&, const nn::MetricOptions&)>;
  const std::pair<Metric, const char*> metrics[] = {
      {{"auc", nn::auc, "A metric: the area under the ROC curve; NaN unless both classes occur."},
       "score"},
      {{"log_loss", nn::log_loss, "A metric, for one logit a sample or one a class."}, "logit"},
      {{"accuracy", nn::accuracy, "A metric, for one logit a sample or one a class."}, "logit"},
      {{"rmse", nn::rmse, "A metric: the root of the mean squared error."}, "prediction"},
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
  bind_operators();
  nb::class_<Namespace> scope(module, "nn");
  bind_elements(scope);
  bind_shapes(scope);
  bind_layers(scope);
  bind_ids(scope);
  bind_losses(scope);
}

}  // namespace cleave::python
