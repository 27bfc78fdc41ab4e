"""Times published PyTorch models as programs, beside the same modules in PyTorch."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tabulate import tabulate

import cleave
import cleave.torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/torch_api"))
import published

ROWS, DIM, WIDTH, BATCH, STEPS, RATE = 100_000, 16, 256, 1024, 20, 0.01


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def speeds(name: str, rounds: int) -> list[float]:
    """Cleave's and PyTorch's samples per second, after a pass of warm-up."""
    module = published.build(name, ROWS, DIM, WIDTH)
    feeds = [published.feed_of(BATCH, ROWS, seed) for seed in range(STEPS)]
    tensors = [{key: torch.from_numpy(x) for key, x in feed.items()} for feed in feeds]
    program = cleave.torch.to_program(module, feeds[0], cleave.optim.SGD(RATE))
    for layer in module.modules():
        if isinstance(layer, torch.nn.Embedding):
            layer.sparse = True  # or PyTorch would update every row
    optimizer = torch.optim.SGD(module.parameters(), RATE)

    def in_pytorch() -> None:
        for feed in tensors:
            optimizer.zero_grad()
            module(**feed)["loss"].backward()
            optimizer.step()

    with cleave.Trainer(program) as trainer:
        runs = (lambda: trainer.train(feeds), in_pytorch)
        times = [[seconds(run) for run in runs] for _ in range(rounds + 1)]
    return [BATCH * STEPS / statistics.median(own[1:]) for own in zip(*times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=published.NAMES, default=published.NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    results = {name: speeds(name, args.rounds) for name in args.only}
    rows = [[name, ours, theirs, ours / theirs] for name, (ours, theirs) in results.items()]
    headers = ("Model", "Cleave", "PyTorch", "Ratio")
    print(tabulate(rows, headers, "github", floatfmt=("", ",.0f", ",.0f", ".2f")))
    mean = statistics.geometric_mean(ours / theirs for ours, theirs in results.values())
    print(f"Geometric mean: {mean:.2f}; the target is 2")


if __name__ == "__main__":
    main()
