"""Each function of `nn` beside the same thing in NumPy, on one set of inputs."""

import math
from types import SimpleNamespace

import numpy as np

import cleave
from cleave import nn

SHAPES = {"x": [3], "y": [3], "stack": [2, 3], "column": [1], "mask": [3], "label": [1]}
MATRIX = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


def draw(samples):
    rng = np.random.default_rng(samples)
    feed = {name: rng.normal(size=[samples, *shape]) for name, shape in SHAPES.items()}
    feed["mask"] = rng.integers(2, size=(samples, 3)) * (np.arange(samples) > 0)[:, None]
    feed["label"] = np.arange(samples)[:, None] % 2
    feed["weight"] = rng.uniform(0.5, 2, size=(samples, 1))
    feed = {name: value.astype(np.float32) for name, value in feed.items()}
    feed["ids"] = rng.integers(5, size=(samples, 2))
    feed["keys"] = rng.integers(-(2**63), 2**63, size=(samples, 2))
    feed["classes"] = rng.integers(3, size=samples)
    offsets = np.cumsum([0, *(np.arange(samples) % 4)])
    feed["lists"] = cleave.Ragged(rng.integers(5, size=offsets[-1]), offsets)
    feed["amounts"] = cleave.Ragged(rng.uniform(0.5, 2, offsets[-1]).astype(np.float32), offsets)
    return feed


def declare():
    variables = {name: cleave.input(name, [None, *shape]) for name, shape in SHAPES.items()}
    return SimpleNamespace(
        **variables,
        weight=cleave.input("weight", [None, 1]),
        ids=cleave.input("ids", [None, 2], "int64"),
        keys=cleave.input("keys", [None, 2], "int64"),
        classes=cleave.input("classes", [None], "int64"),
        lists=cleave.input("lists", [None, None], "int64"),
        amounts=cleave.input("amounts", [None, None]),
        matrix=cleave.parameter("matrix", [5, 3], MATRIX),
    )


def arrays(feed):
    """The feed for the NumPy side: floats as float64, and an array for each list."""

    def widened(array):
        return array.astype(np.float64) if array.dtype == np.float32 else array

    def split(value):
        return np.split(widened(value.values), value.offsets[1:-1])

    return SimpleNamespace(
        matrix=widened(MATRIX),
        **{k: split(v) if isinstance(v, cleave.Ragged) else widened(v) for k, v in feed.items()},
    )


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, mask=1):
    powers = np.exp(x) * mask
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)


def log_loss(logit, label):
    return -label * np.log(sigmoid(logit)) - (1 - label) * np.log(1 - sigmoid(logit))


def loss_among_distinct_items(v):
    """With no counts yet, each distinct item of the batch is one class."""
    scores = v.x @ v.matrix[np.unique(v.classes)].T
    own = np.unique(v.classes, return_inverse=True)[1]
    return -np.log(softmax(scores))[np.arange(len(own)), own]


def class_loss(v):
    return -np.log(softmax(v.x))[np.arange(len(v.x)), v.classes]


def mix(ids):
    """SplitMix64's finalizer."""
    x = np.array(ids, ndmin=1).astype(np.uint64)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (x ^ x >> np.uint64(31)).astype(np.int64)


def pooled(v, weighted, mean):
    weights = v.amounts if weighted else [np.ones(len(ids)) for ids in v.lists]
    pairs = zip(v.lists, weights, strict=True)
    return [w @ v.matrix[ids] / (w.sum() if mean and len(w) else 1) for ids, w in pairs]


def padded(lists, length, value=0):
    def fill(entries):
        widths = [(0, length - len(entries))] + [(0, 0)] * (entries.ndim - 1)
        return np.pad(entries, widths, constant_values=value)

    return [fill(entries[:length]) for entries in lists]


def attended(query, key, value, mask=1):
    return softmax(query @ key.swapaxes(-1, -2) / query.shape[-1] ** 0.5, mask) @ value


def ranks(v):
    return (np.argsort(-v.mask, 1, kind="stable") == v.classes[:, None]).argmax(1)


def both(expression):
    return expression, expression


def unary(name, reference, argument=lambda v: v.x):
    return lambda v: getattr(nn, name)(argument(v)), lambda v: reference(argument(v))


def binary(name, reference):
    return lambda v: getattr(nn, name)(v.x, v.mask), lambda v: reference(v.x, v.mask) * 1.0


