"""Every version must load the checkpoint in format_2/. It is never written again.

It is of counting_model(expire_after=6) on two pservers, with a save after each of the steps that
samples_at gives. It has a delta over other deltas and a fold, with rows that went and came back.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import cleave
from support.saving import uses_in

CHECKPOINT = Path(__file__).with_name("format_2")
STEPS, ROWS, EXPIRY = 12, 200, 6


def samples_at(step):
    return np.arange(ROWS) if step in (0, 3) else np.arange(step * 7 % 23, ROWS, 17)


def uses_after(steps):
    uses, updated = np.zeros(ROWS), np.zeros(ROWS)
    for step in range(steps):
        uses[samples_at(step)] += 1
        updated[samples_at(step)] = step
        uses[step - updated > EXPIRY] = 0
    return uses


def test_it_has_what_the_format_added():
    save = cleave.Checkpoint(CHECKPOINT).path
    shards = json.loads((save / "manifest.json").read_text())["shards"]
    assert all("uses" in shard["deltas"] for shard in shards)
    files = shards + [file for shard in shards for file in shard["earlier"]]
    assert any(".fold-" in file["path"] for file in files)
    assert any(tensor["part"] == "gone_ids" for file in files for tensor in file["tensors"])


@pytest.mark.parametrize("pservers", [1, 2, 3])
def test_it_loads_whole_and_its_rows_keep_their_ages(pservers):
    checkpoint = cleave.Checkpoint(CHECKPOINT)
    np.testing.assert_array_equal(uses_in(checkpoint, ROWS), uses_after(STEPS))
    np.testing.assert_array_equal(checkpoint.ids("uses"), np.flatnonzero(uses_after(STEPS)))
    with cleave.Trainer(checkpoint.program, pservers=pservers) as trainer:
        trainer.load(CHECKPOINT)
        for step in range(STEPS, STEPS + EXPIRY + 2):
            np.testing.assert_array_equal(uses_in(trainer, ROWS), uses_after(step))
            trainer.step({"sample": samples_at(step)})
