"""A warm start with `grow`: more inputs, and the same predictions."""

from dataclasses import replace

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from cleave.models import MODELS, Features
from support.exactness import assert_identical
from support.jobs import ThreadJob

SAMPLES = 64
SIZES = {
    "linear": {},
    "logistic": {},
    "fm": {"dim": 3},
    "mf": {"dim": 3},
    "dlrm": {"dim": 3, "hidden": [16], "bottom": [8], "optimizer": optim.Adagrad(0.2)},
    "din": {"dim": 3, "hidden": [16], "attention": [4], "history": 3},
    "shared_bottom": {"dim": 3, "hidden": [16], "tower": [32], "optimizer": optim.Adagrad(0.05)},
    "ffm": {"dim": 3},
    "autoint": {"dim": 4, "hidden": [16]},
    **{name: {"dim": 4, "hidden": [8], "history": 3} for name in ("sasrec", "bst", "hstu")},
}


def model(name, features, **options):
    return MODELS[name](features, **SIZES.get(name, {"dim": 3, "hidden": [16, 8]}) | options)


def feed(features, seed=0):
    """A column has the same values whatever others there are, and ids that no other has."""

    def draw(*key):
        return np.random.default_rng([seed, *key])

    made = {"label": draw(0).integers(2, size=(SAMPLES, 1))}
    if features.labels:
        made = {
            f"label.{name}": draw(0, ord(name)).integers(2, size=(SAMPLES, 1))
            for name in features.labels
        }
        made |= {f"{name}.known": np.ones((SAMPLES, 1)) for name in made}
    if features.categorical:
        ids = [100 * c + draw(1, c).integers(4, size=SAMPLES) for c in range(features.categorical)]
        made["ids"] = np.stack(ids, axis=1)
    if features.numeric:
        columns = [draw(2, c).normal(size=SAMPLES) for c in range(features.numeric)]
        made["dense"] = np.stack(columns, axis=1)
    for name in features.lists:
        random = draw(3, ord(name))
        offsets = np.cumsum([0, *random.integers(5, size=SAMPLES)])
        first = 100 * features.targets.get(name, ord(name))
        made[name] = cleave.Ragged(first + random.integers(4, size=offsets[-1]), offsets)
        if name in features.weighted_lists:
            made[f"{name}.weights"] = cleave.Ragged(random.random(offsets[-1]), offsets)
    if features.weighted and not features.labels:
        made["weight"] = draw(4).random((SAMPLES, 1))
    return made


def predict(trainer, features, output="prediction"):
    return trainer.predict(feed(features, seed=99), [output])[output]


def train_and_save(program, features, folder, output="prediction"):
    """Gives the predictions of what was saved."""
    with cleave.Trainer(program, pservers=2, min_block_size=4) as trainer:
        trainer.train([feed(features, seed) for seed in range(5)])
        trainer.save(folder)
        return predict(trainer, features, output)


def assert_same(predictions, expected):
    assert np.ptp(expected) > 1e-3
    np.testing.assert_allclose(predictions, expected, rtol=1e-5, atol=1e-6)


def dense_values(reader, names):
    return {name: reader.read(name) for name in names}


def categorical(features):
    return replace(features, categorical=features.categorical + 1)


def numeric(features):
    return replace(features, numeric=features.numeric + 1)


def a_list(features):
    return replace(features, lists=["n", *features.lists])


def all_together(features):
    more = numeric(a_list(categorical(categorical(features))))
    return replace(more, lists=[*more.lists, "w"], weighted_lists=["w"], weighted=True)


BOTH = Features(categorical=2, numeric=2, lists=["h"], targets={"h": 0})
STARTS = {
    "both": BOTH,
    "no_numeric": Features(categorical=2),
    "no_ids": Features(numeric=2),
    "only_lists": Features(lists=["h", "i"]),
}
CHANGES = [categorical, numeric, a_list, all_together]


def cases():
    for name in MODELS:
        for start, features in STARTS.items():
            if name == "din" and start == "no_numeric":
                features = replace(BOTH, numeric=0)
            if name == "mf" and start == "both":
                features = Features(categorical=2, numeric=2)
            if name in ("mmoe", "ple", "esmm"):
                features = replace(features, labels=["a", "b"])
            try:
                model(name, features)
            except cleave.Error:
                continue
            # These fix what their categorical columns are.
            changes = [numeric] if name in ("mf", "ffm", "autoint") else CHANGES
            changes = [numeric, a_list] if name == "two_tower" else changes
            yield pytest.param(name, features, changes, id=f"{name}-{start}")


