"""From a model's outputs to its predictions, losses and metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import cleave
from cleave import nn, optim
from cleave._core import Variable
from cleave.models.features import Features, Label


@dataclass(frozen=True)
class Target:
    """The inputs of one label."""

    head: Label
    label: Variable
    known: Variable | None
    weight: Variable | None

    @staticmethod
    def declare(head: Label) -> "Target":
        name = head.own("label", ".")
        return Target(
            head,
            cleave.input(name, [None, 1], "int64" if head.outputs > 1 else "float32"),
            cleave.input(f"{name}.known", [None, 1]) if head.name else None,
            cleave.input(head.own("weight", "."), [None, 1]) if head.weighted else None,
        )

    def counted(self) -> Variable | None:
        """How much each sample counts."""
        if self.known is None or self.weight is None:
            return self.weight if self.known is None else self.known
        return self.known * self.weight


def objective(
    losses: Variable, head: Label, weight: Variable | None, mask: Variable | None = None
) -> Variable:
    """Adds "loss", the weighted mean over the samples in the mask, and gives what to minimise.

    That is divided by the number of samples. Divided by the weights of its own batch, a sample
    would count for less in a heavy batch, and in a batch of one its weight would cancel.
    """
    if weight is None:
        return nn.mean(losses, weight=mask, name="loss")
    nn.mean(losses, weight=weight if mask is None else weight * mask, name="loss")
    shares = nn.reshape(weight, losses.shape) / head.weight_mean
    return nn.mean(losses * shares, weight=mask, name="_objective")


def judge(
    output: Variable, target: Target, weight: Variable | None, group: Variable | None
) -> tuple[Variable, Variable]:
    """Adds one label's metrics, and gives each sample's prediction and loss."""
    head, label, own = target.head, target.label, target.head.own
    if head.task == "binary":
        prediction = nn.sigmoid(output, name=own("prediction"))
        losses = nn.sigmoid_cross_entropy(output, label)
        nn.auc(output, label, weight=weight, name=own("auc"))
        nn.accuracy(output, label, weight=weight, name=own("accuracy"))
        nn.calibration(output, label, weight=weight, name=own("calibration"))
        if group is not None:
            nn.group_auc(output, label, group, weight=weight, name=own("group_auc"))
    elif head.task == "regression":
        prediction = nn.identity(output * head.deviation + head.mean, name=own("prediction"))
        losses = nn.squared_error(output, (label - head.mean) / head.deviation)
        nn.rmse(prediction, label, weight=weight, name=own("rmse"))
    else:
        prediction = nn.softmax(output, name=own("prediction"))
        losses = nn.softmax_cross_entropy(output, label)
        nn.accuracy(output, label, weight=weight, name=own("accuracy"))
    return prediction, losses


def finish(
    output: Variable | Sequence[Variable],
    features: Features,
    optimizer: optim.Optimizer,
    targets: Sequence[Target] = (),
) -> None:
    """Adds the labels, "prediction", "loss", each task's metrics, and the training step.

    The output has the numbers of all labels side by side, or is a list with those of each.
    """
    heads = features.heads
    targets = targets or [Target.declare(head) for head in heads]
    group = cleave.input("ids.group", [None, 1], "int64") if features.grouped else None
    if isinstance(output, Variable):
        output = nn.split(output, [head.outputs for head in heads]) if heads[1:] else [output]
    if len(heads) == 1:
        weight = targets[0].weight
        _, losses = judge(output[0], targets[0], weight, group)
        optimizer.minimize(objective(losses, heads[0], weight))
        return
    predictions, means, shares = [], [], []
    for own, target in zip(output, targets, strict=True):
        counted = target.counted()
        assert counted is not None
        prediction, losses = judge(own, target, counted, group)
        predictions.append(prediction)
        means.append(nn.mean(losses, weight=counted))
        nn.metric(means[-1], name=target.head.own("loss"))
        shares.append(losses * (counted / target.head.weight_mean))
    nn.concat(predictions, axis=1, name="prediction")
    nn.identity(sum(means[1:], means[0]), name="loss")
    optimizer.minimize(nn.mean(sum(shares[1:], shares[0]), name="_objective"))
