"""Times each op beside PyTorch's, on a small and a large batch, forward and backward."""

import argparse
import contextlib
import io
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tabulate import tabulate

import cleave
from cleave import nn, optim

SIZES = {"small": (32, 16), "large": (4096, 256)}  # samples, and the width of one
ROUNDS, ROWS, LIST, PLACES = 5, 10_000, 8, [5, 1, 1, 7, 2, 6]
EDGES = [0.6, 0.8, 1.0, 1.2, 1.4]
# They move values between a trainer and its pservers, or serve the step as a whole.
OF_THE_STEP = {"recv", "prefetch", "send", "exchange", "split_ids", "merge_ids", "as_sparse"}


@dataclass(frozen=True)
class Case:
    """`inputs` has a letter for each: see `draw`. `theirs` gives the same array in PyTorch."""

    inputs: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]


def width_of(x: Any) -> int:
    return int(x.shape[-1])


def cases() -> dict[str, Case]:
    named = {"softplus": F.softplus, "gelu": F.gelu}
    unary = "relu gelu sigmoid tanh softplus exp log log1p sqrt square abs ones_like"
    binary = "add subtract multiply divide maximum minimum"
    compared = {"equal": torch.eq, "not_equal": torch.ne, "greater": torch.gt, "less": torch.lt}
    found = {n: Case("x", getattr(nn, n), named.get(n) or getattr(torch, n)) for n in unary.split()}
    found |= {n: Case("xx", getattr(nn, n), getattr(torch, n)) for n in binary.split()}
    for name, compare in compared.items():
        found[name] = Case("xx", getattr(nn, name), lambda a, b, f=compare: f(a, b).float())
    return found | {
        "logit": Case("p", nn.logit, torch.logit),
        "scale": Case("x", lambda x: x * 0.3, lambda x: x * 0.3),
        "add a row": Case("xr", nn.add, torch.add),
        "multiply by a column": Case("xc", nn.multiply, torch.mul),
        "cast to int64": Case("x", lambda x: nn.cast(x, "int64"), lambda x: x.long()),
        "cast to float32": Case("i", lambda x: nn.cast(x, "float32"), lambda x: x.float()),
        "transpose": Case(
            "m", lambda x: nn.transpose(x, [0, 2, 1]), lambda x: x.transpose(1, 2).contiguous()
        ),
        "concat": Case("xx", lambda *x: nn.concat(list(x), 1), lambda *x: torch.cat(x, 1)),
        "slice": Case("x", lambda x: nn.slice(x, 1, 3), lambda x: x[:, 3:].contiguous()),
        "take": Case("m", lambda x: nn.take(x, 1, PLACES), lambda x: x[:, PLACES]),
        "sum of rows": Case("x", lambda x: nn.sum(x, 1), lambda x: x.sum(1)),
        "sum of slots": Case("m", lambda x: nn.sum(x, 1), lambda x: x.sum(1)),
        "sum of the batch": Case("x", lambda x: nn.sum(x, 0), lambda x: x.sum(0)),
        "mean": Case("x", lambda x: nn.mean(x, 1), lambda x: x.mean(1)),
        "matmul": Case("xw", nn.matmul, torch.matmul),
        "linear": Case("xwr", lambda x, w, b: x @ w + b, lambda x, w, b: torch.addmm(b, x, w)),
        "stacked matmul": Case(
            "mm", lambda a, b: nn.matmul(a, b, transpose_b=True), lambda a, b: a @ b.mT
        ),
        "layer_norm": Case(
            "xrr",
            lambda x, *_: nn.layer_norm(x),
            lambda x, *learnt: F.layer_norm(x, [width_of(x)], *learnt),
        ),
        "dropout": Case("x", lambda x: nn.dropout(x, 0.1), lambda x: F.dropout(x, 0.1)),
        "softmax": Case("x", nn.softmax, lambda x: x.softmax(-1)),
        "log_softmax": Case("x", nn.log_softmax, lambda x: x.log_softmax(-1)),
        "argmax": Case("x", nn.argmax, lambda x: x.argmax(-1)),
        "bucketize": Case(
            "x", lambda x: nn.bucketize(x, EDGES), lambda x: torch.bucketize(x, torch.tensor(EDGES))
        ),
        "lookup": Case("ti", nn.lookup, lambda t, i: F.embedding(i, t, sparse=True)),
        "pooled lookup": Case(
            "ti",
            lambda t, i: nn.lookup(t, i, pool="sum"),
            lambda t, i: F.embedding_bag(i, t, mode="sum", sparse=True),
        ),
        "sigmoid_cross_entropy": Case(
            "xl",
            nn.sigmoid_cross_entropy,
            lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
        ),
        "softmax_cross_entropy": Case(
            "xk", nn.softmax_cross_entropy, lambda x, y: F.cross_entropy(x, y, reduction="none")
        ),
        "squared_error": Case(
            "xl", nn.squared_error, lambda x, y: F.mse_loss(x, y, reduction="none")
        ),
    }


