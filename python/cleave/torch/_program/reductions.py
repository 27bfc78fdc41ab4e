"""Rules for sums and extremes along axes, and for losses."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from cleave import nn
from cleave._core import Error, Variable
from cleave.torch._program.registry import RULES, Call, Rule, rule, var
from cleave.torch._program.shapes import moved_last, permuted
from cleave.torch._program.values import Layout, Value, aligned, value_of

Dims = int | Sequence[int] | None
Reduce = Callable[[Variable, list[int]], Variable]
Pair = Callable[[Variable, Variable], Variable]


def axes_of(layout: Layout, dims: Dims) -> list[int]:
    """Of the variable. No dims are all."""
    listed = [dims] if isinstance(dims, int) else dims or range(layout.rank)
    own = {layout.dim(dim) for dim in listed if layout.rank}
    axes = [layout.at(dim) for dim in own if dim != layout.axis or not layout.drops_axis]
    return sorted([0, *axes] if layout.axis in own else axes)


def _are_integers(x: Any) -> bool:
    """Those may be ids, which float32 would round."""
    return value_of(x).layout.kind == "int64"


def _places(x: Variable, axis: int) -> list[Variable]:
    if (length := x.shape[axis]) is None:
        raise Error("it works along the batch")
    return nn.split(x, length, axis)


def _reduction(function: Reduce, of_integers: Pair | None = None) -> Rule:
    def apply(c: Call, x: Any, dim: Dims = None, keepdim: bool = False, **_: Any) -> Variable:
        axes, y = axes_of(value_of(x).layout, dim), var(x)
        if of_integers and _are_integers(x) and c.out.kind == "int64":
            for axis in [axis for axis in axes if y.shape[axis] is not None]:
                y = functools.reduce(of_integers, _places(y, axis))
            if all(y.shape[axis] == 1 for axis in axes):
                return y
        y = nn.cast(y, "float32")
        return nn.cast(function(y, axes) if axes else y, c.out.kind)

    return apply


def _greater(a: Variable, b: Variable) -> Variable:
    return nn.where(b > a, b, a)


def _less(a: Variable, b: Variable) -> Variable:
    return nn.where(b < a, b, a)


def _shared_extreme(function: Callable[..., Variable], of_integers: Pair) -> Rule:
    """Equals share the gradient."""

    def extreme(x: Variable, axes: list[int]) -> Variable:
        chosen = nn.equal(x, function(nn.stop_gradient(x), axes, keepdims=True))
        return nn.sum(nn.where(chosen, x / nn.sum(chosen, axes, keepdims=True), 0), axes)

    return _reduction(extreme, of_integers)


RULES["sum"], RULES["mean"] = _reduction(nn.sum, nn.add), _reduction(nn.mean)
RULES["any"] = _reduction(lambda x, axes: nn.sum(nn.not_equal(x, 0), axes) > 0)
RULES["amax"] = RULES["max.default"] = _shared_extreme(nn.max, _greater)
RULES["amin"] = RULES["min.default"] = _shared_extreme(nn.min, _less)


def _place_of_extreme(sign: int) -> Rule:
    def apply(c: Call, x: Any, dim: int | None = None, keepdim: bool = False) -> Variable:
        if dim is None:
            raise Error("it needs a dim")
        last = moved_last(value_of(x), dim)[0].var
        if not _are_integers(x):
            return nn.argmax(last * sign)
        best = functools.reduce(_greater if sign > 0 else _less, _places(last, -1))
        return nn.argmax(nn.equal(last, best))

    return apply


def _extreme_with_place(function: Callable[..., Variable], place: str) -> Rule:
    def apply(c: Call, x: Value, dim: int, keepdim: bool = False) -> list[Variable]:
        axis, places = x.layout.within_sample(dim), RULES[place](c, x, dim)
        if _are_integers(x):
            return [nn.gather(x.var, axis, nn.expand_dims(places, axis)), places]
        return [function(x.var, axis), places]

    return apply


RULES["argmax"], RULES["argmin"] = _place_of_extreme(1), _place_of_extreme(-1)
RULES["max.dim"] = _extreme_with_place(nn.max, "argmax")
RULES["min.dim"] = _extreme_with_place(nn.min, "argmin")


@rule("var")
def _variance(
    c: Call, x: Value, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Variable:
    axes = axes_of(x.layout, dim)
    squares = nn.square(x.var - nn.mean(x.var, axes, keepdims=True))
    count = nn.sum(nn.ones_like(squares), axes)
    return nn.sum(squares, axes) / (count - (1 if correction is None else correction))


@rule("linalg_vector_norm")
def _norm(
    c: Call, x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, **_: Any
) -> Variable:
    total = nn.sum((x.var if ord == 2 else abs(x.var)) ** ord, axes_of(x.layout, dim))
    zero = nn.equal(total, 0)  # where the root has no slope
    return (total + zero) ** (1 / ord) * (1 - zero)


@rule("cumsum")
def _cumsum(c: Call, x: Value, dim: int, **_: Any) -> Variable:
    axis = x.layout.within_sample(dim)
    if _are_integers(x) and c.out.kind == "int64":
        return nn.concat([*itertools.accumulate(_places(x.var, axis))], axis)
    return nn.cast(nn.cumsum(nn.cast(x.var, "float32"), axis), c.out.kind)


def _over_classes(function: Callable[[Variable], Variable]) -> Rule:
    def apply(c: Call, x: Value, dim: int, half_to_float: bool = False) -> Value:
        last, back = moved_last(x.with_rank(max(x.layout.rank, 1)), dim)
        return permuted(last.like(function(last.var)), back).viewed(c.out.shape, c.out.axis)

    return apply


RULES["_softmax"], RULES["_log_softmax"] = _over_classes(nn.softmax), _over_classes(nn.log_softmax)


def _reduced_loss(losses: Variable, x: Value, weight: Any, reduction: int) -> Variable:
    if weight is not None:
        losses = losses * aligned(weight, x.layout, "float32")
    return (nn.identity, nn.mean, nn.sum)[reduction](losses)


@rule("binary_cross_entropy")
def _of_probabilities(
    c: Call, x: Value, target: Any, weight: Any = None, reduction: int = 1
) -> Variable:
    losses = nn.binary_cross_entropy(x.var, c.whole(target, x.layout))
    return _reduced_loss(losses, x, weight, reduction)


@rule("binary_cross_entropy_with_logits")
def _of_logits(
    c: Call, x: Value, target: Any, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Variable:
    label = c.whole(target, x.layout)
    # PyTorch takes even a probability for a logit, which sigmoid_cross_entropy would not.
    losses = nn.softplus(x.var) - x.var * label
    if pos_weight is not None:
        losses += nn.softplus(-x.var) * label * (aligned(pos_weight, x.layout, "float32") - 1)
    return _reduced_loss(losses, x, weight, reduction)
