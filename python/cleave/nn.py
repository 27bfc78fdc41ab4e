"""The functions that models are built from.

Each adds ops to its arguments' program, and returns the result under `name` if that is given.
One that raises adds nothing. A negative axis counts from the end.
"""

from cleave._core import nn as _nn

# Elements
constant = _nn.constant
identity = _nn.identity
stop_gradient = _nn.stop_gradient
cast = _nn.cast
ones_like = _nn.ones_like
relu = _nn.relu
gelu = _nn.gelu
sigmoid = _nn.sigmoid
logit = _nn.logit
tanh = _nn.tanh
softplus = _nn.softplus
exp = _nn.exp
log = _nn.log
log1p = _nn.log1p
sqrt = _nn.sqrt
square = _nn.square
abs = _nn.abs
power = _nn.power
silu = _nn.silu
leaky_relu = _nn.leaky_relu
clip = _nn.clip
where = _nn.where
if_training = _nn.if_training
add = _nn.add
subtract = _nn.subtract
multiply = _nn.multiply
divide = _nn.divide
maximum = _nn.maximum
minimum = _nn.minimum
equal = _nn.equal
not_equal = _nn.not_equal
greater = _nn.greater
less = _nn.less

# Shapes
reshape = _nn.reshape
flatten = _nn.flatten
expand_dims = _nn.expand_dims
transpose = _nn.transpose
concat = _nn.concat
slice = _nn.slice
take = _nn.take
stack = _nn.stack
split = _nn.split
gather = _nn.gather

# Sums, products and layers
sum = _nn.sum
mean = _nn.mean
max = _nn.max
min = _nn.min
cumsum = _nn.cumsum
einsum = _nn.einsum
matmul = _nn.matmul
linear = _nn.linear
layer_norm = _nn.layer_norm
rms_norm = _nn.rms_norm
normalize = _nn.normalize
batch_norm = _nn.batch_norm
prelu = _nn.prelu
dice = _nn.dice
attention = _nn.attention
gru = _nn.gru
dropout = _nn.dropout
softmax = _nn.softmax
log_softmax = _nn.log_softmax
argmax = _nn.argmax

# Ids and lists
lookup = _nn.lookup
pad = _nn.pad
hash = _nn.hash
cross = _nn.cross
bucketize = _nn.bucketize
sample_index = _nn.sample_index

# Losses, for each sample
sigmoid_cross_entropy = _nn.sigmoid_cross_entropy
softmax_cross_entropy = _nn.softmax_cross_entropy
binary_cross_entropy = _nn.binary_cross_entropy
squared_error = _nn.squared_error
in_batch_softmax = _nn.in_batch_softmax
sampled_softmax_cross_entropy = _nn.sampled_softmax_cross_entropy

# Metrics, over all batches and trainers
metric = _nn.metric
auc = _nn.auc
group_auc = _nn.group_auc
normalized_entropy = _nn.normalized_entropy
recall_at = _nn.recall_at
ndcg_at = _nn.ndcg_at
log_loss = _nn.log_loss
accuracy = _nn.accuracy
rmse = _nn.rmse
calibration = _nn.calibration
in_batch_accuracy = _nn.in_batch_accuracy
