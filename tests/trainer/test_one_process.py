"""The Trainer alone, with and without replicas."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.clicks import IDS, assert_equals_local, batches, click_model, local_state, state_of
from support.command import wait_until
from support.jobs import in_thread


def linear_model(rate=0.01):
    with cleave.Program(seed=1) as program:
        x = cleave.input("x", [None, 13])
        error = nn.linear(x, 1, name="out") - cleave.input("y", [None, 1])
        optim.SGD(rate).minimize(nn.mean(error * error, name="loss"))
    return program


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


@pytest.fixture(params=["drawn", "housing"])
def regression(request, shared_data):
    if request.param == "housing":
        table = np.loadtxt(shared_data("housing/housing.data"))
        x, y = table[:, :13], table[:, 13:]
    else:
        x = np.random.default_rng(0).normal(size=(60, 13))
        y = x @ np.arange(13).reshape(13, 1)
    return (x - x.mean(0)) / x.std(0), y


@pytest.mark.parametrize("replicas", [2, 4])
def test_origin_1_calls_in_any_order_return_and_leave_no_thread(regression, replicas):
    x, y = regression
    feeds = [{"x": x[i : i + 2], "y": y[i : i + 2]} for i in range(0, len(x), 2)]
    program = linear_model(0.002)
    weight = cleave.Executor().read(program, "out.weight").astype(float)
    bias = 0.0
    for feed in feeds * 6:
        error = feed["x"] @ weight + bias - feed["y"]
        weight -= 0.002 * 2 * feed["x"].T @ error / len(error)
        bias -= 0.002 * 2 * error.mean()
    with cleave.Trainer(program, replicas=replicas) as trainer:
        trainer.train(feeds, epochs=6)
        at_once = trainer.predict({"x": x}, ["out"])["out"]
    np.testing.assert_allclose(at_once, x @ weight + bias, rtol=1e-4, atol=1e-3)

    before = thread_count()
    for _ in range(2):
        with cleave.Trainer(program, replicas=replicas) as trainer:
            during = thread_count()
            trainer.train(feeds, epochs=3)
            trainer.train(feeds, epochs=3)
            for _ in range(2):
                np.testing.assert_array_equal(trainer.predict({"x": x}, ["out"])["out"], at_once)
            assert trainer.train(feeds).steps == len(feeds)
            assert thread_count() <= during
    wait_until(lambda: thread_count() <= before)


@pytest.mark.parametrize("size", [3, 1])
def test_origin_2_replicas_without_a_sample_and_a_frozen_layer(size, device):
    with cleave.Program(seed=3) as program:
        frozen = cleave.parameter("frozen", [2, 4], trainable=False)
        logit = nn.linear(nn.tanh(cleave.input("dense", [None, 2]) @ frozen), 1, name="out")
        label = cleave.input("label", [None, 1])
        optim.Momentum(0.1).minimize(nn.mean(nn.sigmoid_cross_entropy(logit, label)))
    feeds = [{"dense": feed["dense"], "label": feed["label"]} for feed in batches(0, 10, size)]
    with cleave.Trainer(program, replicas=4, device=device) as trainer:
        before = trainer.read("frozen")
        trainer.train(feeds)
        assert trainer.read("frozen").tobytes() == before.tobytes()
        assert_equals_local(state_of(program, trainer.read), program, feeds)
    plan = cleave.transpile(program, trainers=4, pservers=1)
    assert "frozen@GRAD" not in str(plan.trainer_program(0)) + str(plan.pserver_program(0))


@pytest.mark.parametrize("replicas", [1, 4])
def test_step_fetches_the_values_of_the_whole_batch(replicas):
    program, feed = click_model(), batches(0, 1, size=7)[0]
    fetch = ["loss", "auc", "out", "fc1.bias", "dense"]
    expected = cleave.Executor().run(program, feed, fetch)
    with cleave.Trainer(program, replicas=replicas) as trainer:
        fetched = trainer.step(feed, fetch=fetch)
    assert fetched.keys() == expected.keys()
    for name in fetch:
        np.testing.assert_allclose(fetched[name], expected[name], rtol=1e-5, atol=1e-6)


def test_random_ids_after_an_empty_batch_do_not_depend_on_the_pservers():
    with cleave.Program() as program:
        ids = nn.cast(nn.dropout(cleave.input("x", [None, 3]), 0.5), "int64")
        optim.SGD(1).minimize(nn.mean(nn.lookup(cleave.table("t", 2), ids)))
    feeds = [{"x": np.full((0 if step == 2 else 5, 3), step)} for step in range(8)]
    tables = []
    for pservers in (1, os.cpu_count() + 1):
        with cleave.Trainer(program, pservers=pservers) as trainer:
            trainer.train(feeds)
            tables.append(trainer.read("t", ids=range(16)))
    np.testing.assert_array_equal(*tables)


def test_train_takes_one_round_trip_a_step_and_step_takes_two():
    with cleave.Trainer(click_model()) as trainer:
        trainer.train(batches(0, 10))
        assert trainer.stats().exchanges == 11
        trainer.step(batches(0, 1)[0])
        assert trainer.stats().exchanges == 13


def test_evaluate_weighs_batches_by_their_samples():
    program = click_model()
    feeds = batches(0, 1, size=30) + batches(1, 1, size=2) + batches(2, 1, size=0)
    with cleave.Trainer(program, replicas=2) as trainer:
        logit = np.concatenate([trainer.predict(feed, "out")["out"] for feed in feeds])
        label = np.concatenate([feed["label"] for feed in feeds])
        loss = np.mean(np.logaddexp(0, logit) - label * logit)
        auc = np.mean(logit[label == 1][:, None] > logit[label == 0])
        assert trainer.evaluate(feeds) == pytest.approx({"loss": loss, "auc": auc}, abs=1e-5)
        assert np.isnan(list(trainer.evaluate([]).values())).all()


@pytest.mark.parametrize("options", [{}, {"mode": "async", "overlap": True}])
def test_max_steps_is_absolute_and_reads_no_batch_too_many(options):
    feeds = iter(batches(0, 10))
    with cleave.Trainer(click_model(), **options) as trainer:
        assert trainer.train(feeds, max_steps=3).stopped
        assert trainer.train(feeds, max_steps=3).steps == 0
        assert trainer.train(feeds, max_steps=4).steps == 1
        assert (trainer.steps, trainer.samples, len(list(feeds))) == (4, 24, 6)


def test_a_callback_can_write_evaluate_and_stop():
    program, feeds = click_model(optim.SGD(0.5)), batches(0, 10)
    events = []

    def on_event(event):
        events.append((event.kind, event.step, event.samples))
        if event.step == 2:
            trainer.write("emb", np.zeros((len(IDS), 4)), ids=IDS)
            assert trainer.evaluate(feeds)["loss"] > 0
        if event.step == 4:
            trainer.stop()

    with cleave.Trainer(program) as trainer, cleave.Trainer(program) as by_hand:
        assert trainer.train(feeds, on_event=on_event, report_seconds=0).stopped
        by_hand.train(feeds[:2])
        by_hand.write("emb", np.zeros((len(IDS), 4)), ids=IDS)
        by_hand.train(feeds[2:4])
        np.testing.assert_equal(state_of(program, trainer.read), state_of(program, by_hand.read))
    assert events == [("progress", step, 6 * step) for step in (1, 2, 3, 4)]


def test_overlap_applies_each_gradient_one_step_late():
    with cleave.Program() as program:
        w = cleave.parameter("w", [1], init=1.0)
        optim.SGD(0.1).minimize(nn.mean(cleave.input("x", [None, 1]) * w * w))
    seen = [1.0, 1.0]
    for _ in range(6):
        seen.append(seen[-1] - 0.1 * 2 * seen[-2])
    with cleave.Trainer(program, mode="async", overlap=True) as trainer:
        trainer.train([{"x": [[1.0]]}] * 6)
        assert trainer.read("w") == pytest.approx(seen[-1], rel=1e-5)
        assert trainer.stats().max_staleness == 1


@pytest.mark.parametrize("replicas", [1, 2])
def test_data_4_a_nan_is_traced_and_touches_no_weight(replicas):
    program, feeds = click_model(), batches(0, 8)
    feeds[3]["dense"][4, 1] = np.nan
    with cleave.Trainer(program, replicas=replicas) as trainer:
        with pytest.raises(cleave.NotFinite, match="trainer 0, step 4: input 'dense' holds") as bad:
            trainer.train(feeds)
        assert bad.value.step == 4
        np.testing.assert_equal(bad.value.batch, feeds[3])
        trainer.train(feeds[4:])
        assert_equals_local(state_of(program, trainer.read), program, feeds[:3] + feeds[4:])
    with cleave.Trainer(program, replicas=replicas, skip_non_finite=True) as trainer:
        assert trainer.train(feeds).steps == 7
        assert trainer.stats().skipped_batches == 1
        assert_equals_local(state_of(program, trainer.read), program, feeds[:3] + feeds[4:])


def test_a_nan_left_in_freed_memory_is_not_blamed():
    with cleave.Program() as negation:
        nn.exp(-cleave.input("x", [None, 1]), name="y")
    program, feed = click_model(), batches(0, 1)[0]
    feed["dense"][4, 1] = np.nan
    with cleave.Trainer(program) as trainer, cleave.Executor() as executor:
        for size in range(16, 4096, 16):
            executor.run(negation, {"x": np.full((size, 1), np.nan, np.float32)}, "y")
        with pytest.raises(cleave.NotFinite, match="input 'dense' holds"):
            trainer.step(feed)


def test_the_op_that_first_makes_a_nan_is_named():
    with cleave.Program() as program:
        logged = nn.log(cleave.input("x", [None, 1]), name="logged")
        optim.SGD(0.1).minimize(nn.mean(logged * cleave.parameter("w", [1], init=1.0)))
    message = r"first made by logged = log\(x\)"
    with cleave.Trainer(program) as trainer, pytest.raises(cleave.NotFinite, match=message):
        trainer.step({"x": [[-1.0]]})
    with pytest.raises(cleave.NotFinite, match=message):
        cleave.Executor().run(program, {"x": [[-1.0]]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dense": np.zeros((6, 3))}, r"'dense'.*float32\[batch, 2\].*\[6, 3\]"),
        ({"ids": np.zeros((6, 3))}, r"'ids'.*int64.*float64"),
        ({"label": np.zeros((5, 1))}, r"'label' has 5 samples"),
        ({"labels": np.zeros((6, 1))}, r"'labels'.*inputs are: ids, dense, label"),
    ],
)
def test_a_wrong_feed_raises_at_its_own_step(change, message):
    program, feeds = click_model(), batches(0, 5)
    with cleave.Trainer(program) as trainer:
        with pytest.raises(cleave.Error, match=message):
            trainer.train([*feeds[:3], feeds[3] | change, feeds[4]])
        np.testing.assert_equal(state_of(program, trainer.read), local_state(program, feeds[:3]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.read("emb"), "needs ids"),
        (lambda t: t.read("loss"), "not a parameter"),
        (lambda t: t.read("fc2.weight"), "no variable 'fc2.weight'"),
        (lambda t: t.read("fc1.weight", ids=[14]), "id 14 is outside .*, which has 14 rows"),
        (lambda t: t.write("fc1.bias", np.zeros(7)), r"expected float32\[8\]"),
        (lambda t: t.write("fc1.bias", np.full(8, np.inf)), "infinity"),
        (lambda t: t.write("emb", np.eye(4)[:2], ids=[5, 5]), "id 5 .* conflicts"),
        (lambda t: t.row_count("fc1.bias"), "not a table"),
        (lambda t: t.predict({}, ["out"]), "the feed lacks it"),
        (lambda t: t.predict(batches(0, 1)[0], ["fc1.bias@GRAD"]), "not a value of the forward"),
        (lambda t: t.train(batches(0, 1)[0]), "iterable of feeds, got dict"),
        (lambda t: t.train(iter([]), epochs=2), "read once"),
        (lambda t: t.train([], epochs=-1), "epochs"),
    ],
)
def test_a_wrong_call_names_its_cause_and_changes_nothing(call, message):
    program = click_model()
    with cleave.Trainer(program) as trainer:
        with pytest.raises(cleave.Error, match=message):
            call(trainer)
        np.testing.assert_equal(state_of(program, trainer.read), local_state(program, []))
    with pytest.raises(cleave.Error, match="closed"):
        trainer.read("fc1.bias")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "eager"}, "sync, async"),
        ({"replicas": 0}, "replicas"),
        ({"overlap": True}, "needs async"),
        ({"checkpoint_every": 5}, "needs checkpoint_dir"),
        ({"device": "tpu"}, "'cpu'"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(cleave.Error, match=message):
        cleave.Trainer(click_model(), **options)


def test_ctrl_c_leaves_a_lone_trainer_usable():
    def endless():
        while True:
            yield from batches(0, 10)

    with cleave.Trainer(click_model()) as trainer:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            trainer.train(endless())
        assert trainer.read("@STEP") == trainer.steps
        assert trainer.train(batches(0, 2)).steps == 2


def test_threads_take_turns_at_one_trainer():
    with cleave.Trainer(click_model(), replicas=2) as trainer:
        calls = [in_thread(trainer.train, batches(rank, 20)) for rank in range(3)]
        assert [call.result(60).steps for call in calls] == [20, 20, 20]
        assert trainer.steps == 60
