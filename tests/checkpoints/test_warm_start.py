import numpy as np
import pytest

import cleave
from cleave import optim
from support.clicks import SLICED, batches, click_model
from support.exactness import assert_identical
from support.jobs import ThreadJob
from support.saving import adam_model, state, train_and_save


def fresh_state(program):
    with cleave.Trainer(program) as trainer:
        return state(trainer, program)


def pick(values, *layers):
    return {name: value for name, value in values.items() if name.split(".")[0] in layers}


def test_a_changed_model_takes_what_fits_by_name(tmp_path, capfd):
    saved = train_and_save(adam_model(), tmp_path, pservers=3)
    program = adam_model(hidden="renamed")

    def work(cluster):
        with cleave.Trainer(program, cluster=cluster, **SLICED) as trainer:
            result = trainer.warm_start(tmp_path)
            assert (trainer.steps, trainer.samples) == (0, 0)
            return result, state(trainer, program)

    for result, started in ThreadJob().run(work):
        assert_identical(started, fresh_state(program) | pick(saved, "emb", "rows", "out"))
        assert set(result.loaded) == set(pick(saved, "emb", "out"))
        assert result.left == {
            "renamed.weight": "not in the checkpoint",
            "renamed.bias": "not in the checkpoint",
            "fc1.weight": "not in the program",
            "fc1.bias": "not in the program",
        }
    assert capfd.readouterr().err.count("renamed.bias (not in the checkpoint)") == 1


@pytest.mark.parametrize(
    ("skip", "layers"), [(["fc1.*"], ["emb", "rows", "out"]), ("emb", ["fc1", "out"])]
)
def test_what_is_skipped_keeps_its_live_values_and_slots(tmp_path, skip, layers):
    program = adam_model()
    saved = train_and_save(program, tmp_path)
    with cleave.Trainer(program, pservers=3, **SLICED) as trainer:
        trainer.train(batches(1, 2))
        live = state(trainer, program)
        result = trainer.warm_start(tmp_path, skip=skip)
        assert_identical(state(trainer, program), live | pick(saved, *layers))
        assert set(result.left.values()) == {"skipped"}
        assert trainer.steps == 2


def test_another_shape_is_left_with_the_reason(tmp_path):
    train_and_save(adam_model(dim=4), tmp_path)
    with cleave.Trainer(adam_model(dim=8)) as trainer:
        assert trainer.warm_start(tmp_path).left == {
            "emb": "saved as table float32[?, 4], not table float32[?, 8]",
            "fc1.weight": "saved as float32[14, 8], not float32[26, 8]",
        }
        assert trainer.row_count("emb") == 0


def test_another_optimizer_starts_its_slots_afresh(tmp_path):
    saved = train_and_save(adam_model(), tmp_path)
    program = click_model(optim.Adagrad(0.1, initial_accumulator_value=0.25))
    with cleave.Trainer(program, pservers=2, **SLICED) as trainer:
        result = trainer.warm_start(tmp_path)
        started = state(trainer, program)
    assert result.loaded == ["emb", "fc1.weight", "fc1.bias", "out.weight", "out.bias"]
    assert started["learning_rate"] == np.float32(0.1)
    for name in result.loaded:
        np.testing.assert_array_equal(started[name], saved[name])
        assert (started[f"{name}.sum"] == 0.25).all()


def test_loading_nothing_is_an_error(tmp_path):
    train_and_save(adam_model(), tmp_path)
    with (
        cleave.Trainer(adam_model()) as trainer,
        pytest.raises(cleave.Error, match="no parameter can be loaded"),
    ):
        trainer.warm_start(tmp_path, skip=["*"])


def test_a_mistyped_pattern_loads_nothing(tmp_path):
    train_and_save(adam_model(), tmp_path)
    with cleave.Trainer(adam_model()) as trainer:
        with pytest.raises(cleave.Error, match=r"'fc1' matches no parameter.*'fc1\.\*'"):
            trainer.warm_start(tmp_path, skip=["fc1"])
        assert trainer.row_count("emb") == 0
