"""Checkpoints read with no trainer: by cleave.Checkpoint, and by other people's libraries."""

import numpy as np
import pytest

import cleave
from support.clicks import IDS, batches
from support.exactness import assert_identical
from support.saving import (
    adam_model,
    counting_model,
    saved_state,
    saves_in,
    train_and_save,
    values_by_safetensors,
)


def test_a_checkpoint_gives_what_the_trainer_held(tmp_path):
    program = adam_model()
    saved = train_and_save(program, tmp_path, steps=2, pservers=3)
    checkpoint = cleave.Checkpoint(tmp_path)
    assert checkpoint.program == program
    assert (checkpoint.step, checkpoint.samples) == (2, 12)
    assert checkpoint.path == saves_in(tmp_path)[0]
    assert {*checkpoint.names, "rows"} == saved.keys()
    assert_identical(saved_state(tmp_path), saved)

    trained = np.unique([feed["ids"] for feed in batches(0, 2)])
    assert len(trained) < len(IDS)
    np.testing.assert_array_equal(checkpoint.ids("emb"), trained)
    ids = np.array([[5, 3], [5, 39]])
    np.testing.assert_array_equal(checkpoint.read("emb", ids), saved["emb"][ids])
    np.testing.assert_array_equal(checkpoint.read("fc1.weight", [13]), saved["fc1.weight"][[13]])


@pytest.mark.parametrize("bounds", [(-10, 10), (5000, 9000), (-50_000, 50_000)])
def test_ids_may_repeat_be_unseen_and_come_in_any_order(tmp_path, bounds):
    rng = np.random.default_rng(0)
    stored, asked = rng.permutation(40_000) * 2 - 30_000, rng.integers(*bounds, 20_000)
    with cleave.Program() as program:
        rows = cleave.nn.lookup(cleave.table("t", 24), cleave.input("ids", [None], "int64"))
        cleave.optim.SGD(1).minimize(cleave.nn.sum(rows))
    with cleave.Trainer(program, pservers=2) as trainer:
        trainer.write("t", rng.random((len(stored), 24)), ids=stored)
        trainer.save(tmp_path)
        expected = trainer.read("t", asked)

    np.testing.assert_array_equal(cleave.Checkpoint(tmp_path).read("t", asked), expected)


def test_no_id_is_reserved_but_the_padding(tmp_path):
    ids = [-(2**63), -2, -1, 0, 5, 2**32 + 5, 2**63 - 1]
    with cleave.Trainer(counting_model(padding_id=7, init=10.0), pservers=3) as trainer:
        trainer.step({"sample": [*ids, 7]})
        trainer.save(tmp_path)
    checkpoint = cleave.Checkpoint(tmp_path)
    assert checkpoint.ids("uses").tolist() == ids
    assert checkpoint.read("uses", [*ids, 7, 8])[:, 0].tolist() == [11] * 7 + [0, 10]


def test_a_checkpoint_stays_at_its_save_when_that_is_replaced(tmp_path):
    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
        trainer.train([{"sample": [1]}])
        checkpoint = cleave.Checkpoint(tmp_path)
        trainer.train([{"sample": [1]}])
    assert checkpoint.read("uses", [1]).item() == 1
    assert cleave.Checkpoint(tmp_path).read("uses", [1]).item() == 2


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda checkpoint: checkpoint.read("absent"), "has no variable 'absent'"),
        (lambda checkpoint: checkpoint.read("emb"), "'emb' is a table: give the ids"),
        (
            lambda checkpoint: checkpoint.read("fc1.bias", [8]),
            "id 8 is outside .* has 8 rows",
        ),
        (lambda checkpoint: checkpoint.read("emb", [0.5]), "ids"),
        (lambda checkpoint: checkpoint.ids("fc1.weight"), "is not a table"),
    ],
)
def test_a_wrong_question_is_explained(tmp_path, call, complaint):
    train_and_save(adam_model(), tmp_path, steps=1)
    with pytest.raises(cleave.Error, match=complaint):
        call(cleave.Checkpoint(tmp_path))


def test_the_safetensors_library_reads_every_value(tmp_path):
    saved = train_and_save(adam_model(), tmp_path, steps=20, pservers=3)
    assert saved.pop("rows") == len(IDS)
    (save,) = saves_in(tmp_path)
    values, ids = values_by_safetensors(save)
    assert ids["emb"].tolist() == IDS.tolist()
    assert_identical(values, saved)
    assert cleave.Program.load(save / "program.cleave") == adam_model()