def test_every_model_has_cases():
    assert {case.values[0] for case in cases()} == set(MODELS)


@pytest.mark.parametrize(("name", "features", "changes"), list(cases()))
def test_predictions_are_unchanged(tmp_path, name, features, changes):
    expected = train_and_save(model(name, features), features, tmp_path)
    for change in changes:
        more = change(features)
        options = {"pservers": 3, "min_block_size": 4, "init_from": tmp_path, "grow": True}
        with cleave.Trainer(model(name, more, seed=1), **options) as trainer:
            assert_same(predict(trainer, more), expected)


@pytest.mark.parametrize("task", [{"task": "regression"}, {"task": "multiclass", "classes": 3}])
def test_other_tasks(tmp_path, task):
    features = replace(BOTH, **task)
    expected = train_and_save(model("wide_deep", features), features, tmp_path)
    more = all_together(features)
    with cleave.Trainer(model("wide_deep", more), init_from=tmp_path, grow=True) as trainer:
        assert_same(predict(trainer, more), expected)


def test_din_gains_a_history_whose_ids_have_rows(tmp_path):
    expected = train_and_save(model("din", BOTH), BOTH, tmp_path)
    more = replace(BOTH, lists=["n", "h"], targets={"h": 0, "n": 1})
    with cleave.Trainer(model("din", more), init_from=tmp_path, grow=True) as trainer:
        assert_same(predict(trainer, more), expected)


# With rows of 3, the columns were [id 0, id 1, list h, two numbers]. A third id, the list n and a
# third number come in.
OLD_COLUMNS = [0, 1, 2, 3, 4, 5, 12, 13, 14, 15, 16]
MORE = a_list(numeric(categorical(BOTH)))


def placed(old, shape, filler, *places):
    value = np.full(shape, filler, np.float32)
    value[np.ix_(*places)] = old
    return value


def test_weights_and_slots_of_dcn_go_to_their_places(tmp_path, capfd):
    def dcn(features):
        return model("dcn", features, optimizer=optim.Adagrad(0.1, initial_accumulator_value=0.25))

    train_and_save(dcn(BOTH), BOTH, tmp_path)
    old = cleave.Checkpoint(tmp_path).read
    places = {
        "fc1.weight": ((18, 16), OLD_COLUMNS, range(16)),
        "cross1.weight": ((18, 18), OLD_COLUMNS, OLD_COLUMNS),
        "cross1.bias": ((18,), OLD_COLUMNS),
        "cross2.weight": ((18, 18), OLD_COLUMNS, OLD_COLUMNS),
        "cross2.bias": ((18,), OLD_COLUMNS),
        "out.weight": ((26, 1), [*OLD_COLUMNS, *range(18, 26)], [0]),
        "fc2.weight": ((16, 8), range(16), range(8)),
    }
    with cleave.Trainer(dcn(MORE), pservers=3, min_block_size=4) as trainer:
        initial = dense_values(trainer, places)
        result = trainer.warm_start(tmp_path, grow=True)
        for name, (shape, *where) in places.items():
            expected = placed(old(name), shape, 0, *where)
            if name in ("cross1.weight", "cross2.weight"):
                new_outputs = np.ix_(OLD_COLUMNS, np.setdiff1d(range(18), OLD_COLUMNS))
                expected[new_outputs] = initial[name][new_outputs]
            np.testing.assert_array_equal(trainer.read(name), expected)
            sums = placed(old(f"{name}.sum"), shape, 0.25, *where)
            np.testing.assert_array_equal(trainer.read(f"{name}.sum"), sums)
        np.testing.assert_array_equal(trainer.read("emb.sum", [0, 101]), old("emb.sum", [0, 101]))
    assert set(result.grown) == set(places) - {"fc2.weight"}
    assert {"fc1.weight", "fc1.weight.sum", "emb"} <= set(result.loaded)
    assert result.left == {}
    assert "fc1.weight (from [11, 16] to [18, 16])" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("optimizer", "slot"), [(optim.Adam, "exp_avg"), (optim.RowWiseAdagrad, "sum")]
)
def test_the_pairs_of_dlrm_interleave(tmp_path, optimizer, slot):
    features = Features(categorical=3)
    train_and_save(model("dlrm", features, optimizer=optimizer(0.1)), features, tmp_path)
    old = cleave.Checkpoint(tmp_path).read
    with cleave.Trainer(model("dlrm", numeric(features), optimizer=optimizer(0.1))) as trainer:
        result = trainer.warm_start(tmp_path, grow=True)
        # The bottom network's 3 outputs, then the pairs (1, 0), (2, 0), (2, 1), (3, 0), (3, 1) and
        # (3, 2), of which row 0 is the bottom network's.
        for name in ("fc1.weight", f"fc1.weight.{slot}"):
            expected = np.zeros((9, *old(name).shape[1:]), np.float32)
            expected[[5, 7, 8]] = old(name)
            np.testing.assert_array_equal(trainer.read(name), expected)
        if optimizer is optim.Adam:
            assert trainer.read("fc1.weight.step") == 5
    assert result.grown["bottom1.weight"] == "new"


