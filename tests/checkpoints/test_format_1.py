"""Every version must load the files of format_1/. They are never written again.

The checkpoint is of that program after SAVED_AT steps on data(), on two pservers, with its layer in
slices. Its table has rows of several ages, and ids that wait for admission.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import cleave
from support.clicks import SLICED
from support.exactness import assert_identical
from support.jobs import ThreadJob
from support.saving import saves_in, state, values_by_safetensors

FIXTURES = Path(__file__).with_name("format_1")
SAVED_AT = 12  # in the second pass, of nine steps each


def data():
    number = np.arange(36)[:, None]
    arrays = {
        "ids": (number * [7, 11, 1] + [0, 3, 0]) % [40, 37, 3],
        "dense": ((number * [3, 5] % 8 - 4) / 4).astype("float32"),
        "label": (number % 3 == 0).astype("float32"),
    }
    return cleave.dataset(arrays, batch_size=4, shuffle=True)


def test_both_forms_of_the_program_load():
    program = cleave.Program.load(FIXTURES / "program.cleave")
    assert program == cleave.Program.load(FIXTURES / "program.txt")
    assert program == cleave.Checkpoint(FIXTURES / "checkpoint").program
    assert [block.name for block in program.blocks] == ["forward", "backward", "update"]
    assert program["emb"].attrs["admit_after"] == 2


def test_every_saved_value_is_read():
    checkpoint = cleave.Checkpoint(FIXTURES / "checkpoint")
    assert (checkpoint.step, checkpoint.samples, checkpoint.epoch) == (SAVED_AT, 48, 1)
    (save,) = saves_in(FIXTURES / "checkpoint")
    shards = json.loads((save / "manifest.json").read_text())["shards"]
    parts = {tensor["part"] for shard in shards for tensor in shard["tensors"]}
    assert parts == {"values", "ids", "ages", "waiting_ids", "waiting_steps"}

    values, ids = values_by_safetensors(save)
    with cleave.Trainer(checkpoint.program, pservers=3) as trainer:
        trainer.load(FIXTURES / "checkpoint")
        for reader in (checkpoint, trainer):
            assert reader.row_count("emb") == len(ids["emb"])
            assert_identical(
                {name: reader.read(name, ids.get(name)) for name in checkpoint.names}, values
            )


@pytest.mark.parametrize("pservers", [1, 3])
def test_training_goes_on_as_in_a_straight_run(pservers):
    program = cleave.Program.load(FIXTURES / "program.cleave")
    with (
        cleave.Trainer(program) as straight,
        cleave.Trainer(program, pservers=pservers, **SLICED) as resumed,
    ):
        resumed.load(FIXTURES / "checkpoint")
        for step in range(SAVED_AT, 20):
            straight.train(data(), epochs=3, max_steps=step)
            resumed.train(data(), epochs=3, max_steps=step)
            expected = state(straight, program)
            for name, value in state(resumed, program).items():
                # The files may come from a processor that rounds otherwise.
                np.testing.assert_allclose(value, expected[name], 1e-4, 1e-5, err_msg=name)


def test_its_unfinished_pass_goes_on_with_other_trainers():
    def work(cluster):
        with cleave.Trainer(cleave.Program.load(FIXTURES / "program.cleave"), cluster=cluster) as t:
            t.load(FIXTURES / "checkpoint")
            return t.train(data(), until_epoch=2).samples

    assert ThreadJob().run(work) == [2 * 36 - 48] * 2
