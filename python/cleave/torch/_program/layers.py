"""Rules for embeddings, norms and recurrence."""

import math
from collections.abc import Sequence
from typing import Any

from cleave import nn
from cleave._core import Error, Variable
from cleave._core import nn as parts
from cleave.torch._program.products import product
from cleave.torch._program.registry import Call, rule, var
from cleave.torch._program.shapes import moved_last, permuted
from cleave.torch._program.values import Layout, Value, Whole, shaped, value_of

TABLE = "a table other than in a lookup"
ENTRIES, STARTS = "the values of lists outside a bag", "the offsets of lists outside a bag"


@rule("embedding")
def _embedding(
    c: Call,
    weight: Any,
    indices: Any,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Variable:
    if scale_grad_by_freq:
        raise Error("scale_grad_by_freq is not covered")
    ids = var(indices)
    is_table = isinstance(weight, Whole)
    rows = nn.lookup(weight.var if is_table else var(weight), ids)
    if padding_idx < 0 or (is_table and weight.padding_row is None):
        return rows
    is_padding = nn.equal(ids, padding_idx)[..., None]
    return nn.where(is_padding, weight.padding_row if is_table else nn.stop_gradient(rows), rows)


@rule("embedding_bag")
def _bag(
    c: Call,
    weight: Any,
    indices: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[Variable | None]:
    def by_sample(x: Any) -> Variable:
        if isinstance(x, Whole) and x.what == ENTRIES:
            return x.var  # type: ignore[no-any-return]
        layout = value_of(x).layout
        return shaped(x.data, [None, c.out.shape[0], layout.shape[0] // c.out.shape[0]])

    of_lists = isinstance(indices, Whole)
    is_regular = isinstance(offsets, Whole) and (offsets.what == STARTS) == of_lists
    if scale_grad_by_freq or not is_regular or (of_lists and offsets.var is not indices.var):
        raise Error("a bag takes a matrix of ids, or the values and offsets of one cleave.Ragged")
    if include_last_offset:
        raise Error("include_last_offset is not covered")
    if not isinstance(weight, Whole) and padding_idx is not None:
        raise Error("a bag with padding_idx cannot share its weight")
    weights = None if per_sample_weights is None else by_sample(per_sample_weights)
    table = weight.var if isinstance(weight, Whole) else var(weight)
    rows = nn.lookup(table, by_sample(indices), ("sum", "mean", "max")[mode], weights)
    return [rows, None, None, None]


def _affine(x: Variable, weight: Any, bias: Any) -> Variable:
    width = x.shape[-1:]
    x = x if weight is None else x * shaped(var(weight), width)
    return x if bias is None else x + shaped(var(bias), width)


@rule("native_layer_norm")
def _layer_norm(
    c: Call, x: Value, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> list[Variable | None]:
    x.layout.within_sample(-len(normalized_shape))
    shape = (*x.layout.own_shape[: -len(normalized_shape)], math.prod(normalized_shape))
    return [_affine(parts.standardize(shaped(x.data, shape), eps), weight, bias), None, None]


@rule("_native_batch_norm_legit_functional")
def _batch_norm(
    c: Call,
    x: Value,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value | None]:
    last, back = moved_last(x, 1)
    mean, variance = var(running_mean), var(running_var)
    if training:
        scale, shift = (None if each is None else var(each) for each in (weight, bias))
        y = parts.standardize_batch(last.var, mean, variance, momentum, eps, scale, shift)
    else:
        y = _affine((last.var - mean) / nn.sqrt(variance + eps), weight, bias)
    result = permuted(last.like(y), back)
    return [result, None, None, running_mean, running_var]  # which a second use goes on from


@rule("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(c: Call, *arguments: Any) -> Any:
    return _batch_norm(c, *arguments[:5], False, *arguments[5:])[:3]


@rule("gru.input")
def _gru(
    c: Call,
    x: Value,
    hx: Any,
    params: Sequence[Any],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Variable]:
    if x.layout.rank != 3 or x.layout.axis != (0 if batch_first else 1) or not x.layout.drops_axis:
        raise Error("its batch must be that of the feed")
    starts, weights = c.whole(hx, c.outs[1]), iter(params)
    steps = x.var
    ends: list[Variable] = []
    for layer in range(num_layers):
        if layer and dropout and train:
            steps = nn.dropout(steps, dropout)
        outputs = []
        for order in (1, -1)[: 1 + bidirectional]:
            of_input, of_state = next(weights), next(weights)
            biases = [var(next(weights)) if has_biases else None for _ in range(2)]
            layout = Layout((1, *(n or 0 for n in steps.shape[1:])), x.layout.dtype, 0)
            gates = product(c, Value(steps, layout), of_input, transpose_b=True).var
            gates = gates if biases[0] is None else gates + biases[0]
            ordered = gates if order == 1 else gates[:, ::-1]
            states = parts.gru_states(ordered, var(of_state), biases[1], starts[:, len(ends)], None)
            ends.append(states[:, -1])
            outputs.append(states if order == 1 else states[:, ::-1])
        steps = nn.concat(outputs) if bidirectional else outputs[0]
    return [steps, nn.stack(ends)]
