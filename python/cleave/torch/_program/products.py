"""Rules for products."""

import math
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from cleave import nn
from cleave._core import Error, Variable
from cleave.torch._program.registry import RULES, Call, rule, var
from cleave.torch._program.shapes import padded, permuted, taken
from cleave.torch._program.values import LARGEST, Layout, Value, aligned, shaped, value_of


def contract(operands: Sequence[tuple[Value, str]], result: str) -> Value:
    """Einstein's sum of tensors with their letters, where a length of 1 broadcasts."""
    lengths: dict[str, int] = {}
    for x, letters in operands:
        for letter, length in zip(letters, x.layout.shape, strict=True):
            lengths[letter] = max(lengths.get(letter, 1), length)
    places = {(s[x.layout.axis], x.layout.outer) for x, s in operands if x.layout.axis is not None}
    if len(places) > 1:
        raise Error("it pairs the samples of a batch")
    of_batch, outer = places.pop() if places else ("?", 1)
    batch = next(letter for letter in string.ascii_letters if letter not in lengths)
    terms, variables = [], []
    for x, letters in operands:
        own = {a: n for a, n in zip(letters, x.layout.shape, strict=True) if n > 1}
        if len(own) != sum(n > 1 for n in x.layout.shape):
            raise Error("it takes a diagonal")
        is_batched = x.layout.axis is not None
        terms.append(batch * is_batched + "".join(own))
        variables.append(nn.cast(shaped(x.data, [None] * is_batched + [*own.values()]), "float32"))
    kept = batch * (of_batch in result) + "".join(a for a in result if lengths[a] > 1)
    axis = result.index(of_batch) if of_batch in result else None
    layout = Layout(tuple(lengths[letter] for letter in result), torch.float32, axis, outer)
    return Value(nn.einsum(f"{','.join(terms)}->{kept}", *variables), layout)


@rule("einsum")
def _einsum(c: Call, equation: str, tensors: Sequence[Any], path: Any = None) -> Value:
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    operands, most = [], 0
    for x, letters in zip(map(value_of, tensors), inputs.split(","), strict=True):
        unnamed = x.layout.rank + 3 - len(letters) if "..." in letters else 0
        operands.append((x, letters.replace("...", spare[:unnamed][::-1])))
        most = max(most, unnamed)
    if not arrow:
        result = "..." + "".join(sorted(a for a in inputs if a.isalpha() and inputs.count(a) == 1))
    return contract(operands, result.replace("...", spare[:most][::-1]))


def _is_within_samples(x: Value, weight: Value) -> bool:
    own = x.layout
    return weight.layout.axis is None and weight.layout.rank == 2 and own.axis != own.rank - 1


def product(c: Call, a: Any, b: Any, *, transpose_b: bool = False) -> Value:
    a, b = value_of(a), value_of(b)
    if _is_within_samples(a, b):
        columns = b.layout.shape[0 if transpose_b else 1]
        layout = replace(a.layout, shape=(*a.layout.shape[:-1], columns))
        return Value(nn.matmul(a.var, nn.transpose(b.var) if transpose_b else b.var), layout)
    stack, of_a, of_b = "abcdefgh", a.layout.rank, b.layout.rank
    left = (stack + "mk")[-of_a:]
    right = (stack + ("nk" if transpose_b else "kn"))[-of_b:] if of_b > 1 else "k"
    leading = max(left[:-2], right[:-2], key=len)
    return contract([(a, left), (b, right)], leading + "m" * (of_a > 1) + "n" * (of_b > 1))


RULES["matmul"] = RULES["mm"] = RULES["bmm"] = product


@rule("linear")
def _linear(c: Call, x: Any, weight: Any, bias: Any = None) -> Variable:
    y = product(c, x, weight, transpose_b=True).var
    return y if bias is None else nn.add(y, c.operand(bias))


@rule("addmm")
def _add_product(c: Call, x: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Variable:
    y = product(c, a, b).var
    return nn.add(
        y if alpha == 1 else y * alpha, c.operand(x) if beta == 1 else c.operand(x) * beta
    )


@rule("scaled_dot_product_attention")
def _attention(
    c: Call,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    query = value_of(query)
    factor = 1 / math.sqrt(query.layout.shape[-1]) if scale is None else scale
    scores = product(c, query.like(query.data * factor), key, transpose_b=True)
    if is_causal:
        attn_mask = torch.ones(scores.layout.shape[-2:], dtype=torch.bool).tril()
    logits, mask = scores.var, None
    if attn_mask is not None:
        mask = aligned(given := value_of(attn_mask), scores.layout, "float32")
        if given.layout.dtype != torch.bool:
            logits, mask = logits + mask, mask > -LARGEST
    shares = nn.softmax(logits, mask=mask)
    return product(c, scores.like(nn.dropout(shares, dropout_p) if dropout_p else shares), value)


@rule("convolution")
def _convolution(
    c: Call,
    x: Value,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    if x.layout.rank != 3 or x.layout.axis != 0 or transposed or groups != 1:
        raise Error("only a plain convolution along one axis is covered")
    kernel = value_of(weight)
    x = permuted(padded(c, x, [padding[0]] * 2), [0, 2, 1])
    units, length = c.out.shape[1:]
    terms = []
    for tap in range(kernel.layout.shape[2]):
        places = [(tap * dilation[0]) + (i * stride[0]) for i in range(length)]
        matrix = shaped(taken(kernel, 2, [tap]), kernel.layout.shape[:2])
        terms.append(nn.matmul(taken(x, 1, places), matrix, transpose_b=True))
    total = sum(terms[1:], terms[0] if bias is None else terms[0] + var(bias))
    return permuted(
        Value(total, replace(x.layout, shape=(c.out.shape[0], length, units))), [0, 2, 1]
    )
