"""Looks into the folders that `cleave train --out` writes."""

import json
from pathlib import Path

import cleave

SMALL = ["--model", "deepfm", "--dim", 4, "--hidden", 8]


def records(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def wait_for_training(command, folder):
    metrics = Path(folder, "metrics.jsonl")
    command.running_until(lambda: metrics.exists() and metrics.stat().st_size)


def state_of(folder):
    """The bytes of every weight and optimizer slot, and of every table's ids."""
    checkpoint = cleave.Checkpoint(Path(folder, "checkpoint"))
    state = {}
    for name in checkpoint.names:
        try:
            state[name] = checkpoint.read(name).tobytes()
        except cleave.Error:  # a table, or one of its slots
            ids = checkpoint.ids(name)
            state[name] = (ids.tobytes(), checkpoint.read(name, ids).tobytes())
    assert any(isinstance(value, tuple) and value[0] for value in state.values())
    return state


def assert_same_bits(expected_folder, folder, but=()):
    expected, found = state_of(expected_folder), state_of(folder)
    assert list(found) == list(expected)
    differing = [name for name in expected if found[name] != expected[name]]
    assert differing == list(but), differing
