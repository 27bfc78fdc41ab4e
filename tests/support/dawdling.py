"""A training script that takes its time until it is let go, so that no fault comes too late."""

import sys
import time
from pathlib import Path

import numpy as np

import cleave
from cleave import nn, optim

STEPS = 2000


def train(folder, **options):
    """It goes slowly while the folder has a file `wait`, and notes there how far it has come."""
    with cleave.Program(seed=1) as program:
        rows = nn.lookup(cleave.table("emb", dim=2), cleave.input("ids", [None], "int64"))
        optim.Adam(0.01).minimize(nn.mean(nn.square(nn.linear(rows, 1) - 1)))

    with cleave.Trainer(program, checkpoint_dir=Path(folder, "checkpoint"), **options) as trainer:
        print(f"trainer {trainer.rank} has joined", file=sys.stderr, flush=True)

        def dawdle(event):
            if Path(folder, "wait").exists():
                with Path(folder, f"steps-{trainer.rank}").open("a") as file:
                    print(event.step, file=file)
                time.sleep(0.04)

        ids = np.arange(STEPS * 8) * 7 % 501
        data = cleave.dataset({"ids": ids}, batch_size=8 // trainer.world_size)
        trainer.train(data, until_epoch=1, on_event=dawdle, report_seconds=0)
        print(f"{trainer.steps} steps, {trainer.stats().failovers} failovers", flush=True)
        return trainer.stats().failovers


def command(folder, **options):
    return [sys.executable, __file__, str(folder), repr(options)]


def hold(folder):
    Path(folder, "wait").touch()


def let_go(folder):
    Path(folder, "wait").unlink()


def step_of(folder, rank=0):
    path = Path(folder, f"steps-{rank}")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return int(lines[-1]) if lines else 0


def await_steps(command, folder, rank=0):
    """Until that trainer has taken part in a few more."""
    step = max(step_of(folder, each) for each in (0, 1))
    command.running_until(lambda: step_of(folder, rank) > step + 5)


def assert_undisturbed(folder):
    """Compares the result with that of two trainers and two pservers that nothing happens to."""
    from support.command import cleave_command  # the script itself needs only Cleave
    from support.runs import assert_same_bits

    expected = Path(folder, "undisturbed")
    cleave_command("launch", "--trainers", 2, "--pservers", 2, "--", *command(expected))
    assert_same_bits(expected, folder)


if __name__ == "__main__":
    import ast

    train(sys.argv[1], **ast.literal_eval(sys.argv[2]))