@pytest.mark.parametrize(
    ("name", "start", "change"),
    [
        ("logistic", "no_numeric", numeric),
        ("logistic", "no_ids", categorical),
        ("mlp", "no_ids", categorical),
        ("dcn", "both", numeric),
        ("dlrm", "no_numeric", numeric),
        ("dlrm", "both", categorical),
    ],
)
def test_training_learns_from_a_new_column(tmp_path, name, start, change):
    features, more = STARTS[start], change(STARTS[start])

    def told(seed):
        batch = feed(more, seed)
        label = batch["dense"][:, -1:] > 0 if change is numeric else batch["ids"][:, -1:] % 2
        return batch | {"label": label}

    train_and_save(model(name, features), features, tmp_path)
    program = model(name, more, optimizer=optim.Adagrad(0.1))
    with cleave.Trainer(program, init_from=tmp_path, grow=True) as trainer:
        assert trainer.evaluate([told(99)])["auc"] < 0.7
        trainer.train([told(seed) for seed in range(40)])
        assert trainer.evaluate([told(99)])["auc"] > 0.95


def own_program(features, score):
    """Nothing has a name but the parameters and "score"."""
    with cleave.Program(seed=3) as program:
        ids = cleave.input("ids", [None, features.categorical], "int64")
        dense = cleave.input("dense", [None, features.numeric]) if features.numeric else None
        logit = score(nn.lookup(cleave.table("emb", 2), ids), dense)
        nn.sigmoid(logit, name="score")
        loss = nn.mean(nn.sigmoid_cross_entropy(logit, cleave.input("label", [None, 1])))
        optim.Adagrad(0.1).minimize(loss)
    return program


def tangled(rows, dense):
    """Scales and gates, rows that are transposed, a matrix over pairs, and a vector of weights."""
    fields, numbers = rows.shape[1], dense.shape[1]
    scaled = nn.tanh(dense * cleave.parameter("scale", [numbers], init=1))
    rows = rows * cleave.parameter("field_weights", [fields, 1], init=1)
    pairs = nn.matmul(rows, rows, transpose_b=True) * cleave.parameter("pairs", [fields, fields])
    x = nn.concat([scaled, nn.flatten(nn.transpose(rows)), nn.flatten(pairs)], axis=1)
    width = x.shape[1]
    x = x * nn.sigmoid(nn.linear(nn.linear(x, 3, name="down"), width, name="up"))
    hidden = nn.matmul(x, cleave.parameter("turned", [4, width]), transpose_b=True)
    hidden = nn.dropout(nn.layer_norm(hidden, name="norm"), 0.1)
    skip = nn.expand_dims(x @ cleave.parameter("vector", [width], init=0.1), 1)
    return nn.linear(hidden, 1, name="out") + skip


def test_a_program_of_ones_own(tmp_path):
    features, more = Features(categorical=2, numeric=1), Features(categorical=4, numeric=3)
    expected = train_and_save(own_program(features, tangled), features, tmp_path, "score")
    with cleave.Trainer(own_program(more, tangled), init_from=tmp_path, grow=True) as trainer:
        assert_same(predict(trainer, more, "score"), expected)
        # A scale of zero before weights of zero would never learn.
        assert trainer.read("scale")[1:].tolist() == [1, 1]


