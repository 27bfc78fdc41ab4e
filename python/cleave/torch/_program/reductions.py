"""Rules for sums and extremes along axes, and for losses."""

from collections.abc import Callable, Sequence
from typing import Any

from cleave import nn
from cleave._core import Error, Variable
from cleave.torch._program.registry import RULES, Call, Rule, rule, var
from cleave.torch._program.shapes import moved_last, permuted
from cleave.torch._program.values import Layout, Value, aligned, value_of

Dims = int | Sequence[int] | None


def axes_of(layout: Layout, dims: Dims) -> list[int]:
    """Of the variable. No dims are all."""
    listed = [dims] if isinstance(dims, int) else dims or range(layout.rank)
    own = {layout.dim(dim) for dim in listed if layout.rank}
    axes = [layout.at(dim) for dim in own if dim != layout.axis or not layout.drops_axis]
    return sorted([0, *axes] if layout.axis in own else axes)


def floats(x: Any) -> Variable:
    return nn.cast(var(x), "float32")


def _reduction(function: Callable[[Variable, list[int]], Variable]) -> Rule:
    def apply(c: Call, x: Any, dim: Dims = None, keepdim: bool = False, **_: Any) -> Variable:
        axes = axes_of(value_of(x).layout, dim)
        return nn.cast(function(floats(x), axes) if axes else floats(x), c.out.kind)

    return apply


def _shared_extreme(function: Callable[..., Variable]) -> Rule:
    """Equals share the gradient."""

    def extreme(x: Variable, axes: list[int]) -> Variable:
        chosen = nn.equal(x, function(nn.stop_gradient(x), axes, keepdims=True))
        return nn.sum(nn.where(chosen, x / nn.sum(chosen, axes, keepdims=True), 0), axes)

    return _reduction(extreme)


RULES["sum"], RULES["mean"] = _reduction(nn.sum), _reduction(nn.mean)
RULES["any"] = _reduction(lambda x, axes: nn.sum(nn.not_equal(x, 0), axes) > 0)
RULES["amax"] = RULES["max.default"] = _shared_extreme(nn.max)
RULES["amin"] = RULES["min.default"] = _shared_extreme(nn.min)


def _place_of_extreme(sign: int) -> Rule:
    def apply(c: Call, x: Any, dim: int | None = None, keepdim: bool = False) -> Variable:
        if dim is None:
            raise Error("it needs a dim")
        return nn.argmax(floats(moved_last(value_of(x), dim)[0]) * sign)

    return apply


def _extreme_with_place(function: Callable[..., Variable], place: str) -> Rule:
    def apply(c: Call, x: Value, dim: int, keepdim: bool = False) -> list[Variable]:
        extreme = function(floats(x), x.layout.within_sample(dim))
        return [nn.cast(extreme, c.out.kind), RULES[place](c, x, dim)]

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
    return nn.cast(nn.cumsum(floats(x), x.layout.within_sample(dim)), c.out.kind)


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
