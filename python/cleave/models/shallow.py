"""Linear models and factorisations."""

from dataclasses import replace

import cleave
from cleave import nn, optim
from cleave._core import Error, Program
from cleave.models.features import CRITEO, Features, Inputs
from cleave.models.heads import finish
from cleave.models.layers import linear_terms, require_one_label, require_one_output, second_order


def _bias_rate(features: Features) -> float:
    """Unless the label is centred, the common bias has the furthest to go: to the mean label."""
    return 1 if features.label_mean else 20


def linear_regression(
    features: Features, *, optimizer: optim.Optimizer | None = None, seed: int = 0
) -> Program:
    """Least squares. The label is taken as a number, even if it is always 0 or 1."""
    require_one_label("linear regression", features)
    features = replace(features, task="regression")
    with Program(seed=seed) as program:
        # A rate that the caller chose for SGD could diverge if it were multiplied.
        output = linear_terms(Inputs(features), 1 if optimizer else _bias_rate(features))
        finish(output, features, optimizer or optim.Adagrad(0.5))
    return program


def logistic_regression(
    features: Features = CRITEO, *, optimizer: optim.Optimizer | None = None, seed: int = 0
) -> Program:
    """A linear classifier, of two classes or more."""
    if any(head.task == "regression" for head in features.heads):
        raise Error("logistic regression needs a label of classes; for numbers there is 'linear'")
    with Program(seed=seed) as program:
        finish(linear_terms(Inputs(features)), features, optimizer or optim.Adagrad(0.05))
    return program


def fm(
    features: Features = CRITEO,
    *,
    dim: int = 16,
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """A factorisation machine: a linear model, plus a dot product for each pair of ids."""
    require_one_output("fm", features)
    with Program(seed=seed) as program:
        inputs = Inputs(features)
        table = inputs.table("emb", dim)
        output = second_order(inputs, table, inputs.embed(table))
        output += linear_terms(inputs, _bias_rate(features) if features.task == "regression" else 1)
        finish(output, features, optimizer or optim.Adagrad(0.02))
    return program


def ffm(
    features: Features = CRITEO,
    *,
    dim: int = 4,
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """A field-aware factorisation machine: an id has a vector for each column that it meets."""
    require_one_output("ffm", features)
    count = features.fields
    if count < 2:
        raise Error("ffm needs two categorical or list columns; for one there is 'fm'")
    with Program(seed=seed) as program:
        inputs = Inputs(features)
        rows = inputs.embed(inputs.table("emb", (count - 1) * dim))
        vectors = nn.reshape(rows, [None, count * (count - 1), dim])
        pairs = [(i, j) for i in range(count) for j in range(i)]
        later = nn.take(vectors, 1, [i * (count - 1) + j for i, j in pairs])
        earlier = nn.take(vectors, 1, [j * (count - 1) + i - 1 for i, j in pairs])
        output = nn.sum(nn.flatten(later * earlier), axis=1, keepdims=True)
        output += linear_terms(inputs, _bias_rate(features) if features.task == "regression" else 1)
        finish(output, features, optimizer or optim.Adagrad(0.02))
    return program


def matrix_factorization(
    features: Features, *, dim: int = 16, optimizer: optim.Optimizer | None = None, seed: int = 0
) -> Program:
    """The dot product of a user's row and an item's, plus a bias for each and a common one.

    The two categorical columns are the user and the item. Numeric columns add a linear term, and
    context a bias for each id.
    """
    require_one_label("matrix factorization", features)
    if len(features.subjects) != 2 or features.lists:
        raise Error(
            "matrix factorization needs two categorical columns, a user and an item, and no list; "
            f"got {len(features.subjects)} and {len(features.lists)} lists. Name the two in "
            "--categorical and the others in --ignore, or take 'fm', which takes any number"
        )
    with Program(seed=seed) as program:
        inputs = Inputs(features)
        user, item = map(inputs.column, features.subjects)
        users = nn.lookup(inputs.table("user", dim), user)
        items = nn.lookup(inputs.table("item", dim), item)
        output = nn.sum(users * items, axis=1, keepdims=True)
        output += nn.lookup(inputs.table("user_bias", 1, init=0), user)
        output += nn.lookup(inputs.table("item_bias", 1, init=0), item)
        output += cleave.parameter("bias", [1], rate_multiplier=_bias_rate(features))
        if features.context:
            context = nn.take(inputs.ids, 1, list(features.context))
            output += nn.sum(nn.lookup(inputs.table("context", 1, init=0), context), axis=1)
        if inputs.dense is not None:
            output += nn.linear(inputs.dense, 1, bias=False, init=0, name="linear")
        finish(output, features, optimizer or optim.Adagrad(0.05))
    return program