def test_new_ids_that_share_the_buckets_of_a_matrix(tmp_path):
    def program(features):
        with cleave.Program() as made:
            ids = cleave.input("ids", [None, features.categorical], "int64")
            rows = nn.lookup(cleave.parameter("matrix", [5, 2]), nn.hash(ids, buckets=5))
            logit = nn.linear(nn.flatten(rows), 1, name="prediction")
            loss = nn.sigmoid_cross_entropy(logit, cleave.input("label", [None, 1]))
            optim.SGD(0.1).minimize(nn.mean(loss))
        return made

    features, more = Features(categorical=2), Features(categorical=3)
    expected = train_and_save(program(features), features, tmp_path)
    with cleave.Trainer(program(more), init_from=tmp_path, grow=True) as trainer:
        assert_same(predict(trainer, more), expected)


def with_branch(branch):
    def score(rows, dense):
        logit = nn.linear(nn.flatten(rows), 1, name="out")
        return logit if dense is None else logit + branch(dense)

    return score


def test_a_new_branch_starts_at_zero_only_in_its_last_layer(tmp_path):
    score = with_branch(lambda x: nn.linear(nn.relu(nn.linear(x, 8, name="a")), 1, name="b"))
    features, more = Features(categorical=2), Features(categorical=2, numeric=2)
    expected = train_and_save(own_program(features, score), features, tmp_path, "score")
    with cleave.Trainer(own_program(more, score)) as trainer:
        first = trainer.read("a.weight")
        result = trainer.warm_start(tmp_path, grow=True)
        assert_same(predict(trainer, more, "score"), expected)
        assert (result.grown["a.weight"], result.grown["b.weight"]) == ("new", "new, at zero")
        np.testing.assert_array_equal(trainer.read("a.weight"), first)
        trainer.train([feed(more, seed) for seed in range(2)])
        assert (trainer.read("a.weight") != first).any()


def normalised(rows, dense):
    return nn.linear(nn.layer_norm(nn.flatten(rows), name="norm"), 1, name="out")


def averaged(rows, dense):
    return nn.linear(nn.mean(rows, axis=1), 1, name="out")


def bounded_table(rows, dense):
    logit = nn.linear(nn.flatten(rows), 1, name="out")
    if dense is None:
        return logit
    buckets = nn.lookup(cleave.table("buckets", 1, num_rows=2), nn.bucketize(dense, [0.0]))
    return logit + nn.sum(buckets, axis=1)


@pytest.mark.parametrize(
    ("score", "change", "words"),
    [
        (normalised, categorical, "'out.weight' no longer gets all the inputs"),
        (averaged, categorical, "'out.weight' no longer gets all the inputs"),
        (bounded_table, numeric, "'score' would change.*'buckets'"),
        (
            with_branch(lambda x: nn.relu(nn.linear(x, 1, name="a"))),
            numeric,
            "'a.weight'.*no gradient",
        ),
    ],
)
def test_what_cannot_be_kept_is_refused_and_changes_nothing(tmp_path, score, change, words):
    features = Features(categorical=2)
    train_and_save(own_program(features, score), features, tmp_path, "score")
    with cleave.Trainer(own_program(change(features), score)) as trainer:
        before = dense_values(trainer, ["out.weight", "out.bias", "out.weight.sum"])
        with pytest.raises(cleave.Error, match=words):
            trainer.warm_start(tmp_path, grow=True)
        assert_identical(dense_values(trainer, before), before)
        assert trainer.row_count("emb") == 0


def test_a_prediction_without_a_name_is_checked_through_its_loss(tmp_path):
    def program(factor):
        with cleave.Program() as made:
            logit = cleave.input("dense", [None, 2]) @ cleave.parameter("w", [2, 1]) * factor
            loss = nn.sigmoid_cross_entropy(logit, cleave.input("label", [None, 1]))
            optim.SGD(0.1).minimize(nn.mean(loss))
        return made

    with cleave.Trainer(program(1)) as trainer:
        trainer.save(tmp_path)
    cleave.Trainer(program(1), init_from=tmp_path, grow=True).close()
    with pytest.raises(cleave.Error, match=r"loss would change.*'w'"):
        cleave.Trainer(program(2), init_from=tmp_path, grow=True)


