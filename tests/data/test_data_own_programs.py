"""A program of one's own gets the same values in `train`, in a loop and through `map`."""

import numpy as np
import pandas as pd
import pytest

import cleave
from cleave import nn, optim
from support.feeds import joined
from support.jobs import ThreadJob

FRAME = pd.DataFrame(
    {"views": [0, 3, 8], "item_id": [4, 5, 6], "buy": [1, 0, 1], "w": [10, 20, 30]}
)
LOSSES = {
    "cross entropy": lambda z, y, w: nn.mean(nn.sigmoid_cross_entropy(z, y), weight=w),
    "squared error": lambda z, y, w: nn.mean(nn.squared_error(z, y) * w),
    "hinge": lambda z, y, w: nn.mean(nn.relu(1 - z * (2 * y - 1)) * w),
    "by hand": lambda z, y, w: nn.mean(w * (0 - y * nn.log(nn.sigmoid(z)))),
    "learnt balance": lambda z, y, w: (
        nn.mean(nn.square(z - y), weight=w) * cleave.parameter("s", [], init=1)
    ),
}
MODELS = {
    "layer": lambda x: nn.linear(x, 1),
    "offset": lambda x: nn.linear(nn.square(x), 1) + x,
    "value of a row": lambda x: (
        x * nn.lookup(cleave.table("t", 1), nn.reshape(nn.bucketize(x, [1]), [None]))
    ),
}
INPUTS = {"x": "views", "y": "buy", "w": "w"}


def program_of(model="layer", loss="cross entropy"):
    with cleave.Program() as program:
        x, y, w = (cleave.input(name, [None, 1]) for name in INPUTS)
        z = nn.identity(MODELS[model](x), name="z")
        optim.SGD(0.001).minimize(LOSSES[loss](z, y, w))
    return program


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("model", MODELS)
def test_log_scaling_spares_labels_and_weights(model, loss):
    (feed,) = cleave.dataset(FRAME, inputs=INPUTS, scaling="log").batches(
        program=program_of(model, loss)
    )
    np.testing.assert_allclose(feed["x"], np.log1p(FRAME[["views"]]), 1e-6)
    assert (feed["y"].tolist(), feed["w"].tolist()) == ([[1], [0], [1]], [[10], [20], [30]])


@pytest.mark.parametrize("name", ["both", "views"])
def test_scaling_can_name_inputs_or_columns(name):
    (feed,) = cleave.dataset(FRAME, inputs={"both": ["views", "w"]}, scaling={name: "log"})
    second = np.log1p(FRAME.w) if name == "both" else FRAME.w
    np.testing.assert_allclose(feed["both"], np.c_[np.log1p(FRAME.views), second], 1e-6)


def test_a_second_label_of_classes_is_not_hashed():
    with cleave.Program() as program:
        logits = nn.linear(cleave.input("x", [None, 1]), 7)
        nn.softmax_cross_entropy(logits, cleave.input("kind", [None, 1], "int64"))
    (feed,) = cleave.dataset(FRAME, inputs={"x": "views", "kind": "item_id"}).batches(
        program=program
    )
    assert feed["kind"].tolist() == [[4], [5], [6]]


@pytest.mark.parametrize("column", ["buy", "w"])
def test_a_missing_label_or_weight_is_never_0(column):
    data = FRAME.assign(**{column: [1, None, 1]})
    with cleave.Trainer(program_of()) as trainer:
        with pytest.raises(
            cleave.Error, match=f"is a label or a weight, and column '{column}' is missing"
        ):
            trainer.step(next(iter(cleave.dataset(data, inputs=INPUTS))))
        with pytest.raises(
            cleave.Error, match=rf"row 2, column \d \({column}\): it is a label or a weight"
        ):
            trainer.train(cleave.dataset(data, inputs=INPUTS))


@pytest.mark.parametrize(
    "options",
    [{"inputs": INPUTS | {"x": "item_id"}}, {"inputs": INPUTS, "scaling": "log"}],
    ids=["hashed", "logged"],
)
def test_a_plain_loop_gives_what_train_gets_or_raises(options):
    program, data = program_of(), cleave.dataset(FRAME, **options)
    expected = joined(data.batches(program=program))
    with cleave.Trainer(program) as trainer:
        with pytest.raises(cleave.Error, match=r"dataset\.batches\(program=program\)"):
            trainer.step(next(iter(data)))
        trainer.train(data)
        assert joined(data) == expected
        trainer.step(next(iter(data)))


