"""A tensor of PyTorch's as a variable, whose batch axis must come first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from cleave import nn
from cleave._core import Error, Variable

LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Layout:
    """A tensor's shape for a batch of one. `axis` runs over `outer`, the batch, and the rest."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int | None = None
    outer: int = 1

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def kind(self) -> str:
        """Booleans are floats."""
        return "float32" if self.dtype.is_floating_point or self.dtype == torch.bool else "int64"

    @property
    def drops_axis(self) -> bool:
        return self.axis is not None and self.shape[self.axis] == 1

    @property
    def own_shape(self) -> tuple[int | None, ...]:
        """Of the variable: the batch, and then what one sample has of the tensor."""
        rest = [n for i, n in enumerate(self.shape) if i != self.axis or not self.drops_axis]
        return tuple(rest) if self.axis is None else (None, *rest)

    def dim(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def at(self, dim: int) -> int:
        """The variable's axis for what one sample has of that one."""
        dim = self.dim(dim)
        return dim if self.axis is None else dim + 1 - (self.drops_axis and dim > self.axis)

    def within_sample(self, dim: int) -> int:
        if self.dim(dim) == self.axis:
            raise Error("it works along the batch")
        return self.at(dim)


@dataclass(frozen=True)
class Value:
    data: Variable  # with the right elements in the right order, in any shape
    layout: Layout

    @cached_property
    def var(self) -> Variable:
        return shaped(self.data, self.layout.own_shape)

    def viewed(self, shape: Sequence[int], axis: int | None) -> "Value":
        outer = 1
        if self.layout.axis is not None and axis is not None:
            before = math.prod(self.layout.shape[: self.layout.axis]) * self.layout.outer
            outer, rest = divmod(before, math.prod(shape[:axis]))
            if rest or shape[axis] % outer:
                raise Error("the new shape mixes the samples of a batch")
        elif self.layout.axis != axis:
            raise Error("the new shape hides the batch")
        return Value(self.data, Layout(tuple(shape), self.layout.dtype, axis, outer))

    def with_rank(self, rank: int) -> "Value":
        more, axis = rank - self.layout.rank, self.layout.axis
        return self.viewed((1,) * more + self.layout.shape, None if axis is None else axis + more)

    def like(self, data: Variable) -> "Value":
        return Value(data, self.layout)


@dataclass(frozen=True)
class Whole:
    """What only a few ops can take: a table, the parts of lists, or the samples' numbers."""

    what: str
    var: Any = None
    padding_row: Any = None  # of a table, unless it is zeros


def shaped(x: Variable, shape: Sequence[int | None]) -> Variable:
    return x if x.shape == tuple(shape) else nn.reshape(x, shape)


def finite(number: Any) -> Any:
    """A program has no infinity, which in a model only hides scores."""
    if isinstance(number, torch.Tensor):
        return number.float().clamp(-LARGEST, LARGEST) if number.is_floating_point() else number
    return min(max(number, -LARGEST), LARGEST) if isinstance(number, float) else int(number)


def value_of(x: Any) -> Value:
    if isinstance(x, Value):
        return x
    if isinstance(x, Whole):
        raise Error(f"it cannot take {x.what}")
    tensor = torch.as_tensor(x)
    layout = Layout(tuple(tensor.shape), tensor.dtype)
    return Value(nn.constant(finite(tensor).numpy(), layout.kind), layout)


def aligned(x: Any, out: Layout, kind: str) -> Any:
    """A number, or a variable that broadcasts to the variable of `out` as `x` does to `out`."""
    if isinstance(x, torch.Tensor) and x.dim() == 0:
        x = x.item()
    if isinstance(x, bool | int | float):
        return finite(float(x) if kind == "float32" else x)
    value = value_of(x).with_rank(out.rank)
    own = value.layout
    if own.axis is None:
        if out.axis is not None and own.shape[out.axis] != 1:
            raise Error("a length depends on the size of the batch")
        shape = list(replace(own, axis=out.axis if out.drops_axis else None).own_shape)
        while shape and shape[0] in (None, 1):
            del shape[0]
        return nn.cast(shaped(value.data, shape), kind)
    if (own.axis, own.outer, own.shape[own.axis]) != (out.axis, out.outer, out.shape[own.axis]):
        raise Error("its operands have the samples in different places")
    return nn.cast(value.var, kind)


def spread(x: Variable, out: Layout, samples: Variable) -> Variable:
    """Repeats what `aligned` gives until it has the shape of `out`."""
    shape = out.own_shape
    if shape[:1] == (None,) and x.shape[:1] != (None,):
        x = x * nn.cast(shaped(samples, [None] + [1] * (len(shape) - 1)), x.dtype)
    x = shaped(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    for axis, (length, wanted) in enumerate(zip(x.shape, shape, strict=True)):
        if length != wanted:
            x = nn.take(x, axis, [0] * (wanted or 0))
    return x
