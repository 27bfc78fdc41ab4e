"""Six models that people train, each written once for any system, and what they are fed."""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import workload as w

HISTORY = 50  # earlier items of each sample
ITEM_SLOT = 2  # whose ids the history holds
WARM_STEPS = 8
# These models are slow, so their timed steps cover at most this part of the shared samples.
TIMED_PART = 0.2

Tensor = Any
Feed = dict[str, np.ndarray]


class Verbs(Protocol):
    """What a system provides. Each call of `linear` and `norm` has parameters of its own."""

    def linear(self, x: Tensor, width: int, /) -> Tensor: ...
    def norm(self, x: Tensor, /) -> Tensor: ...
    def relu(self, x: Tensor, /) -> Tensor: ...
    def gelu(self, x: Tensor, /) -> Tensor: ...
    def sigmoid(self, x: Tensor, /) -> Tensor: ...
    def softmax(self, x: Tensor, /) -> Tensor: ...
    def flatten(self, x: Tensor, /) -> Tensor: ...
    def expand(self, x: Tensor, axis: int, /) -> Tensor: ...
    def concat(self, parts: Sequence[Tensor], axis: int, /) -> Tensor: ...
    def sum(self, x: Tensor, axis: int, /, keepdims: bool = False) -> Tensor: ...

    def take(self, x: Tensor, places: Sequence[int], /) -> Tensor:
        """Along the axis after the batch."""

    def scores(self, a: Tensor, b: Tensor, /) -> Tensor:
        """For each sample, the products of all rows of `a` with all rows of `b`."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, /) -> Tensor: ...


class Inputs(NamedTuple):
    """`first` has one weight for each id. `history` is read from the table of `rows`."""

    dense: Tensor
    rows: Tensor
    first: Tensor = None
    history: Tensor = None


def _layers(k: Verbs, x: Tensor, *widths: int) -> Tensor:
    for width in widths:
        x = k.relu(k.linear(x, width))
    return x


def _joined(k: Verbs, inputs: Inputs, *others: Tensor) -> Tensor:
    return k.concat([k.flatten(inputs.rows), *others, inputs.dense], 1)


def deepfm(k: Verbs, inputs: Inputs) -> Tensor:
    total = k.sum(inputs.rows, 1)
    pairs = 0.5 * k.sum(total * total - k.sum(inputs.rows * inputs.rows, 1), 1, keepdims=True)
    return k.sum(inputs.first, 1) + pairs + k.linear(_layers(k, _joined(k, inputs), 256, 128), 1)


def dcn(k: Verbs, inputs: Inputs) -> Tensor:
    crossed = x = _joined(k, inputs)
    for _ in range(2):
        crossed = x * k.linear(crossed, x.shape[1]) + crossed
    return k.linear(k.concat([crossed, _layers(k, x, 256, 128)], 1), 1)


def dlrm(k: Verbs, inputs: Inputs) -> Tensor:
    bottom = _layers(k, inputs.dense, 64, inputs.rows.shape[2])
    rows = k.concat([k.expand(bottom, 1), inputs.rows], 1)
    count = w.SLOTS + 1
    below_diagonal = [i * count + j for i in range(count) for j in range(i)]
    pairs = k.take(k.flatten(k.scores(rows, rows)), below_diagonal)
    return k.linear(_layers(k, k.concat([bottom, pairs], 1), 256, 128), 1)


def masknet(k: Verbs, inputs: Inputs) -> Tensor:
    x = _joined(k, inputs)
    for width in (256, 128):
        mask = k.sigmoid(k.linear(k.gelu(k.linear(x, 64)), x.shape[1]))
        x = k.gelu(k.norm(k.linear(x * mask, width)))
    return k.linear(x, 1)


def din(k: Verbs, inputs: Inputs) -> Tensor:
    history, target = inputs.history, k.take(inputs.rows, [ITEM_SLOT] * HISTORY)
    pairs = k.concat([history, target, history - target, history * target], 2)
    weights = k.softmax(k.flatten(k.linear(k.sigmoid(k.linear(pairs, 32)), 1)))
    interest = k.flatten(k.expand(weights, 1) @ history)
    return k.linear(_layers(k, _joined(k, inputs, interest), 128, 64), 1)


def transformer(k: Verbs, inputs: Inputs) -> Tensor:
    history, dim = inputs.history, inputs.history.shape[2]
    query, key, value = (k.linear(history, dim) for _ in range(3))
    x = k.norm(history + k.attend(query, key, value))
    x = k.norm(x + k.linear(k.gelu(k.linear(x, 4 * dim)), dim))
    return k.linear(_layers(k, _joined(k, inputs, k.sum(x, 1)), 128, 64), 1)


class Model(NamedTuple):
    logit: Callable[[Verbs, Inputs], Tensor]
    reads_first: bool = False
    reads_history: bool = False


MODELS = {
    "deepfm": Model(deepfm, reads_first=True),
    "dcn": Model(dcn),
    "dlrm": Model(dlrm),
    "masknet": Model(masknet),
    "din": Model(din, reads_history=True),
    "transformer": Model(transformer, reads_history=True),
}


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = w.argument_parser(description, MODELS)
    parser.add_argument("--dim", type=int, default=w.DIM)
    parser.add_argument("--batch", type=int, default=w.BATCH)
    parser.add_argument("--steps", type=int, help="that are timed")
    parser.add_argument("--uniform", action="store_true", help="ids that seldom repeat")
    parser.add_argument("--bfloat16", action="store_true", help="products in bfloat16")
    return parser


def _feeds(args: argparse.Namespace, batches: w.Batches, count: int, seed: int) -> list[Feed]:
    arrays = {
        name: np.resize(array, (count, args.batch, array.shape[-1]))
        for name, array in batches._asdict().items()
    }
    random = np.random.default_rng(seed)
    if args.uniform:
        arrays["ids"] = random.integers(w.ROWS, size=arrays["ids"].shape)
    if MODELS[args.workload].reads_history:
        items = arrays["ids"][..., ITEM_SLOT].ravel()
        arrays["history"] = random.choice(items, (count, args.batch, HISTORY))
    return [{name: array[step] for name, array in arrays.items()} for step in range(count)]


def measure(args: argparse.Namespace, train: Callable[[list[Feed]], object], rank: int = 0) -> None:
    """Warms up and times `train`, which must fail if the loss is not finite."""
    batches = w.load(args.folder, f"timed{rank}")
    steps = args.steps or min(
        len(batches.ids), math.ceil(TIMED_PART * batches.label.size / args.batch)
    )
    timed = _feeds(args, batches, steps, seed=1)
    train(_feeds(args, w.load(args.folder, f"warm{rank}"), WARM_STEPS, seed=0))
    start = time.monotonic()
    train(timed)
    w.report(start=start, end=time.monotonic(), samples=steps * args.batch)