def draw(letter: str, samples: int, width: int) -> np.ndarray:
    random = np.random.default_rng(0)
    if letter in "ik":  # ids, or a class
        return random.integers(
            *((0, ROWS, (samples, LIST)) if letter == "i" else (0, width, samples))
        )
    shape = {
        "m": (samples, LIST, width // 4),  # a matrix for each sample
        "c": (samples, 1),
        "r": (width,),
        "w": (width, width),
        "t": (ROWS, width // 4),  # a table
    }.get(letter, (samples, width))  # numbers, probabilities or labels
    return random.uniform(*((0.1, 0.9) if letter in "pl" else (0.5, 1.5)), shape).astype(np.float32)


def declare(letter: str, name: str, value: np.ndarray, feed: dict[str, Any]) -> cleave.Variable:
    if letter == "t":
        return cleave.table(name, value.shape[1])
    if letter in "rw":
        return cleave.parameter(name, value.shape, init=value)
    feed[name] = value
    fed = cleave.input(name, [None, *value.shape[1:]], str(value.dtype))
    if letter in "ikl":
        return fed
    # So that it needs a gradient.
    return nn.add(fed, cleave.parameter(f"around.{name}", value.shape[1:]), name=f"around.{name}.x")


def time_ours(case: Case, values: list[np.ndarray]) -> Iterator[tuple[float, float]]:
    """From profiles of a step, without the ops around the case's own."""
    feed: dict[str, Any] = {}
    with cleave.Program() as program:
        y = case.ours(*(declare(x, f"in{i}", values[i], feed) for i, x in enumerate(case.inputs)))
        floats = nn.cast(y, "float32", name="around.cast") if y.dtype == "int64" else y
        shifted = nn.add(floats, cleave.parameter("around.shift", []), name="around.y")
        optim.SGD(0.0).minimize(nn.sum(nn.square(shifted, name="around.square"), name="around.sum"))

    def is_own(op: Any) -> bool:
        is_around = op.output.startswith("around.") and not op.output.partition(".x")[2]
        return op.op not in OF_THE_STEP and not is_around and op.output[:1] not in ("", "@")

    def is_backward(op: Any) -> bool:
        # PyTorch too must find the distinct ids before an optimizer can use the gradient.
        return "@GRAD" in op.output or op.op == "deduplicate" or op.output.endswith("@PACKED_1")

    with cleave.Trainer(program) as trainer:
        while True:
            with contextlib.redirect_stdout(io.StringIO()):
                ops = list(filter(is_own, trainer.profile([feed] * 10).ops))
            backward = sum(op.seconds for op in ops if is_backward(op))
            yield sum(op.seconds for op in ops) - backward, backward


def time_theirs(case: Case, values: list[np.ndarray]) -> Iterator[tuple[float, float]]:
    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        for _ in range(10):
            call()
        return (time.perf_counter() - start) / 10

    def backward() -> None:
        for gradient in torch.autograd.grad(y, learnt, dy, retain_graph=True):
            gradient.coalesce() if gradient.is_sparse else gradient.contiguous()

    plain = list(map(torch.from_numpy, values))
    tracked = [
        x.clone().requires_grad_(c not in "ikl") for x, c in zip(plain, case.inputs, strict=True)
    ]
    learnt = [x for x in tracked if x.requires_grad]
    y = case.theirs(*tracked)
    dy = torch.ones_like(y)
    while True:
        yield seconds(lambda: case.theirs(*plain)), seconds(backward) if y.requires_grad else 0


def compare(case: Case, samples: int, width: int) -> list[float | None]:
    """PyTorch's least time over Cleave's, forward and backward. None if Cleave runs no op."""
    values = [draw(letter, samples, width) for letter in case.inputs]
    least = np.full((2, 2), math.inf)
    for side, timer in enumerate((time_ours, time_theirs)):
        with contextlib.closing(timer(case, values)) as times:
            for _ in range(ROUNDS):
                least[side] = np.minimum(least[side], next(times))
        time.sleep(0.05)  # until its threads have stopped spinning
    return [theirs / ours if ours and theirs else None for ours, theirs in least.T]


def main() -> int:
    known = cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=known, metavar="OP")
    rows = {
        name: [ratio for size in SIZES.values() for ratio in compare(known[name], *size)]
        for name in parser.parse_args().only
    }
    headers = [f"{size}, {way}" for size in SIZES for way in ("forward", "backward")]
    table = [[name, *ratios] for name, ratios in rows.items()]
    print(tabulate(table, ["PyTorch's time over Cleave's", *headers], "github", floatfmt=".2f"))
    slower = [name for name, ratios in rows.items() if any(r and r < 1 for r in ratios)]
    print(f"\nSlower than PyTorch: {', '.join(slower) or 'none'}")
    return 1 if slower else 0


if __name__ == "__main__":
    sys.exit(main())
