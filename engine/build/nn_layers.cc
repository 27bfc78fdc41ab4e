// The part of nn.h on sums, products, layers, ids and lists.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "engine/build/nn_support.h"
#include "framework/ir/structural_ops.h"

namespace cleave::nn {

using detail::compose;
using detail::last_length;
using detail::op;
using detail::shaped;

namespace {

Ints sorted_axes(const Variable& x, const std::optional<Ints>& given) {
  const int rank = x.shape().rank();
  Ints axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  if (!given) return axes;
  axes = *given;
  for (int64_t& axis : axes) axis = detail::to_axis(axis, rank);
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) fail("an axis is named twice");
  return axes;
}

bool includes(const Ints& axes, int64_t axis) { return std::ranges::binary_search(axes, axis); }

// The sum, divided by `divisor`. The op that removes the batch axis, if any does, comes last.
Variable total(Variable x, Ints axes, bool keepdims, double divisor = 1, Name name = {}) {
  if (math::is_ragged(x.type()) && includes(axes, 1)) {
    if (axes.size() == 1 && !keepdims && divisor == 1) return op("pool", {x}, {}, name);
    x = expand_dims(op("pool", {x}), 1);
  }
  Attrs attrs{{"axes", std::move(axes)}};
  if (keepdims) attrs.set("keepdims", true);
  if (divisor != 1) attrs.set("scale", 1 / divisor);
  return op("reduce_sum", {x}, attrs, name);
}

Variable weighted(const Variable& x, const Variable& weight) {
  const Variable product = x * weight;
  if (product.type() != x.type()) {
    fail("the weight {} does not broadcast to the value", to_string(weight.type()));
  }
  return product;
}

// The number of elements that a sum along the axes adds up for each one of `covered`, which has the
// same rank. Nothing if that is not known before running.
std::optional<double> repeats(const Shape& shape, const Ints& axes, const Shape& covered) {
  double count = 1;
  for (const int64_t axis : axes) {
    const int64_t length = shape[static_cast<int>(axis)];
    if (length == covered[static_cast<int>(axis)]) continue;
    if (length < 0) return std::nullopt;
    count *= static_cast<double>(length);
  }
  return count;
}

Variable weighted_mean(const Variable& x, const Ints& axes, const ReduceOptions& options) {
  Variable weight = options.weight ? detail::aligned_weight(*options.weight, x) : ones_like(x);
  const Variable terms = options.weight ? weighted(x, weight) : x;
  std::optional<double> divisor;
  if (weight.shape().rank() == x.shape().rank()) divisor = repeats(x.shape(), axes, weight.shape());
  if (!divisor) weight = ones_like(x) * weight;
  return op(ops::kNormalize,
            {total(terms, axes, options.keepdims, divisor.value_or(1)),
             total(weight, axes, options.keepdims)},
            {}, options.name);
}

std::vector<Variable> with_weight(const Variable& x, const std::optional<Variable>& weight) {
  return weight ? std::vector{x, *weight} : std::vector{x};
}

Variable matrix_product(const Variable& a, const Variable& b, bool transpose_b, Name name) {
  const Shape left = a.shape();
  const Shape right = b.shape();
  Attrs attrs;
  if (transpose_b) attrs.set("transpose_b", true);
  if (right.rank() == 2 && right.is_static()) return op("matmul", {a, b}, attrs, name);
  if (right.rank() == 2 && left.rank() == 2 && left.has_batch() && transpose_b) {
    return op(ops::kPairwiseDot, {a, b}, {}, name);
  }
  if (left.rank() == 2 && left.has_batch() && right.rank() > 2) {
    fail("this would cross two batch axes; give the first value {} axes", right.rank());
  }
  return op("batch_matmul", {a, b}, attrs, name);
}

// 1 for each id that is not padding, or its weight. Nothing if that is all ones.
std::optional<Variable> id_weights(const Variable& table, const Variable& ids,
                                   const std::optional<Variable>& weights) {
  const auto padding = table.var().padding_id();
  if (!padding) return weights;
  const Variable present = not_equal(ids, *padding);
  return weights ? present * *weights : present;
}

Variable greatest_row(const Variable& table, const Variable& ids, const Variable& rows) {
  const ExtremeOptions of_ids{.axes = {ids.shape().rank() - 1}};
  const std::optional<Variable> present = id_weights(table, ids, {});
  if (!present) return max(rows, of_ids);
  const Variable mask = expand_dims(*present, -1);
  return where(max(mask, of_ids),
               max(where(mask, rows, std::numeric_limits<float>::lowest()), of_ids), 0);
}

}  // namespace

