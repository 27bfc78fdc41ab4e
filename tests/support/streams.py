"""A model whose weights count how often each event was trained on, and ways to feed it."""

import contextlib
import json
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import cleave
from cleave import nn, optim
from support.command import wait_until
from support.jobs import in_thread


def counting_model():
    with cleave.Program() as program:
        rows = nn.lookup(
            cleave.table("count", dim=1, init=0), cleave.input("n", [None, 1], "int64")
        )
        optim.SGD(1).minimize(nn.sum(-rows, name="loss"))
    return program


def numbered(stream, **options):
    """A dataset for that model, of events whose column n has their number."""
    return cleave.dataset(stream, inputs={"n": "n"}, ids="n", follow=True, **options)


def as_csv(numbers, header="n,kind\n", end="\n"):
    return header + "".join(f"{n},view{end}" for n in numbers)


def as_json(numbers):
    return [json.dumps({"n": n, "kind": "view"}) for n in numbers]


def publish(path, text):
    """As a careful writer does, under a hidden name first."""
    draft = path.with_name(f".{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(text.encode() if isinstance(text, str) else text)
    draft.rename(path)


def saved_samples(folder):
    return cleave.Checkpoint(folder).samples if Path(folder, "manifest.json").exists() else 0


def saved_marks(folder):
    checkpoint = cleave.Checkpoint(folder)
    positions = json.loads((checkpoint.path / "manifest.json").read_text())["positions"]
    return next(position["marks"] for position in positions if "marks" in position)


def assert_each_once(folder, numbers):
    checkpoint = cleave.Checkpoint(folder)
    assert_array_equal(np.sort(checkpoint.ids("count")), sorted(numbers))
    assert_array_equal(checkpoint.read("count", list(numbers)), 1)
    assert checkpoint.samples == len(numbers)


@contextlib.contextmanager
def following(data, folder, program=None, train=None, **options):
    """Trains on another thread. It gives a function that waits for a save of so many samples."""
    with cleave.Trainer(program or counting_model(), checkpoint_dir=folder, **options) as trainer:
        training = in_thread(trainer.train, data, **(train or {}))

        def saves(samples):
            wait_until(lambda: training.done() or saved_samples(folder) >= samples, 30)
            if training.done():
                training.result()
            assert saved_samples(folder) == samples

        try:
            yield saves
        finally:
            trainer.stop()
            training.exception(30)
        assert training.result().stopped
