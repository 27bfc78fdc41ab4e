"""Networks over a row for each column."""

from collections.abc import Sequence

from cleave import nn, optim
from cleave._core import Error, Program
from cleave.models.features import CRITEO, Features, Inputs, join
from cleave.models.heads import finish
from cleave.models.layers import (
    first_order,
    hidden_layers,
    require_one_output,
    second_order,
)


def mlp(
    features: Features,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (128, 64),
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """A multilayer perceptron over all features."""
    with Program(seed=seed) as program:
        x = hidden_layers(Inputs(features).vector(dim), hidden)
        output = nn.linear(x, features.outputs, name="out")
        finish(output, features, optimizer or optim.Adagrad(0.01))
    return program


def ctr_dnn(
    features: Features = CRITEO,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (400, 400, 400),
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """Paddle's click model: `mlp`, with three wide layers."""
    return mlp(features, dim=dim, hidden=hidden, optimizer=optimizer, seed=seed)


def wide_deep(
    features: Features = CRITEO,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (256, 128),
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """Wide & Deep: a weight for each id, added to a network's output."""
    with Program(seed=seed) as program:
        inputs = Inputs(features)
        wide = first_order(inputs)
        deep = nn.linear(hidden_layers(inputs.vector(dim), hidden), features.outputs, name="out")
        finish(wide + deep, features, optimizer or optim.Adagrad(0.01))
    return program


def deepfm(
    features: Features = CRITEO,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (256, 128),
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """DeepFM: a factorisation machine and a network that share their rows."""
    require_one_output("deepfm", features)
    with Program(seed=seed) as program:
        inputs = Inputs(features)
        table = inputs.table("emb", dim)
        fields = inputs.embed(table)
        deep = nn.linear(
            hidden_layers(inputs.with_dense(fields), hidden), features.outputs, name="out"
        )
        output = first_order(inputs) + second_order(inputs, table, fields) + deep
        finish(output, features, optimizer or optim.Adagrad(0.01))
    return program


def dcn(
    features: Features = CRITEO,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (256, 128),
    cross_layers: int = 2,
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """DCN-v2: layers that multiply features with one another, beside a network."""
    with Program(seed=seed) as program:
        x = Inputs(features).vector(dim)
        width = features.fields * dim + features.numeric
        crossed = x
        for number in range(1, cross_layers + 1):
            crossed = x * nn.linear(crossed, width, name=f"cross{number}") + crossed
        both = nn.concat([crossed, hidden_layers(x, hidden)], axis=1)
        output = nn.linear(both, features.outputs, name="out")
        finish(output, features, optimizer or optim.Adagrad(0.01))
    return program


def dlrm(
    features: Features = CRITEO,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (256, 128),
    bottom: Sequence[int] = (64,),
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """DLRM: a network over the dot products of all pairs of rows.

    A bottom network turns the numeric columns into one more row.
    """
    count = features.fields + (features.numeric > 0)
    if count < 2:
        raise Error("dlrm needs two categorical or list columns, or one and a numeric column")
    with Program(seed=seed) as program:
        inputs = Inputs(features)
        rows = inputs.embed(inputs.table("emb", dim))
        parts = []
        if inputs.dense is not None:
            parts.append(hidden_layers(inputs.dense, [*bottom, dim], "bottom"))
            rows = nn.concat([nn.expand_dims(parts[0], 1), rows], axis=1)
        products = nn.flatten(nn.matmul(rows, rows, transpose_b=True))
        below_diagonal = [i * count + j for i in range(count) for j in range(i)]
        parts.append(nn.take(products, 1, below_diagonal))
        x = hidden_layers(join(parts, axis=1), hidden)
        output = nn.linear(x, features.outputs, name="out")
        finish(output, features, optimizer or optim.Adagrad(0.01))
    return program
