"""Transformers over a user's items, which guess the next one or rank a candidate.

On `EVENTS`, the input "history" has rows of item ids, and a 0 starts a new run of items within a
row. The outputs are unit vectors: "states" for each place, "query" for the last place, and "item"
for each id of the input "ids". On other features they take each history in `features.targets`,
followed by its target, and predict the label. `dim` is by default 128 on events, and otherwise 16.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cleave
from cleave import nn, optim
from cleave._core import Error, Program, Variable
from cleave.models.features import EVENTS, Features, Inputs
from cleave.models.heads import finish
from cleave.models.layers import hidden_layers, require_some, width_of

# From rows [batch, places, dim], and which places each of them sees, to new rows.
Encoder = Callable[[Variable, Variable], Variable]

_NEGATIVES = 1024


def sasrec(
    features: Features = EVENTS,
    *,
    dim: int | None = None,
    hidden: Sequence[int] = (128, 128),
    heads: int = 1,
    history: int = 50,
    dropout: float | None = None,
    temperature: float = 0.09,
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """SASRec: causal self-attention. `hidden` has the width of each block's feed-forward layer."""
    stack = _Stack(_sasrec_block, hidden, heads, _dropout(features, dropout))
    return _model("sasrec", features, stack, dim, history, temperature, optimizer, seed)


