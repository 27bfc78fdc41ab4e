#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "engine/build/builder.h"

namespace cleave {

// A variable, or a number that takes the dtype of the variable beside it.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor): these make `2 * x` work.
  Operand(Variable variable) : value_(std::move(variable)) {}
  Operand(double number) : value_(number) {}
  template <std::integral Integer>
  Operand(Integer number) : value_(static_cast<int64_t>(number)) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] const std::variant<Variable, double, int64_t>& value() const { return value_; }

 private:
  std::variant<Variable, double, int64_t> value_;
};

// These broadcast as NumPy does, except that the batch axis must stay first.
Variable operator+(const Operand& a, const Operand& b);
Variable operator-(const Operand& a, const Operand& b);
Variable operator*(const Operand& a, const Operand& b);
Variable operator/(const Operand& a, const Operand& b);
Variable operator-(const Variable& x);

// Each function adds ops to its arguments' program, and returns the result under `name` if that is
// given. One that throws adds nothing. A negative axis counts from the end.
namespace nn {

using Name = std::string_view;

// Elements.

Variable constant(Builder builder, const Tensor& value, Name name = {});
Variable identity(const Variable& x, Name name = {});
Variable stop_gradient(const Variable& x, Name name = {});
// To int64, it rounds towards zero.
Variable cast(const Variable& x, DType dtype, Name name = {});
// float32 ones.
Variable ones_like(const Variable& x, Name name = {});

Variable relu(const Variable& x, Name name = {});
Variable gelu(const Variable& x, Name name = {});
Variable sigmoid(const Variable& x, Name name = {});
// The inverse of sigmoid, kept finite at 0 and 1.
Variable logit(const Variable& x, Name name = {});
Variable tanh(const Variable& x, Name name = {});
Variable softplus(const Variable& x, Name name = {});
Variable exp(const Variable& x, Name name = {});
Variable log(const Variable& x, Name name = {});
Variable log1p(const Variable& x, Name name = {});
Variable sqrt(const Variable& x, Name name = {});
Variable square(const Variable& x, Name name = {});
Variable abs(const Variable& x, Name name = {});

Variable power(const Variable& x, double exponent, Name name = {});
Variable silu(const Variable& x, Name name = {});
Variable leaky_relu(const Variable& x, double slope = 0.01, Name name = {});
// A missing or infinite bound is none.
Variable clip(const Variable& x, std::optional<double> low, std::optional<double> high,
              Name name = {});
// a where the condition is not 0, and otherwise b. What is not chosen need not be finite.
Variable where(const Variable& condition, const Operand& a, const Operand& b, Name name = {});
// The first in a step, and the second while evaluating and predicting.
Variable if_training(const Variable& training, const Variable& otherwise, Name name = {});

Variable add(const Operand& a, const Operand& b, Name name = {});
Variable subtract(const Operand& a, const Operand& b, Name name = {});
Variable multiply(const Operand& a, const Operand& b, Name name = {});
Variable divide(const Operand& a, const Operand& b, Name name = {});
Variable maximum(const Operand& a, const Operand& b, Name name = {});
Variable minimum(const Operand& a, const Operand& b, Name name = {});
// These give 1 or 0, as float32.
Variable equal(const Operand& a, const Operand& b, Name name = {});
Variable not_equal(const Operand& a, const Operand& b, Name name = {});
Variable greater(const Operand& a, const Operand& b, Name name = {});
Variable less(const Operand& a, const Operand& b, Name name = {});

// Shapes.

// The axes of unknown length stay first, as -1 or their own marks; one other -1 takes what is left.
Variable reshape(const Variable& x, const Ints& shape, Name name = {});
// Joins all axes after the batch, or after the list.
Variable flatten(const Variable& x, Name name = {});
// Adds an axis of length 1.
Variable expand_dims(const Variable& x, int64_t axis, Name name = {});
// Without `axes`, swaps the last two.
Variable transpose(const Variable& x, const std::optional<Ints>& axes = {}, Name name = {});
Variable concat(const std::vector<Variable>& parts, int64_t axis = -1, Name name = {});
// Negative places count from the end.
Variable slice(const Variable& x, int64_t axis, int64_t start, std::optional<int64_t> stop = {},
               Name name = {});
Variable take(const Variable& x, int64_t axis, const Ints& indices, Name name = {});
// Along a new axis.
Variable stack(const std::vector<Variable>& parts, int64_t axis = 1, Name name = {});
// Into so many equal parts, or into parts of these sizes. They are named NAME.0, NAME.1, ...
std::vector<Variable> split(const Variable& x, const std::variant<int64_t, Ints>& sizes,
                            int64_t axis = -1, Name name = {});
// As NumPy's take_along_axis. The indices are from 0.
Variable gather(const Variable& x, int64_t axis, const Variable& indices, Name name = {});

// Sums and products.

struct ReduceOptions {
  std::optional<Ints> axes;  // by default all
  bool keepdims = false;
  // Broadcast to x, or one number per sample. A mean is then divided by the sum of the weights.
  std::optional<Variable> weight;
  Name name;
};

Variable sum(const Variable& x, const ReduceOptions& options = {});
// The mean of nothing, or with weights that add up to 0, is 0.
Variable mean(const Variable& x, const ReduceOptions& options = {});

struct ExtremeOptions {
  Ints axes;  // of known length, or that of a list
  bool keepdims = false;
  Name name;
};

// The first of equals gets the gradient. An empty list gives 0.
Variable max(const Variable& x, const ExtremeOptions& options);
Variable min(const Variable& x, const ExtremeOptions& options);
Variable cumsum(const Variable& x, int64_t axis, Name name = {});
// As NumPy's, without a letter twice in one operand. Operands are multiplied from left to right.
Variable einsum(std::string_view equation, const std::vector<Variable>& operands, Name name = {});

struct MatmulOptions {
  // With two [batch, k] values, this pairs each sample with every other: [batch, ?].
  bool transpose_b = false;
  Name name;
};

// As NumPy's.
Variable matmul(const Variable& a, const Variable& b, const MatmulOptions& options = {});

// Layers.

struct LinearOptions {
  Name name;
  bool bias = true;
  std::optional<Initializer> init;  // by default Xavier's uniform
  std::optional<Initializer> bias_init;
  bool trainable = true;
};

// Makes the parameters NAME.weight [last axis of x, units] and NAME.bias [units].
Variable linear(const Variable& x, int64_t units, const LinearOptions& options = {});
// Over the last axis. Makes the parameters NAME.weight and NAME.bias.
Variable layer_norm(const Variable& x, double epsilon = 1e-5, Name name = {});
// Over the last axis. Makes the parameter NAME.weight.
Variable rms_norm(const Variable& x, double epsilon = 1e-6, Name name = {});
// Divides by the length along the axis, or by epsilon if that is more.
Variable normalize(const Variable& x, int64_t axis = -1, double epsilon = 1e-12, Name name = {});
// Standardises each place of the last axis over the batch and the other axes. Makes NAME.weight and
// NAME.bias, and NAME.running_mean and NAME.running_var, which evaluating and predicting use.
Variable batch_norm(const Variable& x, double momentum = 0.1, double epsilon = 1e-5,
                    Name name = {});
// Makes NAME.weight, a slope below 0 for each place of the last axis.
Variable prelu(const Variable& x, Name name = {});
// DIN's activation. Makes NAME.alpha, and the running figures of a batch_norm.
Variable dice(const Variable& x, Name name = {});

struct AttentionOptions {
  int64_t heads = 1;
  std::optional<Variable> mask;  // [batch, keys] or [batch, queries, keys]; 0 hides a key
  bool causal = false;           // the last query is at the last key, and none sees a later one
  double dropout = 0;
  Name name;
};

// Scaled dot-product attention on [batch, length, width]. A query can be [batch, width] too.
Variable attention(const Variable& query, const Variable& key, const Variable& value,
                   const AttentionOptions& options = {});
// PyTorch's: the state after each step of [batch, length, width]. Where the mask is 0, the state
// stays. Makes NAME.weight_ih, NAME.weight_hh, NAME.bias_ih and NAME.bias_hh.
Variable gru(const Variable& x, int64_t units, const std::optional<Variable>& mask = {},
             Name name = {});
// Does nothing while evaluating and predicting.
Variable dropout(const Variable& x, double rate, Name name = {});
// Over the last axis. Where the mask is 0 the result is 0, even if that is a whole row.
Variable softmax(const Variable& x, const std::optional<Variable>& mask = {}, Name name = {});
Variable log_softmax(const Variable& x, Name name = {});
Variable argmax(const Variable& x, Name name = {});

// Ids and lists.

enum class Pool : uint8_t { kNone, kSum, kMean, kMax };

struct LookupOptions {
  // Over the last axis of the ids. Padding is left out, and a mean divides by the sum of the
  // weights.
  Pool pool = Pool::kNone;
  std::optional<Variable> weights;  // one for each id
  Name name;
};

// The rows of a table, or of a matrix of known shape.
Variable lookup(const Variable& table, const Variable& ids, const LookupOptions& options = {});

struct PadOptions {
  int64_t value = 0;
  bool keep_last = false;  // of a list that is too long
  Name name;               // the mask is NAME.mask
};

struct Padded {
  Variable values;
  Variable mask;  // float32[batch, length]: 1 for an entry of the list, 0 for filling
};

Padded pad(const Variable& lists, int64_t length, const PadOptions& options = {});
// Spreads ids over all 64 bits, or over 0 to buckets - 1.
Variable hash(const Variable& ids, std::optional<int64_t> buckets = {}, int64_t seed = 0,
              Name name = {});
// An id for each combination of two or more ids, which are broadcast together.
Variable cross(const std::vector<Variable>& ids, std::optional<int64_t> buckets = {},
               Name name = {});
// How many of the rising boundaries are at most x.
Variable bucketize(const Variable& x, const Reals& boundaries, Name name = {});
// int64[batch] of 0, 1, 2, ...: the labels for in-batch negatives. It mixes samples.
Variable sample_index(const Variable& x, Name name = {});

// Losses, for each sample. Labels may be float32 or int64. Where a loss or a metric takes logits, a
// value that the program has made a probability of is taken as one.

Variable sigmoid_cross_entropy(const Variable& logit, const Variable& label, Name name = {});
// The label is a class, with or without a last axis of length 1, and the result has its shape.
// Or it is probabilities in the shape of the logits, and the result lacks the last axis.
Variable softmax_cross_entropy(const Variable& logits, const Variable& label, Name name = {});
Variable binary_cross_entropy(const Variable& probability, const Variable& label, Name name = {});
Variable squared_error(const Variable& prediction, const Variable& label, Name name = {});
// [batch]: the cross entropy of each query, [batch, k], with its own item among the items of its
// batch. `ids` names each item, and copies of a sample's own are not its negatives. For the log Q
// correction, training counts the ids in the table NAME.seen. It mixes samples.
Variable in_batch_softmax(const Variable& query, const Variable& item, const Variable& ids,
                          Name name = {});
// The cross entropy of each query, [batch, ..., k], with the row of its id among so many rows that
// are drawn from the batch's ids. It is 0 for the table's padding id. The log Q correction and
// NAME.seen are as above. With a temperature, a score is the cosine over that, and otherwise the
// dot product.
Variable sampled_softmax_cross_entropy(const Variable& query, const Variable& table,
                                       const Variable& ids, int64_t negatives = 1024,
                                       std::optional<double> temperature = {}, Name name = {});

// Metrics, which are reported over all batches and trainers. Each is named after its function if no
// name is given and that one is free. One whose samples have no weight is NaN.

struct MetricOptions {
  std::optional<Variable> weight;
  Name name;
};

// Reports a scalar that is computed from sums and means over the batch.
Variable metric(const Variable& x, Name name = {});
// The score may be a logit or a probability. NaN unless both classes occur.
Variable auc(const Variable& score, const Variable& label, const MetricOptions& options = {});
// The mean AUC of the groups that have both classes, weighted by their samples. It keeps every
// score, so only `evaluate` reports it.
Variable group_auc(const Variable& score, const Variable& label, const Variable& group,
                   const MetricOptions& options = {});
// The log loss over that of always predicting the mean label.
Variable normalized_entropy(const Variable& logit, const Variable& label,
                            const MetricOptions& options = {});
// Of the label's class among the k of highest score. Of equal scores, the earlier is higher.
Variable recall_at(const Variable& scores, const Variable& label, int64_t k,
                   const MetricOptions& options = {});
Variable ndcg_at(const Variable& scores, const Variable& label, int64_t k,
                 const MetricOptions& options = {});
// For these two, one logit a sample is binary, and more are classes.
Variable log_loss(const Variable& logit, const Variable& label, const MetricOptions& options = {});
Variable accuracy(const Variable& logit, const Variable& label, const MetricOptions& options = {});
Variable rmse(const Variable& prediction, const Variable& label, const MetricOptions& options = {});
// The sum of the predicted probabilities over that of the labels.
Variable calibration(const Variable& logit, const Variable& label,
                     const MetricOptions& options = {});
// How often a query scores its own item above the others of its batch. It mixes samples.
Variable in_batch_accuracy(const Variable& query, const Variable& item, const Variable& ids,
                           const MetricOptions& options = {});

}  // namespace nn
}  // namespace cleave