@pytest.mark.parametrize(
    ("name", "more", "options", "words"),
    [
        ("two_tower", categorical(BOTH), {}, "'item.fc1.weight' no longer gets"),
        ("mlp", replace(BOTH, numeric=1), {}, r"'fc1.weight' from float32\[11, 16\] to"),
        ("mlp", replace(BOTH, numeric=5, lists=[], targets={}), {}, "'fc1.weight' no longer gets"),
        ("mlp", BOTH, {"dim": 4}, "cannot grow 'emb'"),
        ("linear", replace(numeric(BOTH), label_mean=3), {}, "'prediction' would change"),
        ("logistic", replace(BOTH, numeric=0), {}, "lacks 'linear.weight'"),
    ],
)
def test_changes_other_than_growth_are_refused(tmp_path, name, more, options, words):
    train_and_save(model(name, BOTH), BOTH, tmp_path)
    with pytest.raises(cleave.Error, match=words):
        cleave.Trainer(model(name, more, **options), init_from=tmp_path, grow=True)


def test_lists_can_change_their_order(tmp_path):
    features, swapped = Features(lists=["h", "i"]), Features(lists=["i", "h"])
    expected = train_and_save(model("dcn", features), features, tmp_path)
    with cleave.Trainer(model("dcn", swapped)) as trainer:
        assert trainer.warm_start(tmp_path, grow=True).grown["fc1.weight"] == "reordered"
        assert_same(predict(trainer, swapped), expected)


def test_a_skipped_layer_is_left_and_the_others_grow(tmp_path):
    features = Features(categorical=2)
    train_and_save(own_program(features, normalised), features, tmp_path, "score")
    with cleave.Trainer(own_program(categorical(features), normalised)) as trainer:
        before = dense_values(trainer, ["out.weight", "out.bias"])
        result = trainer.warm_start(tmp_path, skip="out.*", grow=True)
        assert_identical(dense_values(trainer, before), before)
        scales = [*cleave.Checkpoint(tmp_path).read("norm.weight"), 1, 1]
        np.testing.assert_array_equal(trainer.read("norm.weight"), scales)
    assert result.left == dict.fromkeys(before, "skipped")
    assert set(result.grown) == {"norm.weight", "norm.bias"}


def test_without_grow_a_wider_layer_is_left(tmp_path):
    train_and_save(model("mlp", BOTH), BOTH, tmp_path)
    with cleave.Trainer(model("mlp", MORE)) as trainer:
        result = trainer.warm_start(tmp_path)
    assert (list(result.left), result.grown) == (["fc1.weight"], {})
    assert "grew" not in str(result)


def test_grow_needs_init_from():
    with pytest.raises(cleave.Error, match="grow needs init_from"):
        cleave.Trainer(model("mlp", BOTH), grow=True)


def test_a_job_of_several_trainers(tmp_path):
    expected = train_and_save(model("dcn", BOTH), BOTH, tmp_path)
    program, refused = model("dcn", MORE), model("dcn", replace(BOTH, numeric=1))

    def work(cluster):
        with (
            cleave.Trainer(refused, cluster=cluster) as trainer,
            pytest.raises(cleave.Error, match=r"cannot grow 'cross1\.weight'"),
        ):
            trainer.warm_start(tmp_path, grow=True)
        with cleave.Trainer(program, cluster=cluster, min_block_size=4) as trainer:
            return trainer.warm_start(tmp_path, grow=True), predict(trainer, MORE)

    for result, predictions in ThreadJob().run(work):
        assert result.grown["cross1.bias"] == "from [11] to [18]"
        assert_same(predictions, expected)


@pytest.mark.parametrize("way", ["init_from", "warm_start"])
def test_a_restart_does_not_grow_again(tmp_path, way):
    train_and_save(model("mlp", BOTH), BOTH, tmp_path / "old")
    batches = [feed(MORE, seed) for seed in range(6)]

    def run(folder, steps):
        options = {"init_from": tmp_path / "old", "grow": True} if way == "init_from" else {}
        with cleave.Trainer(model("mlp", MORE), checkpoint_dir=folder, **options) as trainer:
            if way == "warm_start":
                trainer.warm_start(tmp_path / "old", grow=True)
            trainer.train(batches, until_epoch=1, max_steps=steps)
            return dense_values(trainer, ["fc1.weight", "fc1.weight.sum"])

    run(tmp_path / "stopped", 3)
    assert_identical(run(tmp_path / "stopped", 6), run(tmp_path / "whole", 6))