def bst(
    features: Features = EVENTS,
    *,
    dim: int | None = None,
    hidden: Sequence[int] = (128,),
    heads: int = 4,
    history: int = 50,
    dropout: float | None = None,
    temperature: float = 0.09,
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """The Behavior Sequence Transformer: norms come after their layers, and ReLUs leak."""
    stack = _Stack(_bst_block, hidden, heads, _dropout(features, dropout))
    return _model("bst", features, stack, dim, history, temperature, optimizer, seed)


def hstu(
    features: Features = EVENTS,
    *,
    dim: int | None = None,
    hidden: Sequence[int] = (128, 128),
    heads: int = 1,
    history: int = 50,
    dropout: float | None = None,
    temperature: float = 0.09,
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """HSTU: attention by SiLU and not softmax, with a gate in the place of a feed-forward layer.

    `hidden` has the width of each block's attention.
    """
    stack = _Stack(_hstu_block, hidden, heads, _dropout(features, dropout))
    return _model("hstu", features, stack, dim, history, temperature, optimizer, seed)


@dataclass(frozen=True)
class _Stack:
    """Blocks of one kind."""

    block: Callable[["_Stack", Variable, Variable, int, str], Variable]
    widths: Sequence[int]
    heads: int
    dropout: float

    def __call__(self, x: Variable, seen: Variable, prefix: str = "") -> Variable:
        for number, width in enumerate(self.widths, 1):
            x = self.block(self, x, seen, width, f"{prefix}block_{number}")
        return x


def _sasrec_block(stack: _Stack, x: Variable, seen: Variable, width: int, name: str) -> Variable:
    normal = nn.layer_norm(x, name=f"{name}.norm1")
    x += nn.dropout(_self_attention(normal, seen, stack.heads, name), stack.dropout)
    normal = nn.layer_norm(x, name=f"{name}.norm2")
    return x + nn.dropout(_feed_forward(normal, width, nn.relu, name), stack.dropout)


def _bst_block(stack: _Stack, x: Variable, seen: Variable, width: int, name: str) -> Variable:
    x += nn.dropout(_self_attention(x, seen, stack.heads, name), stack.dropout)
    x = nn.layer_norm(x, name=f"{name}.norm1")
    x += nn.dropout(_feed_forward(x, width, nn.leaky_relu, name), stack.dropout)
    return nn.layer_norm(x, name=f"{name}.norm2")


def _hstu_block(stack: _Stack, x: Variable, seen: Variable, width: int, name: str) -> Variable:
    normal = nn.layer_norm(x, name=f"{name}.norm1")
    gate, query, key, value = (
        nn.silu(nn.linear(normal, width, name=f"{name}.{part}"))
        for part in ("gate", "query", "key", "value")
    )
    shares = nn.silu(_scores(query, key, stack.heads, name)) * (seen[:, None] / width_of(seen))
    mixed = nn.layer_norm(_mix(shares, value, stack.heads), name=f"{name}.norm2")
    return x + nn.linear(nn.dropout(gate * mixed, stack.dropout), width_of(x), name=f"{name}.out")


def _by_head(x: Variable, heads: int) -> Variable:
    """[batch, places, width] as [batch, heads, places, width / heads]."""
    require_some(heads=heads)
    if width_of(x) % heads:
        raise Error(f"{heads} heads cannot share a width of {width_of(x)}")
    if heads == 1:
        return x[:, None]
    return nn.transpose(nn.reshape(x, [None, x.shape[1], heads, -1]), [0, 2, 1, 3])


def _scores(query: Variable, key: Variable, heads: int, name: str) -> Variable:
    """Of each place for each other, with a bias for how far back that lies.

    Unlike a vector for each position, that bias is the same wherever in its row a run starts.
    """
    places = range(query.shape[1] or 0)
    query, key = _by_head(query, heads), _by_head(key, heads)
    bias = cleave.parameter(f"{name}.distance", [heads, len(places)], rate_multiplier=10)
    bias = nn.take(bias, 1, [max(i - j, 0) for i in places for j in places])
    scores = nn.matmul(query / math.sqrt(width_of(query)), key, transpose_b=True)
    return scores + nn.reshape(bias, [heads, len(places), len(places)])


def _mix(shares: Variable, value: Variable, heads: int) -> Variable:
    mixed = shares @ _by_head(value, heads)
    return nn.reshape(mixed if heads == 1 else nn.transpose(mixed, [0, 2, 1, 3]), value.shape)


def _self_attention(x: Variable, seen: Variable, heads: int, name: str) -> Variable:
    query, key, value = (
        nn.linear(x, width_of(x), bias=part != "key", name=f"{name}.{part}")
        for part in ("query", "key", "value")
    )
    shares = nn.softmax(_scores(query, key, heads, name), mask=seen[:, None])
    return nn.linear(_mix(shares, value, heads), width_of(x), name=f"{name}.out")


def _feed_forward(
    x: Variable, width: int, activation: Callable[[Variable], Variable], name: str
) -> Variable:
    return nn.linear(
        activation(nn.linear(x, width, name=f"{name}.fc1")), width_of(x), name=f"{name}.fc2"
    )


def _earlier(places: int) -> Variable:
    return nn.constant([[float(j <= i) for j in range(places)] for i in range(places)])


def _dropout(features: Features, given: float | None) -> float:
    """A log is trained on for many epochs, and labelled samples for few."""
    return given if given is not None else 0.4 if features.events else 0


def _model(
    model: str,
    features: Features,
    stack: _Stack,
    dim: int | None,
    history: int,
    temperature: float,
    optimizer: optim.Optimizer | None,
    seed: int,
) -> Program:
    if features.events:
        dim = 128 if dim is None else dim
        return next_item(features, stack, dim, history, stack.dropout, temperature, optimizer, seed)
    if not features.targets:
        raise Error(
            f"{model} needs a log, as in --user user --item item --time time; or a label and a "
            "list that shares its ids with a categorical column, as in --shared item,history"
        )
    return _ranker(features, stack, 16 if dim is None else dim, history, optimizer, seed)


def next_item(
    features: Features,
    encode: Encoder,
    dim: int,
    history: int,
    dropout: float,
    temperature: float,
    optimizer: optim.Optimizer | None,
    seed: int,
) -> Program:
    """Learns each place's "label", the next item, by a sampled softmax over the table "emb"."""
    if history < 2:
        raise Error(f"history must be at least 2, got {history}")
    with Program(seed=seed) as program:
        ids = cleave.input("history", [None, history], "int64")
        label = cleave.input("label", [None, history], "int64")
        small = cleave.init.normal(0, 0.02)
        table = cleave.table("emb", dim, padding_id=0, init=small, **features.tables)
        starts = nn.equal(ids, 0)
        run = nn.cumsum(starts, 1)
        seen = nn.equal(run[..., None], run[:, None]) * _earlier(history)
        # The zeros that a 0 reads as would get a vast gradient from each norm.
        x = nn.lookup(table, ids) + starts[..., None] * cleave.parameter("start", [dim], init=small)
        x = nn.dropout(nn.layer_norm(x, name="first"), dropout)
        x = nn.layer_norm(encode(x, seen), name="out")
        nn.identity(nn.normalize(x, name="states")[:, -1], name="query")
        items = nn.lookup(table, cleave.input("ids", [None, 1], "int64"))
        nn.normalize(nn.flatten(items), name="item")
        losses = nn.sampled_softmax_cross_entropy(
            x, table, label, _NEGATIVES, temperature, name="matches"
        )
        loss = nn.mean(losses, weight=nn.not_equal(label, 0), name="loss")
        (optimizer or optim.Adagrad(0.025)).minimize(loss)
    return program


def _ranker(
    features: Features,
    encode: _Stack,
    dim: int,
    history: int,
    optimizer: optim.Optimizer | None,
    seed: int,
) -> Program:
    with Program(seed=seed) as program:
        inputs = Inputs(features)
        table = inputs.table("emb", dim)
        columns = nn.lookup(table, inputs.ids)
        parts = [columns]
        for name, ids in inputs.lists.items():
            if name not in features.targets:
                parts.append(inputs.pooled(table, name))
                continue
            rows = nn.lookup(table, ids, weights=inputs.list_weights.get(name))
            past, mask = nn.pad(rows, history, keep_last=True)
            # The target takes the first free place, so that distances are counted from it.
            free = 1 - nn.concat([mask, mask[:, :1] * 0], axis=1)
            at_target = nn.equal(nn.cumsum(free, 1), 1)[..., None]
            target = nn.take(columns, 1, [features.targets[name]])
            x = nn.concat([past, past[:, :1] * 0], axis=1) + at_target * target
            x = encode(x, nn.ones_like(at_target) * _earlier(history + 1), f"{name}.")
            parts.append(nn.sum(x * at_target, axis=1))
        x = hidden_layers(inputs.with_dense(*parts), (128, 64))
        finish(
            nn.linear(x, features.outputs, name="out"), features, optimizer or optim.Adagrad(0.01)
        )
    return program
