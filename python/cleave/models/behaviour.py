"""Models of what a user does next: attention over a history, and retrieval."""

from collections.abc import Sequence

import cleave
from cleave import nn, optim
from cleave._core import Error, Program, Variable
from cleave.models.features import Features, Inputs
from cleave.models.heads import finish, objective
from cleave.models.layers import hidden_layers, require_one_label
from cleave.models.sequences import next_item


def din(
    features: Features,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (128, 64),
    attention: Sequence[int] = (32,),
    history: int = 50,
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """Deep Interest Network: the last `history` items of a list, weighed by their fit to a target.

    `features.targets` says which column each history belongs to.
    """
    if not features.targets:
        raise Error(
            "din needs a list that shares its ids with a categorical column, its target; "
            "name the two as in --shared item,history"
        )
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
            target = nn.take(columns, 1, [features.targets[name]] * history)
            pairs = nn.concat([past, target, past - target, past * target], axis=2)
            x = hidden_layers(pairs, attention, f"{name}.attention")
            scores = nn.flatten(nn.linear(x, 1, bias=False, name=f"{name}.score"))
            parts.append(nn.expand_dims(nn.softmax(scores, mask=mask), 1) @ past)
        x = hidden_layers(inputs.with_dense(*parts), hidden)
        output = nn.linear(x, features.outputs, name="out")
        finish(output, features, optimizer or optim.Adagrad(0.01))
    return program


def two_tower(
    features: Features,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (64,),
    temperature: float = 0.1,
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """Retrieval: unit vectors "query" and "item", whose dot product is the "prediction".

    The last categorical column that is not context is the item, and all other columns describe the
    query. Each sample is a match, and the other items of the step are its negatives,
    with the log Q correction. In a binary task, only the samples labelled 1 are matches.

    On a log of events, the query is instead the mean of the user's last 49 items.
    """
    require_one_label("two_tower", features)
    if not features.events and (not features.subjects or features.fields + features.numeric < 2):
        raise Error(
            "two_tower needs a categorical column for the item, and one for the query; "
            "name them in --categorical"
        )
    if not temperature > 0:
        raise Error(f"the temperature must be above 0, got {temperature}")

    def layers(x: Variable, name: str) -> Variable:
        return nn.linear(hidden_layers(x, hidden, f"{name}.fc"), dim, name=f"{name}.out")

    def tower(x: Variable, name: str) -> Variable:
        x = layers(x, name)
        length = nn.sqrt(nn.sum(nn.square(x), axis=1, keepdims=True) + 1e-6)
        return nn.divide(x, length, name=name)

    def of_the_mean(x: Variable, seen: Variable) -> Variable:
        return layers(seen @ x / nn.sum(seen, axis=2, keepdims=True), "query")

    if features.events:
        return next_item(features, of_the_mean, dim, 50, 0, temperature, optimizer, seed)
    with Program(seed=seed) as program:
        inputs = Inputs(features)
        table = inputs.table("emb", dim, init=cleave.init.normal(0, 0.1))
        last = features.subjects[-1]
        others = [place for place in range(features.categorical) if place != last]
        parts = [nn.lookup(table, nn.take(inputs.ids, 1, others))] if others else []
        parts += [inputs.pooled(table, name) for name in inputs.lists]
        query = tower(inputs.with_dense(*parts), "query")
        ids = inputs.column(last)
        item = tower(nn.lookup(table, ids), "item")
        nn.sum(query * item, axis=1, keepdims=True, name="prediction")

        weight = cleave.input("weight", [None, 1]) if features.weighted else None
        label = cleave.input("label", [None, 1]) if features.task == "binary" else None
        counted = weight if label is None else label if weight is None else label * weight
        nn.in_batch_accuracy(query, item, ids, weight=counted, name="accuracy")
        losses = nn.in_batch_softmax(query / temperature, item, ids, name="matches")
        (optimizer or optim.Adagrad(0.05)).minimize(
            objective(losses, features.heads[0], weight, label)
        )
    return program
