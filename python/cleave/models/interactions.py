"""Networks that learn how columns act together: by attention, by products or by masks."""

from collections.abc import Sequence

from cleave import nn, optim
from cleave._core import Error, Program, Variable
from cleave.models.features import CRITEO, Features, Inputs, join
from cleave.models.heads import finish
from cleave.models.layers import first_order, hidden_layers, require_some, width_of


def autoint(
    features: Features = CRITEO,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (256, 128),
    layers: int = 2,
    heads: int = 2,
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """AutoInt+: the columns' rows attend to one another, beside a network."""
    with Program(seed=seed) as program:
        inputs = Inputs(features)
        x = fields = inputs.embed(inputs.table("emb", dim))
        for layer in range(1, layers + 1):
            query, key, value, kept = (
                nn.linear(x, dim, bias=False, name=f"block_{layer}.{part}")
                for part in ("query", "key", "value", "residual")
            )
            x = nn.relu(nn.attention(query, key, value, heads=heads) + kept)
        both = nn.concat([nn.flatten(x), hidden_layers(inputs.with_dense(fields), hidden)], axis=1)
        output = nn.linear(both, features.outputs, name="out")
        finish(output, features, optimizer or optim.Adagrad(0.01))
    return program


def xdeepfm(
    features: Features = CRITEO,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (256, 128),
    maps: Sequence[int] = (16, 16),
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """xDeepFM: `wide_deep`, and a compressed interaction network with so many `maps` a layer."""
    with Program(seed=seed) as program:
        inputs = Inputs(features)
        fields = inputs.embed(inputs.table("emb", dim))
        x = first = nn.transpose(fields)
        parts = [hidden_layers(inputs.with_dense(fields), hidden)]
        for layer, count in enumerate(maps, 1):
            products = nn.reshape(x[..., None] * first[:, :, None], [None, dim, -1])
            x = nn.linear(products, count, bias=False, name=f"cross{layer}")
            parts.append(nn.sum(x, axis=1))
        output = first_order(inputs) + nn.linear(join(parts, axis=1), features.outputs, name="out")
        finish(output, features, optimizer or optim.Adagrad(0.01))
    return program


def masknet(
    features: Features = CRITEO,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (128, 128),
    bottleneck: int = 64,
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """A serial MaskNet: each layer's input is multiplied by a mask that is made from the sample."""
    with Program(seed=seed) as program:
        x = sample = Inputs(features).vector(dim)
        for block, width in enumerate(hidden, 1):
            name = f"block_{block}"
            x *= 1 + _gate(sample, [bottleneck], x, f"{name}.mask")
            x = nn.linear(x, width, bias=False, name=f"{name}.fc")
            x = nn.relu(nn.layer_norm(x, name=f"{name}.norm"))
        output = nn.linear(x, features.outputs, name="out")
        finish(output, features, optimizer or optim.Adagrad(0.01))
    return program


def finalmlp(
    features: Features = CRITEO,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (128, 64),
    gate: Sequence[int] = (64,),
    heads: int = 4,
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """FinalMLP: two networks over gated features, which meet in a bilinear form for each head."""
    require_some(heads=heads, layers=len(hidden))
    if hidden[-1] % heads:
        raise Error(f"the last hidden width must be a multiple of {heads}, got {hidden[-1]}")
    size = hidden[-1] // heads
    with Program(seed=seed) as program:
        x = Inputs(features).vector(dim)
        first, second = (
            hidden_layers(
                x * (2 * nn.sigmoid(_gate(x, gate, x, f"{name}.gate"))), hidden, f"{name}.fc"
            )
            for name in ("stream_1", "stream_2")
        )
        output = nn.linear(nn.concat([first, second], axis=1), features.outputs, name="out")
        for head, (a, b) in enumerate(
            zip(nn.split(first, heads), nn.split(second, heads), strict=True), 1
        ):
            forms = nn.linear(a, features.outputs * size, bias=False, init=0, name=f"cross{head}")
            output += nn.sum(nn.reshape(forms, [None, -1, size]) * b[:, None], axis=2)
        finish(output, features, optimizer or optim.Adagrad(0.01))
    return program


def _gate(x: Variable, widths: Sequence[int], gated: Variable, name: str) -> Variable:
    """A number for each of `gated`, from a network over x."""
    return nn.linear(hidden_layers(x, widths, f"{name}.fc"), width_of(gated), name=f"{name}.out")