int64_t detail::last_length(const Variable& x) {
  const Shape shape = x.shape();
  if (shape.rank() == 0 || shape.back() < 0) {
    fail("the last axis must have a known length; nn.expand_dims adds one of length 1");
  }
  return shape.back();
}

Variable sum(const Variable& x, const ReduceOptions& options) {
  return compose("sum", with_weight(x, options.weight), [&] {
    const Ints axes = sorted_axes(x, options.axes);
    const Variable terms =
        options.weight ? weighted(x, detail::aligned_weight(*options.weight, x)) : x;
    return total(terms, axes, options.keepdims, 1, options.name);
  });
}

Variable mean(const Variable& x, const ReduceOptions& options) {
  return compose("mean", with_weight(x, options.weight), [&] {
    const Ints axes = sorted_axes(x, options.axes);
    const Shape shape = x.shape();
    Shape counted;
    for (const int64_t length : shape) counted.push_back(length == kBatch ? kBatch : 1);
    const std::optional<double> divisor = repeats(shape, axes, counted);
    if (options.weight || !divisor) return weighted_mean(x, axes, options);
    if (!shape.has_batch() || !includes(axes, 0)) {
      return total(x, axes, options.keepdims, *divisor, options.name);
    }
    return op(ops::kNormalize, {total(x, axes, options.keepdims, *divisor), op(ops::kCount, {x})},
              {}, options.name);
  });
}

Variable matmul(const Variable& a, const Variable& b, const MatmulOptions& options) {
  return compose("matmul", {a, b}, [&] {
    const int left_rank = a.shape().rank();
    const int right_rank = b.shape().rank();
    if (left_rank == 0 || right_rank == 0) fail("a scalar is multiplied with *");
    if (right_rank > 1 && (left_rank > 1 || right_rank == 2)) {
      return matrix_product(a, b, options.transpose_b, options.name);
    }
    // A vector is a matrix of one column, or on the left of one row, and then loses that axis.
    const bool column = right_rank == 1;
    const Variable product = column ? matrix_product(a, expand_dims(b, 1), false, {})
                                    : matrix_product(expand_dims(a, 0), b, options.transpose_b, {});
    Ints shape = math::to_ints(product.shape());
    shape.erase(shape.end() - (column ? 1 : 2));
    return op("reshape", {product}, {{"shape", shape}}, options.name);
  });
}

Variable linear(const Variable& x, int64_t units, const LinearOptions& options) {
  return compose("linear", {x}, [&] {
    if (units < 1) fail("units must be at least 1, got {}", units);
    Builder builder = x.builder();
    const std::string name = builder.new_name(options.name, "linear");
    const Variable weight = builder.parameter(name + ".weight", {last_length(x), units},
                                              {options.init, options.trainable});
    if (!options.bias) return op("matmul", {x, weight}, {}, name);
    const Variable bias =
        builder.parameter(name + ".bias", {units}, {options.bias_init, options.trainable});
    return add(op("matmul", {x, weight}), bias, name);
  });
}

Variable dropout(const Variable& x, double rate, Name name) {
  return compose("dropout", {x},
                 [&] { return multiply(x, op("dropout_mask", {x}, {{"rate", rate}}), name); });
}

