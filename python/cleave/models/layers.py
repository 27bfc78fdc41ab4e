"""The pieces that several models share."""

from collections.abc import Sequence

import cleave
from cleave import nn
from cleave._core import Error, Variable
from cleave.models.features import Features, Inputs


def hidden_layers(x: Variable, widths: Sequence[int], name: str = "fc") -> Variable:
    """Linear layers NAME1, NAME2, ..., each followed by a ReLU."""
    for number, width in enumerate(widths, 1):
        x = nn.relu(nn.linear(x, width, name=f"{name}{number}"))
    return x


def first_order(inputs: Inputs) -> Variable:
    """The sum of a weight for each id, from a new table "first": [batch, outputs]."""
    table = inputs.table("first", inputs.features.outputs, init=0)
    return nn.sum(inputs.embed(table), axis=1)


def linear_terms(inputs: Inputs, bias_rate: float = 1) -> Variable:
    """A bias, plus a weight for each id and each numeric column: [batch, outputs]."""
    outputs = inputs.features.outputs
    terms = [first_order(inputs)] if inputs.features.fields else []
    if inputs.dense is not None:
        terms.append(nn.linear(inputs.dense, outputs, bias=False, init=0, name="linear"))
    bias = cleave.parameter("linear.bias", [outputs], rate_multiplier=bias_rate)
    return sum(terms[1:], terms[0] + bias)


def second_order(inputs: Inputs, table: Variable, fields: Variable) -> Variable:
    """The sum of the dot products of all pairs of features: [batch, 1].

    `fields` is `inputs.embed(table)`. Each entry of a weighted list is a feature of its own.
    """

    def pairs(rows: Variable) -> Variable:
        twice = nn.square(nn.sum(rows, axis=1)) - nn.sum(nn.square(rows), axis=1)
        return 0.5 * nn.sum(twice, axis=1, keepdims=True)

    total = pairs(fields)
    for name, weights in inputs.list_weights.items():
        total += pairs(nn.lookup(table, inputs.lists[name], weights=weights))
    return total


def require_one_output(model: str, features: Features) -> None:
    """Refuses a multiclass task."""
    if any(head.task == "multiclass" for head in features.heads):
        raise Error(f"{model} gives one number a sample, so it cannot do a multiclass task")


def require_one_label(model: str, features: Features) -> None:
    """Refuses several labels, and a multiclass task."""
    if features.labels:
        raise Error(f"{model} predicts one label; for several there is 'mmoe', among others")
    require_one_output(model, features)


def require_some(**counts: int) -> None:
    """Refuses a count that is not at least 1."""
    for name, count in counts.items():
        if count < 1:
            raise Error(f"{name} must be at least 1, got {count}")


def width_of(x: Variable) -> int:
    """The length of the last axis."""
    width = x.shape[-1]
    assert width is not None
    return width
