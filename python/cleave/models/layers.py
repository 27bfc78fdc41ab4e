"""The pieces that several models share."""

from collections.abc import Sequence

import cleave
from cleave import nn, optim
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
    if features.task == "multiclass":
        raise Error(f"{model} gives one number a sample, so it cannot do a multiclass task")


def objective(
    losses: Variable, features: Features, weight: Variable | None, mask: Variable | None = None
) -> Variable:
    """Adds "loss", the weighted mean over the samples in the mask, and gives what to minimise.

    That is divided by the number of samples. Divided by the weights of its own batch, a sample
    would count for less in a heavy batch, and in a batch of one its weight would cancel.
    """
    if weight is None:
        return nn.mean(losses, weight=mask, name="loss")
    nn.mean(losses, weight=weight if mask is None else weight * mask, name="loss")
    shares = nn.reshape(weight, losses.shape) / features.weight_mean
    return nn.mean(losses * shares, weight=mask, name="_objective")


def finish(output: Variable, features: Features, optimizer: optim.Optimizer) -> None:
    """Adds the label, "prediction", "loss", the task's metrics, and the training step."""
    label = cleave.input("label", [None, 1], "int64" if features.outputs > 1 else "float32")
    weight = cleave.input("weight", [None, 1]) if features.weighted else None
    if features.task == "binary":
        nn.sigmoid(output, name="prediction")
        losses = nn.sigmoid_cross_entropy(output, label)
        nn.auc(output, label, weight=weight)
        nn.accuracy(output, label, weight=weight)
        nn.calibration(output, label, weight=weight)
    elif features.task == "regression":
        mean, deviation = features.label_mean, features.label_deviation
        prediction = nn.identity(output * deviation + mean, name="prediction")
        losses = nn.squared_error(output, (label - mean) / deviation)
        nn.rmse(prediction, label, weight=weight)
    else:
        nn.softmax(output, name="prediction")
        losses = nn.softmax_cross_entropy(output, label)
        nn.accuracy(output, label, weight=weight)
    optimizer.minimize(objective(losses, features, weight))
