"""Networks with a tower for each label."""

from collections.abc import Sequence
from dataclasses import replace

from cleave import nn, optim
from cleave._core import Error, Program, Variable
from cleave.models.features import Features, Inputs
from cleave.models.heads import Target, finish
from cleave.models.layers import hidden_layers, require_some


def _towers(xs: Sequence[Variable], features: Features, widths: Sequence[int]) -> list[Variable]:
    return [
        nn.linear(hidden_layers(x, widths, f"tower_{i}.fc"), head.outputs, name=f"tower_{i}.out")
        for i, (x, head) in enumerate(zip(xs, features.heads, strict=True), 1)
    ]


def _mixture(x: Variable, experts: Sequence[Variable], name: str) -> Variable:
    shares = nn.softmax(nn.linear(x, len(experts), bias=False, name=name))
    parts = [shares[:, i : i + 1] * expert for i, expert in enumerate(experts)]
    return sum(parts[1:], parts[0])


def shared_bottom(
    features: Features,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (256, 128),
    tower: Sequence[int] = (64,),
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """One network, on which all towers stand."""
    with Program(seed=seed) as program:
        x = hidden_layers(Inputs(features).vector(dim), hidden)
        outputs = _towers([x] * len(features.heads), features, tower)
        finish(outputs, features, optimizer or optim.Adagrad(0.01))
    return program


def mmoe(
    features: Features,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (128, 64),
    experts: int = 4,
    tower: Sequence[int] = (64,),
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """A multi-gate mixture of experts: each tower takes its own blend of several networks."""
    require_some(experts=experts)
    with Program(seed=seed) as program:
        x = Inputs(features).vector(dim)
        opinions = [hidden_layers(x, hidden, f"expert_{i + 1}.fc") for i in range(experts)]
        blends = [_mixture(x, opinions, f"tower_{i + 1}.gate") for i in range(len(features.heads))]
        finish(_towers(blends, features, tower), features, optimizer or optim.Adagrad(0.01))
    return program


def ple(
    features: Features,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (128, 64),
    shared_experts: int = 2,
    own_experts: int = 1,
    tower: Sequence[int] = (64,),
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """Progressive layered extraction: each label blends shared experts with some of its own.

    There is a level of experts for each width in `hidden`.
    """
    require_some(shared_experts=shared_experts, own_experts=own_experts)

    def experts(x: Variable, count: int, width: int, name: str) -> list[Variable]:
        return [nn.relu(nn.linear(x, width, name=f"{name}.fc{i + 1}")) for i in range(count)]

    with Program(seed=seed) as program:
        common = Inputs(features).vector(dim)
        xs = [common] * len(features.heads)
        for level, width in enumerate(hidden, 1):
            shared = experts(common, shared_experts, width, f"level_{level}.shared")
            everyone = list(shared)
            for i, x in enumerate(xs):
                name = f"level_{level}.task{i + 1}"
                own = experts(x, own_experts, width, name)
                xs[i] = _mixture(x, shared + own, f"{name}.gate")
                everyone += own
            if level < len(hidden):
                common = _mixture(common, everyone, f"level_{level}.shared.gate")
        finish(_towers(xs, features, tower), features, optimizer or optim.Adagrad(0.01))
    return program


def esmm(
    features: Features,
    *,
    dim: int = 16,
    hidden: Sequence[int] = (128, 64),
    optimizer: optim.Optimizer | None = None,
    seed: int = 0,
) -> Program:
    """The entire space model, for labels that each follow the one before, as a buy follows a click.

    A tower gives the chance of its label after the one before it, as "conversion_NAME". Its
    prediction is the product of those so far, and is learnt on all samples. So a label that is
    missing counts as 0 where the one before it is 0.
    """
    if len(features.heads) < 2 or any(head.task != "binary" for head in features.heads):
        raise Error("esmm needs two or more binary labels in their order, as in --label click,buy")
    with Program(seed=seed) as program:
        x = Inputs(features).vector(dim)
        outputs = _towers([x] * len(features.heads), features, hidden)
        chance = nn.sigmoid(outputs[0])
        for i, head in enumerate(features.heads[1:], 1):
            chance *= nn.sigmoid(outputs[i], name=head.own("conversion"))
            outputs[i] = nn.logit(chance)
        targets = in_the_entire_space([Target.declare(head) for head in features.heads])
        finish(outputs, features, optimizer or optim.Adagrad(0.01), targets)
    return program


def in_the_entire_space(targets: Sequence[Target]) -> list[Target]:
    """A label that is missing is known to be 0 where the one before it is 0."""
    filled = [targets[0]]
    for target in targets[1:]:
        before, weight = filled[-1], target.weight
        assert before.known is not None and target.known is not None
        known = nn.maximum(target.known, before.known * (1 - before.label))
        if weight is not None:  # that of a missing label may be missing too
            weight = nn.where(target.known + weight, weight, target.head.weight_mean)
        filled.append(
            replace(target, label=target.label * target.known, known=known, weight=weight)
        )
    return filled