Variable softmax(const Variable& x, const std::optional<Variable>& mask, Name name) {
  if (!mask) return op("softmax", {x}, {}, name);
  return compose("softmax", {x, *mask}, [&] {
    Variable whole = detail::as_float(*mask);
    if (whole.type() != x.type()) whole = ones_like(x) * whole;
    return op("softmax", {x, whole}, {}, name);
  });
}

Variable log_softmax(const Variable& x, Name name) { return op("log_softmax", {x}, {}, name); }
Variable argmax(const Variable& x, Name name) { return op("argmax", {x}, {}, name); }

Variable lookup(const Variable& table, const Variable& ids, const LookupOptions& options) {
  if (options.pool == Pool::kNone && !options.weights) {
    return op(ops::kLookup, {table, ids}, {}, options.name);
  }
  return compose("lookup", {table, ids}, [&] {
    Variable rows = op(ops::kLookup, {table, ids});
    if (options.weights) {
      const Type expected = math::with_dtype(ids.type(), DType::kFloat32);
      if (options.weights->type() != expected) {
        fail("the weights must be {}, got {}", to_string(expected),
             to_string(options.weights->type()));
      }
      const Variable column = expand_dims(*options.weights, -1);
      if (options.pool == Pool::kNone) return multiply(rows, column, options.name);
      rows = rows * column;
    }
    if (ids.shape().rank() == 0 || ids.shape().back() == kBatch) {
      fail("pooling needs several ids a sample: [None, n] or [None, None]");
    }
    const Ints axes{ids.shape().rank() - 1};
    if (options.pool == Pool::kSum) return total(rows, axes, false, 1, options.name);
    if (options.pool == Pool::kMax)
      return detail::named(greatest_row(table, ids, rows), options.name);
    const std::optional<Variable> counted = id_weights(table, ids, options.weights);
    const Variable count = total(expand_dims(counted ? *counted : ones_like(ids), -1), axes, false);
    return op(ops::kNormalize, {total(rows, axes, false), count}, {}, options.name);
  });
}

Padded pad(const Variable& lists, int64_t length, const PadOptions& options) {
  std::optional<Variable> mask;
  const Variable values = compose("pad", {lists}, [&] {
    Attrs attrs{{"length", length}};
    if (options.keep_last) attrs.set("keep_last", true);
    Attrs filled = attrs;
    if (options.value != 0) filled.set("value", options.value);
    const Variable padded = op("pad", {lists}, filled, options.name);
    const Variable firsts = lists.shape().rank() == 2 ? lists : slice(flatten(lists), 2, 0, 1);
    mask =
        op("pad", {ones_like(shaped(firsts, {kBatch, kDynamic}))}, attrs, padded.name() + ".mask");
    return padded;
  });
  return {values, *mask};
}

Variable hash(const Variable& ids, std::optional<int64_t> buckets, int64_t seed, Name name) {
  Attrs attrs{{"seed", seed}};
  if (buckets) attrs.set("buckets", *buckets);
  return op("hash", {ids}, attrs, name);
}

Variable cross(const std::vector<Variable>& ids, std::optional<int64_t> buckets, Name name) {
  return compose("cross", ids, [&] {
    if (ids.size() < 2) fail("needs at least two variables");
    Variable crossed = ids.front();
    for (size_t i = 1; i < ids.size(); ++i) {
      crossed = op("cross", {crossed, ids[i]}, {}, i + 1 == ids.size() && !buckets ? name : Name());
    }
    return buckets ? hash(crossed, buckets, 0, name) : crossed;
  });
}

Variable bucketize(const Variable& x, const Reals& boundaries, Name name) {
  return op("bucketize", {x}, {{"boundaries", boundaries}}, name);
}

Variable sample_index(const Variable& x, Name name) { return op(ops::kSampleIndex, {x}, {}, name); }

}  // namespace cleave::nn