def einsum(equation, *names):
    def call(library):
        return lambda v: library.einsum(equation, *(getattr(v, name) for name in names))

    return call(nn), call(np)


def rows(v):
    return nn.lookup(v.matrix, v.lists)


ELEMENTS = {
    "identity": unary("identity", lambda x: x),
    "stop_gradient": unary("stop_gradient", lambda x: x),
    "ones_like": unary("ones_like", np.ones_like),
    "relu": unary("relu", lambda x: np.maximum(x, 0)),
    "gelu": unary("gelu", lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
    "sigmoid": unary("sigmoid", sigmoid),
    "logit": (
        lambda v: nn.logit(nn.sigmoid(v.x) * 0.5),
        lambda v: -np.log(2 / sigmoid(v.x) - 1),
    ),
    "logit of a sigmoid": (lambda v: nn.logit(nn.sigmoid(v.x * 50)), lambda v: v.x * 50),
    "tanh": unary("tanh", np.tanh),
    "softplus": unary("softplus", lambda x: np.logaddexp(x, 0), lambda v: v.x * 100),
    "exp": unary("exp", np.exp),
    "log": unary("log", np.log, lambda v: v.weight),
    "log1p": unary("log1p", np.log1p, lambda v: v.weight),
    "sqrt": unary("sqrt", np.sqrt, lambda v: v.weight),
    "square": unary("square", np.square),
    "abs": unary("abs", np.abs),
    "silu": unary("silu", lambda x: x * sigmoid(x)),
    "leaky_relu": unary("leaky_relu", lambda x: np.where(x > 0, x, x * 0.01)),
    "power": (lambda v: nn.power(v.weight * v.mask, 1.5), lambda v: (v.weight * v.mask) ** 1.5),
    "power as an operator": both(lambda v: abs(v.x) ** 3 + v.y**5 * v.weight**-2 + v.x**0),
    "clip": (lambda v: nn.clip(v.x, -0.5, 1), lambda v: np.clip(v.x, -0.5, 1)),
    "clip ids": (lambda v: nn.clip(v.keys, low=3), lambda v: np.maximum(v.keys, 3)),
    "where": (lambda v: nn.where(v.mask, v.x, v.column), lambda v: np.where(v.mask, v.x, v.column)),
    "where of ids": (
        lambda v: nn.where(v.label, v.keys, 7),
        lambda v: np.where(v.label, v.keys, 7),
    ),
    "if_training": (lambda v: nn.if_training(v.x * 2, v.x + v.x), lambda v: v.x * 2),
    "comparisons": both(
        lambda v: (v.x < v.y) * 1.0 + (v.mask >= v.label) * 2.0 + (v.ids[:, :1] <= 2) * 4.0
    ),
    "add": binary("add", np.add),
    "subtract": binary("subtract", np.subtract),
    "multiply": binary("multiply", np.multiply),
    "divide": (lambda v: nn.divide(v.x, v.weight), lambda v: v.x / v.weight),
    "maximum": binary("maximum", np.maximum),
    "minimum": binary("minimum", np.minimum),
    "greater": binary("greater", np.greater),
    "less": binary("less", np.less),
    "equal": (lambda v: nn.equal(v.ids, 2), lambda v: (v.ids == 2) * 1.0),
    "not_equal": (lambda v: nn.not_equal(v.mask, v.label), lambda v: (v.mask != v.label) * 1.0),
    "constant": (lambda v: nn.constant([[4, 5]], "int64") + v.ids, lambda v: v.ids + [[4, 5]]),  # noqa: RUF005
    "cast": (lambda v: nn.cast(v.x * 3, "int64"), lambda v: (v.x * 3).astype(np.int64)),
    "cast to float": (lambda v: nn.cast(v.ids, "float32"), lambda v: v.ids * 1.0),
    "operators": both(lambda v: (2 - v.x) * v.column / 4 + 3 / v.weight - (-v.y) * 0.5),
    "operators with arrays": both(lambda v: MATRIX[0] * v.stack + MATRIX[:2, :1]),
    "operators on ids": both(lambda v: v.keys * 3 - v.ids + 2**40),
}

SHAPES_AND_SUMS = {
    "reshape": (lambda v: nn.reshape(v.stack, [None, -1, 2]), lambda v: v.stack.reshape(-1, 3, 2)),
    "flatten": (lambda v: nn.flatten(v.stack), lambda v: v.stack.reshape(-1, 6)),
    "expand_dims": (lambda v: nn.expand_dims(v.x, -2), lambda v: v.x[:, None]),
    "transpose": (lambda v: nn.transpose(v.stack), lambda v: v.stack.swapaxes(1, 2)),
    "concat": (lambda v: nn.concat([v.x, v.column, v.y]), lambda v: np.c_[v.x, v.column, v.y]),
    "concat ids": (lambda v: nn.concat([v.keys, v.ids], 1), lambda v: np.c_[v.keys, v.ids]),
    "slice": (lambda v: nn.slice(v.stack, -1, 1), lambda v: v.stack[..., 1:]),
    "slice rows": (lambda v: nn.slice(v.matrix, 0, -4, -1), lambda v: v.matrix[-4:-1]),
    "take": (lambda v: nn.take(v.keys, 1, [1, -2, 1]), lambda v: v.keys[:, [1, 0, 1]]),
    "indexing": both(lambda v: v.stack[:, -1, ::2][..., None] * v.x[:, None, [2, 0]]),
    "stack": (lambda v: nn.stack([v.x, v.y], -1), lambda v: np.stack([v.x, v.y], -1)),
    "split": (lambda v: nn.multiply(*nn.split(v.x, [1, 2])), lambda v: v.x[:, :1] * v.x[:, 1:]),
    "gather": (
        lambda v: nn.gather(v.x, 1, v.classes[:, None]),
        lambda v: np.take_along_axis(v.x, v.classes[:, None], 1),
    ),
    "max": (lambda v: nn.max(v.stack, 1), lambda v: v.stack.max(1)),
    "max of lists": (lambda v: nn.max(v.amounts, 1), lambda v: [max([0.0, *a]) for a in v.amounts]),
    "min": (
        lambda v: nn.min(v.stack, [1, 2], keepdims=True),
        lambda v: v.stack.min((1, 2), keepdims=True),
    ),
    "cumsum": (lambda v: nn.cumsum(v.stack, -1), lambda v: v.stack.cumsum(-1)),
    "cumsum of lists": (
        lambda v: nn.pad(nn.cumsum(v.amounts, 1), 3)[0],
        lambda v: padded([amounts.cumsum() for amounts in v.amounts], 3),
    ),
    "einsum": einsum("bfd,ed->bef", "stack", "matrix"),
    "einsum of three": einsum("bfd,bd,bgd->bg", "stack", "x", "stack"),
    "einsum with an ellipsis": einsum("...d,ed", "stack", "matrix"),
    "sum": (lambda v: nn.sum(v.stack), lambda v: v.stack.sum()),
    "sum of axes": (
        lambda v: nn.sum(v.stack, [0, -1], keepdims=True),
        lambda v: v.stack.sum((0, 2), keepdims=True),
    ),
    "weighted sum": (lambda v: nn.sum(v.x, 0, weight=v.weight), lambda v: (v.x * v.weight).sum(0)),
    "mean": (lambda v: nn.mean(v.stack), lambda v: v.stack.mean()),
    "mean of an axis": (lambda v: nn.mean(v.stack, 1), lambda v: v.stack.mean(1)),
    "weighted mean": (
        lambda v: nn.mean(v.stack, weight=v.weight),
        lambda v: np.average(v.stack.mean((1, 2)), weights=v.weight[:, 0]),
    ),
    "masked mean": (
        lambda v: nn.mean(v.x, 1, weight=v.mask),
        lambda v: (v.x * v.mask).sum(1) / np.maximum(v.mask.sum(1), 1),
    ),
    "matmul": (lambda v: nn.matmul(v.x, v.matrix, transpose_b=True), lambda v: v.x @ v.matrix.T),
    "matmul of a stack": both(lambda v: v.stack @ MATRIX[:3]),
    "matmul by a vector": both(lambda v: v.stack @ MATRIX[0]),
    "matmul of a vector": both(lambda v: MATRIX[0, :2] @ v.stack),
    "matmul of stacks": (
        lambda v: nn.matmul(v.stack, v.stack, transpose_b=True),
        lambda v: v.stack @ v.stack.swapaxes(1, 2),
    ),
    "matmul of samples": (lambda v: nn.matmul(v.x, v.y, transpose_b=True), lambda v: v.x @ v.y.T),
}

LAYERS = {
    "linear": (
        lambda v: nn.linear(v.stack, 5, init=MATRIX.T, bias_init=0.5),
        lambda v: v.stack @ v.matrix.T + 0.5,
    ),
    "layer_norm": (
        lambda v: nn.layer_norm(v.x, eps=0.1),
        lambda v: (v.x - v.x.mean(1, keepdims=True)) / np.sqrt(v.x.var(1, keepdims=True) + 0.1),
    ),
    "rms_norm": (
        lambda v: nn.rms_norm(v.x, eps=0.1),
        lambda v: v.x / np.sqrt((v.x**2).mean(1, keepdims=True) + 0.1),
    ),
    "normalize": (
        lambda v: nn.normalize(v.x * v.mask),
        lambda v: v.x * v.mask / np.linalg.norm(v.x * v.mask, axis=1, keepdims=True).clip(1e-12),
    ),
    "prelu": unary("prelu", lambda x: np.where(x > 0, x, x / 4)),
    "attention": (
        lambda v: nn.attention(v.stack, v.stack * 2, v.stack + 1, causal=True),
        lambda v: attended(v.stack, v.stack * 2, v.stack + 1, np.tri(2)),
    ),
    "attention of one query with heads": (
        lambda v: nn.attention(v.x, v.stack, v.stack, heads=3, mask=v.mask[:, :2]),
        lambda v: attended(
            v.x[..., None, None],
            *[v.stack.swapaxes(1, 2)[..., None]] * 2,
            v.mask[:, None, None, :2],
        )[..., 0, 0],
    ),
    "binary_cross_entropy": (
        lambda v: nn.binary_cross_entropy(v.weight / 2.5, v.label),
        lambda v: -np.log(np.where(v.label, v.weight / 2.5, 1 - v.weight / 2.5)),
    ),
    "dropout": (lambda v: nn.dropout(v.x, 0), lambda v: v.x),
    "softmax": (lambda v: nn.softmax(v.stack), lambda v: softmax(v.stack)),
    "masked softmax": (lambda v: nn.softmax(v.x, mask=v.mask), lambda v: softmax(v.x, v.mask)),
    "log_softmax": (lambda v: nn.log_softmax(v.x), lambda v: np.log(softmax(v.x))),
    "argmax": (lambda v: nn.argmax(v.mask), lambda v: v.mask.argmax(1)),
    "sigmoid_cross_entropy": (
        lambda v: nn.sigmoid_cross_entropy(v.column, v.label),
        lambda v: log_loss(v.column, v.label),
    ),
    "in_batch_softmax": (
        lambda v: nn.in_batch_softmax(v.x, nn.lookup(v.matrix, v.classes), v.classes),
        loss_among_distinct_items,
    ),
    "softmax_cross_entropy": (lambda v: nn.softmax_cross_entropy(v.x, v.classes), class_loss),
    "softmax_cross_entropy of probabilities": (
        lambda v: nn.softmax_cross_entropy(v.x, nn.softmax(v.y)),
        lambda v: -(softmax(v.y) * np.log(softmax(v.x))).sum(1),
    ),
    "squared_error": (
        lambda v: nn.squared_error(v.column, v.classes),
        lambda v: (v.column - v.classes[:, None]) ** 2,
    ),
}

IDS = {
    "lookup": (lambda v: nn.lookup(v.matrix, v.ids), lambda v: v.matrix[v.ids]),
    "lookup of a mean": (
        lambda v: nn.lookup(v.matrix, v.ids, pool="mean"),
        lambda v: v.matrix[v.ids].mean(1),
    ),
    "list max": (
        lambda v: nn.lookup(v.matrix, v.lists, "max"),
        lambda v: [v.matrix[ids].max(0) if len(ids) else np.zeros(3) for ids in v.lists],
    ),
    "list sum": (lambda v: nn.lookup(v.matrix, v.lists, "sum"), lambda v: pooled(v, False, False)),
    "list mean": (lambda v: nn.lookup(v.matrix, v.lists, "mean"), lambda v: pooled(v, False, True)),
    "weighted list sum": (
        lambda v: nn.lookup(v.matrix, v.lists, pool="sum", weights=v.amounts),
        lambda v: pooled(v, True, False),
    ),
    "weighted list mean": (
        lambda v: nn.lookup(v.matrix, v.lists, pool="mean", weights=v.amounts),
        lambda v: pooled(v, True, True),
    ),
    "mean of all entries": (lambda v: nn.mean(v.amounts), lambda v: np.hstack(v.amounts).mean()),
    "layers on entries": (
        lambda v: nn.sum(nn.slice(nn.concat([rows(v), nn.exp(rows(v))]), 2, 2, 4), 1),
        lambda v: [np.c_[v.matrix[i, 2], np.exp(v.matrix[i, 0])].sum(0) for i in v.lists],
    ),
    "pad": (lambda v: nn.pad(v.lists, 2, value=-1)[0], lambda v: padded(v.lists, 2, -1)),
    "pad's mask": (
        lambda v: nn.pad(rows(v), 2)[1],
        lambda v: padded([np.ones(len(ids)) for ids in v.lists], 2),
    ),
    "pad with the last rows": (
        lambda v: nn.pad(rows(v), 2, keep_last=True)[0],
        lambda v: padded([v.matrix[ids[-2:]] for ids in v.lists], 2),
    ),
    "hash": (lambda v: nn.hash(v.keys, seed=3), lambda v: mix(v.keys + mix(3))),
    "hash into buckets": (
        lambda v: nn.hash(v.keys, 1000),
        lambda v: (mix(v.keys).astype(np.uint64) % np.uint64(1000)).astype(np.int64),
    ),
    "cross": (lambda v: nn.cross([v.keys, v.ids]), lambda v: mix(mix(~v.keys) + v.ids)),
    "bucketize": (
        lambda v: nn.bucketize(v.x * v.mask, [-1, 0, 0.5]),
        lambda v: np.digitize(v.x * v.mask, [-1, 0, 0.5]),
    ),
    "sample_index": (lambda v: nn.sample_index(v.lists), lambda v: np.arange(len(v.lists))),
}

METRICS = {
    "metric": (lambda v: nn.metric(nn.mean(v.x)), lambda v: v.x.mean()),
    "log_loss": (
        lambda v: nn.log_loss(v.column, v.label, weight=v.weight),
        lambda v: np.average(log_loss(v.column, v.label), weights=v.weight),
    ),
    "log_loss of classes": (lambda v: nn.log_loss(v.x, v.classes), lambda v: class_loss(v).mean()),
    "accuracy": (
        lambda v: nn.accuracy(v.column, v.label),
        lambda v: np.mean((v.column > 0) == v.label),
    ),
    "accuracy of classes": (
        lambda v: nn.accuracy(v.x, v.classes, weight=v.weight),
        lambda v: np.average(v.x.argmax(1) == v.classes, weights=v.weight[:, 0]),
    ),
    "rmse": (lambda v: nn.rmse(v.x, v.y), lambda v: np.sqrt(np.mean((v.x - v.y) ** 2))),
    "calibration": (
        lambda v: nn.calibration(v.column, v.label),
        lambda v: sigmoid(v.column).sum() / v.label.sum(),
    ),
    "normalized_entropy": (
        lambda v: nn.normalized_entropy(v.column, v.label),
        lambda v: (
            log_loss(v.column, v.label).mean()
            / log_loss(-np.log(1 / v.label.mean() - 1), v.label).mean()
        ),
    ),
    "recall_at": (lambda v: nn.recall_at(v.mask, v.classes, 2), lambda v: np.mean(ranks(v) < 2)),
    "ndcg_at": (
        lambda v: nn.ndcg_at(v.mask, v.classes, 2, weight=v.weight),
        lambda v: np.average((ranks(v) < 2) / np.log2(ranks(v) + 2), weights=v.weight[:, 0]),
    ),
    "in_batch_accuracy": (
        lambda v: nn.in_batch_accuracy(
            v.x, nn.lookup(v.matrix, v.classes), v.classes, weight=v.weight
        ),
        lambda v: np.average(
            v.classes[(v.x @ v.matrix[v.classes].T).argmax(1)] == v.classes, weights=v.weight[:, 0]
        ),
    ),
}

CASES = ELEMENTS | SHAPES_AND_SUMS | LAYERS | IDS | METRICS


def program_of_all_cases():
    """The program, and the name of each case's result."""
    with cleave.Program() as program:
        variables = declare()
        return program, {case: build(variables).name for case, (build, _) in CASES.items()}


def assert_matches_numpy(case, actual, feed):
    expected = np.asarray(CASES[case][1](arrays(feed)))
    assert actual.shape == expected.shape
    if expected.dtype == np.int64:
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
