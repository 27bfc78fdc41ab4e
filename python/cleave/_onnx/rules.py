"""For each op of a forward block, the ONNX nodes that compute it when predicting."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cleave._core import Variable
from cleave._onnx.graph import Graph


@dataclass(frozen=True)
class Call:
    """One op. A list per sample is its entries, end to end, and its offsets."""

    inputs: Sequence[str]
    input_vars: Sequence[Variable]
    output_var: Variable
    attrs: Mapping[str, Any]
    offsets: str  # of the first input if the op works along its lists, or else ""

    @property
    def x(self) -> str:
        return self.inputs[0]

    def axis(self, axis: int | None = None) -> int:
        """An axis of the first input, whose first two are one if it is a list."""
        own: int = self.attrs["axis"] if axis is None else axis
        return own - (self.input_vars[0].kind == "ragged")


Rule = Callable[[Graph, Call], str]


def _node(kind: str, **attributes: Any) -> Rule:
    return lambda g, op: g.node(kind, *op.inputs, **attributes)


def _is_zero(g: Graph, x: str) -> str:
    return g.node("Equal", x, g.floats(0))


def _gelu(g: Graph, op: Call) -> str:
    erf = g.node("Erf", g.node("Mul", op.x, g.floats(math.sqrt(0.5))))
    return g.node("Mul", g.node("Mul", op.x, g.floats(0.5)), g.node("Add", erf, g.floats(1)))


def _logit(g: Graph, op: Call) -> str:
    sides = op.x, g.node("Sub", g.floats(1), op.x)
    return g.node("Sub", *(g.node("Log", g.node("Max", x, g.floats(1e-30))) for x in sides))


def _normalize(g: Graph, op: Call) -> str:
    return g.node("Where", _is_zero(g, op.inputs[1]), g.floats(0), g.node("Div", *op.inputs))


def _ones_like(g: Graph, op: Call) -> str:
    return g.full(g.node("Shape", op.x), 1)


def _constant(g: Graph, op: Call) -> str:
    elements = op.attrs.get("integers") or op.attrs["values"]
    return g.constant(np.reshape(elements, op.attrs["shape"]), op.output_var.dtype)


def _mix_bits(g: Graph, x: str) -> str:
    """As framework/base/hash.h. Runtimes shift only unsigned integers, and multiply signed ones."""

    def folded(value: str, bits: int) -> str:
        unsigned = g.cast(value, np.uint64)
        high = g.node("BitShift", unsigned, g.constant(bits, np.uint64), direction="RIGHT")
        return g.node("BitwiseXor", value, g.cast(high, np.int64))

    x = g.node("Mul", folded(x, 30), g.ints(0xBF58476D1CE4E5B9 - 2**64))
    x = g.node("Mul", folded(x, 27), g.ints(0x94D049BB133111EB - 2**64))
    return folded(x, 31)


def _hash(g: Graph, op: Call) -> str:
    bits = _mix_bits(g, g.node("Add", op.x, _mix_bits(g, g.ints(op.attrs["seed"]))))
    if "buckets" not in op.attrs:
        return bits
    buckets = g.constant(op.attrs["buckets"], np.uint64)
    return g.cast(g.node("Mod", g.cast(bits, np.uint64), buckets), np.int64)


def _cross(g: Graph, op: Call) -> str:
    return _mix_bits(g, g.node("Add", _mix_bits(g, g.node("BitwiseNot", op.x)), op.inputs[1]))


def _bucketize(g: Graph, op: Call) -> str:
    passed = g.node("GreaterOrEqual", g.expand_dims(op.x, -1), g.floats(op.attrs["boundaries"]))
    return g.cast(g.node("ReduceSum", g.cast(passed, "float32"), g.ints([-1]), keepdims=0), "int64")


def _reduce_sum(g: Graph, op: Call) -> str:
    axes = g.ints([op.axis(axis) for axis in op.attrs["axes"]])
    keepdims = int(op.attrs.get("keepdims", False))
    total = g.node("ReduceSum", op.x, axes, keepdims=keepdims, noop_with_empty_axes=1)
    return g.node("Mul", total, g.floats(op.attrs["scale"])) if "scale" in op.attrs else total


def _reshape(g: Graph, op: Call) -> str:
    lengths = [length or 0 for length in op.output_var.shape]  # 0 keeps the input's length
    return g.node("Reshape", op.x, g.ints(lengths[-op.axis(0) :]))


def _transpose(g: Graph, op: Call) -> str:
    order = [op.axis(axis) for axis in op.attrs["axes"] if op.axis(axis) >= 0]
    return g.node("Transpose", op.x, perm=order) if order else op.x


def _swapped(g: Graph, op: Call, place: int) -> str:
    rank = len(op.input_vars[place].shape)
    return g.node("Transpose", op.inputs[place], perm=[*range(rank - 2), rank - 1, rank - 2])


def _matmul(g: Graph, op: Call) -> str:
    a = _swapped(g, op, 0) if op.attrs.get("transpose_a") else op.x
    b = _swapped(g, op, 1) if op.attrs.get("transpose_b") else op.inputs[1]
    return g.node("MatMul", a, b)


def _softmax(g: Graph, op: Call) -> str:
    if len(op.inputs) == 1:
        return g.node("Softmax", op.x, axis=-1)
    hidden = _is_zero(g, op.inputs[1])
    scores = g.node("Where", hidden, g.floats(np.finfo(np.float32).min), op.x)
    return g.node("Where", hidden, g.floats(0), g.node("Softmax", scores, axis=-1))


def _pick(g: Graph, op: Call) -> str:
    picked = g.node("GatherElements", op.x, g.expand_dims(op.inputs[1], -1), axis=-1)
    return g.node("Squeeze", picked, g.ints([-1]))


def _sigmoid_cross_entropy(g: Graph, op: Call) -> str:
    return g.node("Sub", g.node("Softplus", op.x), g.node("Mul", *op.inputs))


def _in_batch_offsets(g: Graph, op: Call) -> str:
    """As operators/math/in_batch.h."""

    def pairs_equal(x: str) -> str:
        return g.node("Equal", g.expand_dims(x, 1), x)

    same = pairs_equal(op.x)
    as_negative = as_match = g.floats(0)
    if len(op.inputs) == 2:
        copies = g.node("ReduceSum", g.cast(same, "float32"), g.ints([1]), keepdims=0)
        seen = g.node("Add", g.node("Squeeze", op.inputs[1], g.ints([1])), copies)
        as_negative = g.node("Neg", g.node("Log", seen))
        as_match = g.node("Log", g.node("Div", copies, seen))
    others = g.node("Where", same, g.floats(-1e30), as_negative)
    return g.node("Where", pairs_equal(_sample_index(g, op)), as_match, others)


def _nan_if_zero(g: Graph, op: Call) -> str:
    x = op.x
    for normaliser in op.inputs[1:]:
        total = g.node("ReduceSum", g.node("Abs", normaliser), keepdims=0)
        x = g.node("Where", _is_zero(g, total), g.floats(math.nan), x)
    return x


def _samples(g: Graph, op: Call) -> str:
    return g.node("Squeeze", g.length(g.slice(op.offsets, 0, 1) if op.offsets else op.x))


def _sample_index(g: Graph, op: Call) -> str:
    return g.node("Range", g.ints(0), _samples(g, op), g.ints(1))


def _entry_shape(op: Call) -> list[int]:
    return [length or 0 for length in op.input_vars[0].shape[2:]]


def _sample_of_entries(g: Graph, op: Call) -> str:
    # An entry's sample is the number of lists that end at or before it.
    ends = g.slice(op.offsets, 0, 1)
    places = g.full(g.node("Add", g.length(op.x), g.ints([1])), 0, np.int64)
    ones = g.full(g.length(ends), 1, np.int64)
    marks = g.node("ScatterElements", places, ends, ones, reduction="add")
    return g.slice(g.node("CumSum", marks, g.ints(0)), 0, 0, -1)


def _pool(g: Graph, op: Call, reduction: str = "add", start: float = 0) -> str:
    entry = _entry_shape(op)
    samples = g.expand_dims(_sample_of_entries(g, op), *range(1, len(entry) + 1))
    samples = g.node("Expand", samples, g.node("Shape", op.x))
    shape = g.node("Concat", g.length(g.slice(op.offsets, 0, 1)), g.ints(entry), axis=0)
    return g.node("ScatterElements", g.full(shape, start), samples, op.x, reduction=reduction)


def _reduce_max(g: Graph, op: Call) -> str:
    if not op.offsets:
        return g.node("ReduceMax", op.x, g.ints([op.axis()]), keepdims=0)
    empty = g.node("Equal", g.slice(op.offsets, 0, 0, -1), g.slice(op.offsets, 0, 1))
    empty = g.expand_dims(empty, *range(1, len(_entry_shape(op)) + 1))
    return g.node("Where", empty, g.floats(0), _pool(g, op, "max", -math.inf))


def _cumsum(g: Graph, op: Call) -> str:
    if not op.offsets:
        return g.node("CumSum", op.x, g.ints(op.axis()))
    # In float64, since the sums of all earlier lists are taken off again.
    entries = g.cast(op.x, np.float64)
    before = g.node("CumSum", entries, g.ints(0), exclusive=1)
    starts = g.node("Gather", before, g.node("Gather", op.offsets, _sample_of_entries(g, op)))
    return g.cast(g.node("Add", g.node("Sub", before, starts), entries), "float32")


def _pad(g: Graph, op: Call) -> str:
    length = op.attrs["length"]
    starts = g.expand_dims(g.slice(op.offsets, 0, 0, -1), 1)
    ends = g.expand_dims(g.slice(op.offsets, 0, 1), 1)
    if op.attrs.get("keep_last"):
        starts = g.node("Max", starts, g.node("Sub", ends, g.ints(length)))
    places = g.node("Add", starts, g.ints(np.arange(length)))
    filler = np.full([1, *_entry_shape(op)], op.attrs.get("value", 0))
    entries = g.node("Concat", op.x, g.constant(filler, op.output_var.dtype), axis=0)
    last = g.ints(-1)
    return g.node("Gather", entries, g.node("Where", g.node("Less", places, ends), places, last))


def _matrix_lookup(g: Graph, op: Call) -> str:
    # Gather would count a negative id from the end, and refuses one past it.
    ids = op.inputs[1]
    outside = g.ints(op.input_vars[0].shape[0] or 0)
    return g.node("Gather", op.x, g.node("Where", g.node("Less", ids, g.ints(0)), outside, ids))


RULES: Mapping[str, Rule] = {
    "fill": lambda g, op: g.floats(np.full(op.attrs["shape"], op.attrs["value"])),
    "constant": _constant,
    "identity": lambda g, op: op.x,
    "stop_gradient": lambda g, op: op.x,
    "scale_gradient": lambda g, op: op.x,
    "if_training": lambda g, op: op.x,
    "ones_like": _ones_like,
    "dropout_mask": _ones_like,
    "to_float": lambda g, op: g.cast(op.x, "float32"),
    "to_int": lambda g, op: g.cast(op.x, "int64"),
    "relu": _node("Relu"),
    "gelu": _gelu,
    "sigmoid": _node("Sigmoid"),
    "tanh": _node("Tanh"),
    "softplus": _node("Softplus"),
    "exp": _node("Exp"),
    "log": _node("Log"),
    "log1p": lambda g, op: g.node("Log", g.node("Add", op.x, g.floats(1))),
    "logit": _logit,
    "sqrt": _node("Sqrt"),
    "square": lambda g, op: g.node("Mul", op.x, op.x),
    "abs": _node("Abs"),
    "scale": lambda g, op: g.node("Mul", op.x, g.floats(op.attrs.get("factor", 1))),
    "add": _node("Add"),
    "sum": lambda g, op: functools.reduce(lambda a, b: g.node("Add", a, b), op.inputs),
    "subtract": _node("Sub"),
    "multiply": _node("Mul"),
    "divide": _node("Div"),
    "normalize": _normalize,
    "nan_if_zero": _nan_if_zero,
    "check_logits": lambda g, op: op.x,
    "mask": lambda g, op: g.node("Where", _is_zero(g, op.inputs[1]), g.floats(0), op.x),
    "maximum": _node("Max"),
    "minimum": _node("Min"),
    "equal": lambda g, op: g.cast(g.node("Equal", *op.inputs), "float32"),
    "not_equal": lambda g, op: g.cast(g.node("Not", g.node("Equal", *op.inputs)), "float32"),
    "greater": lambda g, op: g.cast(g.node("Greater", *op.inputs), "float32"),
    "hash": _hash,
    "cross": _cross,
    "bucketize": _bucketize,
    "reshape": _reshape,
    "transpose": _transpose,
    "concat": lambda g, op: g.node("Concat", *op.inputs, axis=op.axis()),
    "slice": lambda g, op: g.slice(op.x, op.axis(), op.attrs["start"], op.attrs["stop"]),
    "take": lambda g, op: g.node("Gather", op.x, g.ints(op.attrs["indices"]), axis=op.axis()),
    "take_along": lambda g, op: g.node("GatherElements", *op.inputs, axis=op.axis()),
    "reduce_sum": _reduce_sum,
    "reduce_max": _reduce_max,
    "cumsum": _cumsum,
    "count": lambda g, op: g.cast(_samples(g, op), "float32"),
    "sample_index": _sample_index,
    "in_batch_offsets": _in_batch_offsets,
    "matmul": _matmul,
    "batch_matmul": _matmul,
    "pairwise_dot": lambda g, op: g.node("MatMul", op.x, _swapped(g, op, 1)),
    "softmax": _softmax,
    "log_softmax": _node("LogSoftmax", axis=-1),
    "argmax": _node("ArgMax", axis=-1, keepdims=0),
    "pick": _pick,
    "sigmoid_cross_entropy": _sigmoid_cross_entropy,
    "lookup": _matrix_lookup,
    "pool": _pool,
    "pad": _pad,
}
