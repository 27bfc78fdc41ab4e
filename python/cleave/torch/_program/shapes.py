"""Rules for ops that rearrange, join and pick elements."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from cleave import nn
from cleave._core import Error, Variable
from cleave.torch._program.registry import RULES, Call, rule, var
from cleave.torch._program.values import Layout, Value, Whole, shaped, value_of

EVEN_STARTS = Whole("a count to a multiple of the batch's size, other than as the offsets of a bag")
SAMPLE_NUMBERS = Whole("the numbers of the samples, other than as the first index of a tensor")


@rule("view", "_unsafe_view", "squeeze", "unsqueeze")
def _view(c: Call, x: Any, *_: Any) -> Any:
    return x if x is SAMPLE_NUMBERS else value_of(x).viewed(c.out.shape, c.out.axis)


@rule("arange")
def _arange(c: Call, start: Any, end: Any = None, step: int = 1, **_: Any) -> Whole:
    if end is not None and start != 0:
        raise Error("it counts from a number other than 0 to a multiple of the batch's size")
    return SAMPLE_NUMBERS if c.out.shape == (1,) and step == 1 else EVEN_STARTS


def permuted(x: Value, dims: Sequence[int]) -> Value:
    old = x.layout
    dims = [old.dim(dim) for dim in dims]
    axis = None if old.axis is None else dims.index(old.axis)
    new = replace(old, shape=tuple(old.shape[dim] for dim in dims), axis=axis)
    moved = [dim for dim in dims if old.shape[dim] > 1]
    if moved == sorted(moved):
        return Value(x.data, new)
    order = [old.at(dim) for dim in dims if dim != old.axis or not old.drops_axis]
    return Value(nn.transpose(x.var, order if axis is None else [0, *order]), new)


def moved_last(x: Value, dim: int) -> tuple[Value, list[int]]:
    """With the order that moves it back."""
    x.layout.within_sample(dim)
    dim = x.layout.dim(dim)
    order = [*range(dim), *range(dim + 1, x.layout.rank), dim]
    return permuted(x, order), [order.index(place) for place in range(len(order))]


RULES["permute"] = lambda c, x, dims: permuted(value_of(x), dims)


def taken(x: Value, dim: int, places: Sequence[int]) -> Variable:
    axis, first = x.layout.within_sample(dim), places[0]
    if list(places) != list(range(first, first + len(places))):
        return nn.take(x.var, axis, list(places))
    is_all = len(places) == x.layout.shape[dim]
    return x.var if is_all else nn.slice(x.var, axis, first, first + len(places))


def _range(x: Layout, dim: int, start: Any, end: Any, step: int) -> range:
    if isinstance(start, Value) or isinstance(end, Value):
        raise Error("a bound depends on the size of the batch")
    return range(x.shape[dim])[start:end:step]


@rule("slice")
def _slice(c: Call, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if not start and step == 1 and (end is None or (isinstance(end, int) and end > 2**62)):
        return x
    x = value_of(x)
    x.layout.within_sample(dim)
    return taken(x, dim, _range(x.layout, dim, start, end, step))


RULES["select"] = lambda c, x, dim, index: taken(x, dim, [index % x.layout.shape[dim]])


@rule("split_with_sizes")
def _split(c: Call, x: Value, sizes: Sequence[int], dim: int = 0) -> list[Variable]:
    axis = x.layout.within_sample(dim)
    return nn.split(x.var, sizes, axis)


@rule("flip")
def _flip(c: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = x.like(taken(x, dim, range(x.layout.shape[dim])[::-1]))
    return x


@rule("cat")
def _cat(c: Call, tensors: Sequence[Any], dim: int = 0) -> Any:
    parts = [value_of(x) for x in tensors if not isinstance(x, torch.Tensor) or x.numel()]
    if c.out.dim(dim) != c.out.axis:
        variables = [c.whole(x, _with_length(c.out, dim, x.layout.shape[dim])) for x in parts]
        return variables[0] if len(parts) == 1 else nn.concat(variables, c.out.at(dim))
    # Batches one after another are as many parts of each sample.
    if len(
        {x.layout.axis is None or x.layout.shape[dim] / x.layout.outer for x in parts}
    ) > 1 or any(x.layout.axis is None for x in parts):
        raise Error("it joins the batch with something else")
    wide = [nn.cast(shaped(x.data, [None, *x.layout.shape]), c.out.kind) for x in parts]
    outer = sum(x.layout.outer for x in parts)
    return Value(nn.concat(wide, c.out.dim(dim) + 1), replace(c.out, outer=outer))


def _with_length(layout: Layout, dim: int, length: int) -> Layout:
    shape = list(layout.shape)
    shape[dim] = length
    return replace(layout, shape=tuple(shape))


@rule("repeat")
def _repeat(c: Call, x: Any, repeats: Sequence[Any]) -> Any:
    x = value_of(x).with_rank(c.out.rank)
    if x.layout.axis is not None and repeats[x.layout.axis] != 1:
        raise Error("it repeats the batch")
    for dim, count in enumerate(repeats):
        if (length := x.layout.shape[dim]) > 1 and count != 1:
            layout = _with_length(x.layout, dim, length * count)
            x = Value(taken(x, dim, [*range(length)] * count), layout)
    return c.whole(x)


def _scatter(c: Call, x: Any, part: Any, dim: int, places: range) -> Variable:
    if c.out.dim(dim) == c.out.axis and places.start == 0:
        own = value_of(part).layout
        if own.axis is not None and own.shape == c.out.shape:
            return c.whole(part)
    axis, length = c.out.within_sample(dim), c.out.shape[dim]
    both = nn.concat([c.whole(x), c.whole(part, _with_length(c.out, dim, len(places)))], axis)
    return nn.take(
        both, axis, [length + places.index(i) if i in places else i for i in range(length)]
    )


@rule("slice_scatter")
def _slice_scatter(
    c: Call, x: Any, src: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Variable:
    return _scatter(c, x, src, dim, _range(c.out, dim, start, end, step))


@rule("select_scatter")
def _select_scatter(c: Call, x: Any, src: Any, dim: int, index: int) -> Variable:
    c.out.within_sample(dim)
    part, place = value_of(src), index % c.out.shape[dim]
    axis = None if part.layout.axis is None else c.out.axis
    part = part.viewed(_with_length(c.out, dim, 1).shape, axis)
    return _scatter(c, x, part, dim, range(place, place + 1))


@rule("constant_pad_nd")
def padded(c: Call, x: Value, pad: Sequence[int], value: float = 0) -> Value:
    for place, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        if before or after:
            dim = -1 - place
            length, axis = x.layout.shape[dim], x.layout.within_sample(dim)
            both = nn.concat([x.var, c.whole(value, _with_length(x.layout, dim, 1))], axis)
            places = [i if 0 <= i < length else length for i in range(-before, length + after)]
            x = Value(nn.take(both, axis, places), _with_length(x.layout, dim, len(places)))
    return x


@rule("gather")
def _gather(c: Call, x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Variable:
    if isinstance(x, torch.Tensor) and x.dim() == 1 and isinstance(index, Value):
        return _rows_of(x, index)
    x = value_of(x)
    for other, length in enumerate(c.out.shape):
        if other not in (c.out.dim(dim), x.layout.axis) and length < x.layout.shape[other]:
            x = Value(taken(x, other, range(length)), _with_length(x.layout, other, length))
    places = c.whole(index, replace(c.out, dtype=torch.int64))
    return nn.gather(var(x), x.layout.within_sample(dim), places)


def _from_start(index: Value, length: int) -> Variable:
    places = nn.cast(index.var, "int64")
    return places + nn.cast(places < 0, "int64") * length


def _rows_of(x: Any, index: Value) -> Variable:
    """Of a tensor with no batch."""
    if isinstance(x, torch.Tensor) and not x.is_floating_point() and (x.long().abs() > 2**24).any():
        raise Error("it looks up integers beyond 2**24, which float32 would round")
    x = value_of(x)
    length, *rest = x.layout.shape
    if x.layout.axis is not None:
        raise Error("it picks among the samples of a batch")
    matrix = nn.cast(shaped(x.data, [length, math.prod(rest)]), "float32")
    rows = nn.lookup(matrix, _from_start(index, length))
    return nn.cast(rows, x.layout.kind)


@rule("index_select")
def _index_select(c: Call, x: Any, dim: int, index: Any) -> Variable:
    if isinstance(index, torch.Tensor):
        return taken(x, dim, index.reshape(-1).tolist())
    if dim != 0:
        raise Error("computed indices are covered only along the first axis")
    return _rows_of(x, value_of(index))


@rule("index")
def _index(c: Call, x: Any, indices: Sequence[Any]) -> Variable:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [indices[dim] for dim in dims]
    if all(isinstance(i, torch.Tensor) for i in given) and dims[-1] - dims[0] == len(dims) - 1:
        return _at_constants(x, dims[0], given)
    if dims == [0]:
        return _rows_of(x, value_of(given[0]))
    x = value_of(x)
    if (
        dims != [0, 1]
        or given[0] is not SAMPLE_NUMBERS
        or (x.layout.axis, x.layout.shape[0]) != (0, 1)
    ):
        raise Error("of computed indices, `weight[ids]` and `x[arange(batch), places]` are covered")
    places = _from_start(value_of(given[1]), x.layout.shape[1])
    shape = [None, math.prod(n or 1 for n in places.shape)] + [1] * (x.layout.rank - 2)
    return nn.gather(x.var, 1, shaped(places, shape))


def _at_constants(x: Value, first: int, indices: Sequence[torch.Tensor]) -> Variable:
    shape, end = (
        x.layout.shape,
        first + sum(i.dim() if i.dtype == torch.bool else 1 for i in indices),
    )
    for dim in range(first, end):
        x.layout.within_sample(dim)
    axis = x.layout.axis
    axis = axis if axis is None or axis < first else axis - (end - first - 1)
    flat = x.viewed((*shape[:first], size := math.prod(shape[first:end]), *shape[end:]), axis)
    places = torch.arange(size).reshape(shape[first:end])[tuple(indices)]
    return taken(flat, first, places.reshape(-1).tolist())