def test_hashes_in_a_copy_of_a_feed_do_not_pass_for_numbers():
    (feed,) = cleave.dataset(FRAME, inputs={"x": "item_id"})
    with cleave.Trainer(program_of()) as trainer:
        with pytest.raises(cleave.Error, match="integers as large as hashed categories"):
            trainer.predict({**feed}, ["z"])
        feed["x"] = feed["x"] % 7
        assert trainer.predict(feed, ["z"])["z"].shape == (3, 1)


def counter():
    """Each sample lowers the row of its id by its x."""
    with cleave.Program() as program:
        rows = nn.lookup(cleave.table("uses", 1, init=0), cleave.input("id", [None], "int64"))
        optim.SGD(1).minimize(nn.sum(rows * cleave.input("x", [None, 1])))
    return program


def doubled(feed):
    return {"id": feed["n"].ravel().astype(np.int64), "x": np.full((len(feed["n"]), 1), 2)}


@pytest.fixture(params=["file", "arrays"])
def numbers(request, save):
    options = {"batch_size": 3, "shuffle": True}
    if request.param == "arrays":
        return lambda: cleave.dataset({"n": np.arange(41)}, **options)
    path = save("a.csv", "n,other\n" + "".join(f"{i},0\n" for i in range(41)))
    return lambda: cleave.dataset(path, inputs={"n": "n"}, **options)


def test_a_mapped_dataset_is_dealt_out_and_resumed(numbers, tmp_path):
    def train(cluster, max_steps=None):
        with cleave.Trainer(counter(), cluster=cluster, checkpoint_dir=tmp_path / "run") as trainer:
            data = numbers().map(doubled).map(lambda feed: feed | {"x": feed["x"] + 1})
            trainer.train(data, until_epoch=1, max_steps=max_steps)
            return trainer.samples, (-trainer.read("uses", np.arange(41))).ravel().tolist()

    assert ThreadJob().run(lambda cluster: train(cluster, 3))[0][0] == 18
    assert ThreadJob(trainers=3).run(train) == [(41, [3] * 41)] * 3
    assert sorted(joined(numbers().map(doubled))["id"]) == list(range(41))


def test_a_generator_around_a_dataset_does_not_train_every_sample_twice(numbers):
    def train(cluster, batches):
        with cleave.Trainer(counter(), cluster=cluster) as trainer:
            return trainer.train(doubled(feed) for feed in batches(trainer)).samples

    job = ThreadJob()
    for error in job.errors(
        [job.start(lambda cluster: train(cluster, lambda _: numbers()), rank) for rank in range(2)]
    ):
        assert "each of the 2 trainers would get every sample. Pass dataset.map" in error
    assert ThreadJob().run(
        lambda cluster: train(cluster, lambda trainer: numbers().batches(trainer.rank, 2))
    ) == [41, 41]
    assert train(None, lambda _: numbers()) == 41


@pytest.mark.parametrize("replicas", [1, 2])
def test_not_finite_names_the_file_and_the_line(save, replicas):
    with cleave.Program() as program:
        optim.SGD(0.1).minimize(nn.mean(nn.linear(nn.log(cleave.input("x", [None, 1])), 1)))
    for bad in range(4):
        path = save(
            "a.csv", "x,other\n" + "".join(f"{-1 if i == 5 * bad else 2},0\n" for i in range(20))
        )
        with (
            cleave.Trainer(program, replicas=replicas) as trainer,
            pytest.raises(
                cleave.NotFinite, match=rf"The sample is from .*a\.csv, line {5 * bad + 2}\."
            ),
        ):
            trainer.train(cleave.dataset(path, inputs={"x": "x"}, batch_size=8, shuffle=True))


def test_an_overflow_names_the_sample_with_the_largest_number():
    with cleave.Program() as program:
        optim.Adagrad(0.1).minimize(nn.mean(nn.linear(cleave.input("x", [None, 1]), 1)))
    with (
        cleave.Trainer(program) as trainer,
        pytest.raises(cleave.NotFinite, match="largest number is from the table, row 3"),
    ):
        trainer.train(cleave.dataset({"a": [1, 2, 1e30, 4]}, inputs={"x": "a"}, shuffle=True))


def test_a_feed_is_checked_against_each_program_that_it_meets():
    (feed,) = cleave.dataset(FRAME, inputs={"x": "views", "w": "w"}, scaling="log")

    def step(is_weight):
        with cleave.Program() as program:
            x, w = cleave.input("x", [None, 1]), cleave.input("w", [None, 1])
            optim.SGD(0.1).minimize(
                nn.mean(
                    nn.square(nn.linear(x, 1)) * w if is_weight else nn.square(nn.linear(x * w, 1))
                )
            )
        with cleave.Trainer(program) as trainer:
            trainer.step(feed)

    step(is_weight=False)
    with pytest.raises(cleave.Error, match="input 'w' takes column 'w' as numbers as they are"):
        step(is_weight=True)
