"""Follows one graph, and builds what each node computes."""

import operator
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from cleave import nn
from cleave._core import Error, Variable
from cleave.torch._program import elements, layers, products, reductions, shapes
from cleave.torch._program.registry import RULES, Call
from cleave.torch._program.values import Layout, Value, Whole, shaped

del elements, layers, products, reductions, shapes  # which have added their rules

_NOT_THE_USERS = tuple(str(path) for path in (Path(torch.__file__).parent, Path(__file__).parent))


def line_of(node: Node) -> str:
    frames = re.findall(
        r'File "(.+)", line (\d+), in .*\n\s*(.*)', node.meta.get("stack_trace", "")
    )
    own = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)] or frames
    return "\n  at {}:{}: {}".format(*own[-1]) if own else ""


class Lowering:
    def __init__(self, values: Mapping[Node, Any], batch: Any, samples: Variable) -> None:
        """`values` are those of the placeholders, and `batch` is the symbol for its size."""
        self._values = dict(values)
        self._batch = batch
        self._samples = samples

    def value(self, node: Node) -> Any:
        return self._values[node]

    def follow(self, graph: torch.fx.Graph, wanted: list[Node]) -> None:
        needed = set(wanted)
        for node in reversed(graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        for node in graph.nodes:
            if node in needed and node not in self._values:
                try:
                    self._values[node] = self._lower(node)
                except Error as error:
                    raise Error(f"cannot convert {node.target}: {error}{line_of(node)}") from None

    def _times_batch(self, length: Any) -> int | None:
        """The factor, if that is what the length is."""
        expression = length.node.expr
        if expression.free_symbols != {self._batch}:
            return None
        one, two, three = (int(expression.subs(self._batch, n)) for n in (1, 2, 3))
        return one if (two, three) == (2 * one, 3 * one) else None

    def layout_of(self, tensor: torch.Tensor) -> Layout:
        free = [i for i, n in enumerate(tensor.shape) if _is_free(n)]
        if not free:
            return Layout(tuple(map(int, tensor.shape)), tensor.dtype)
        if len(free) > 1 or (factor := self._times_batch(tensor.shape[free[0]])) is None:
            raise Error("its shape depends on the data, or on the batch in more than one way")
        shape = (factor if i == free[0] else int(n) for i, n in enumerate(tensor.shape))
        return Layout(tuple(shape), tensor.dtype, free[0])

    def _lower(self, node: Node) -> Any:
        result = node.meta.get("val")
        if isinstance(result, torch.SymInt | int):
            return self._size(result)
        arguments, options = torch.fx.map_arg((node.args, node.kwargs), self.value)
        if node.target is operator.getitem:
            if arguments[0][arguments[1]] is None:
                raise Error("only the first result of this op is covered")
            return arguments[0][arguments[1]]
        if not isinstance(node.target, torch._ops.OpOverload):
            raise Error("no rule covers it")
        given = [x for x in tree_leaves((arguments, options)) if isinstance(x, Value | Whole)]
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags
        if not given and not is_random:
            return node.target(*arguments, **options)
        overload = str(node.target).removeprefix("aten.")
        rule = RULES.get(overload) or RULES.get(overload.partition(".")[0])
        if rule is None:
            raise Error("no rule covers it")
        is_one = isinstance(result, torch.Tensor)
        tensors = [result] if is_one else [result[0], *result[1:]]
        if overload.startswith("embedding_bag"):
            del tensors[1:]  # whose lengths are those of lists
        if isinstance(given[0] if given else None, Whole) and overload.startswith("_to_copy"):
            return given[0]
        outs = [_after(self.layout_of(tensor), given) for tensor in tensors]
        if is_one and 0 in outs[0].shape:
            return torch.empty(0, dtype=outs[0].dtype)
        call = Call(outs, self._samples)
        made = rule(call, *arguments, **options)
        if is_one:
            return _wrapped(call, made, outs[0])
        return [_wrapped(call, *each) for each in zip(made, outs, strict=False)]

    def _size(self, size: Any) -> Any:
        """As a number, the size of the batch is that of all sync trainers."""
        if not _is_free(size):
            return int(size)
        if (factor := self._times_batch(size)) is None:
            return Whole("a size that is no multiple of the batch's")
        return Value(nn.sum(self._samples) * factor, Layout((), torch.float32))


def _is_free(length: Any) -> bool:
    return isinstance(length, torch.SymInt) and bool(length.node.expr.free_symbols)


def _after(out: Layout, given: list[Any]) -> Layout:
    """An op that is no view keeps the place of the batch within its axis."""
    batched = [x.layout for x in given if isinstance(x, Value) and x.layout.axis is not None]
    return replace(out, outer=batched[0].outer) if batched and out.axis is not None else out


def _wrapped(call: Call, made: Any, out: Layout) -> Any:
    if not isinstance(made, Variable):
        return made
    if out.axis is None and None in made.shape:
        raise Error("it takes a part of the batch")
    if out.axis is not None and None not in made.shape:
        return Value(call.whole(Value(made, Layout(made.shape, out.dtype))), out)  # type: ignore[arg-type]
    return Value(made, out)


def with_batch_first(x: Value) -> Variable:
    if x.layout.axis not in (None, 0) or not (x.layout.axis is None or x.layout.drops_axis):
        raise Error("it must have one entry for each sample along its first axis, or none")
    return shaped(x.data, x.layout.own_shape)
