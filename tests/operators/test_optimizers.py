"""Every optimizer, on dense parameters and on tables, against formulas written in NumPy."""

import math
import re

import numpy as np
import pytest

import cleave
from cleave import nn, optim

ROWS, WIDTH, STEPS = 12, 19, 8


def sgd(w, g, s, rate, **_):
    return w - rate * g


def momentum(w, g, s, rate, nesterov=False, **_):
    s["momentum_buffer"] = 0.9 * s["momentum_buffer"] + g
    return w - rate * (g + 0.9 * s["momentum_buffer"] if nesterov else s["momentum_buffer"])


def adagrad(w, g, s, rate, **_):
    s["sum"] = s["sum"] + g**2
    return w - rate * g / (np.sqrt(s["sum"]) + 1e-10)


def row_wise_adagrad(w, g, s, rate, **_):
    s["sum"] = s["sum"] + np.mean(g**2, axis=1, keepdims=True)
    return w - rate * g / (np.sqrt(s["sum"]) + 1e-10)


def rmsprop(w, g, s, rate, eps, **_):
    s["square_avg"] = 0.99 * s["square_avg"] + 0.01 * g**2
    return w - rate * g / (np.sqrt(s["square_avg"]) + eps)


def adam(w, g, s, rate, eps, step, table, **_):
    s["exp_avg"] = 0.9 * s["exp_avg"] + 0.1 * g
    s["exp_avg_sq"] = 0.999 * s["exp_avg_sq"] + 0.001 * g**2
    mean, root = s["exp_avg"] / (1 - 0.9**step), np.sqrt(1 - 0.999**step)
    return w - rate * mean / (np.sqrt(s["exp_avg_sq"]) / root + (eps / root if table else eps))


def ftrl(w, g, s, rate, l1, l2, beta, **_):
    """McMahan et al. (2013), algorithm 1, whose lambda_2 is twice our l2."""
    n = s["accumulator"] + g**2
    z = s["linear"] / rate + g - (np.sqrt(n) - np.sqrt(s["accumulator"])) / rate * w
    s["accumulator"], s["linear"] = n, z * rate
    return np.where(abs(z) <= l1, 0, (np.sign(z) * l1 - z) / ((beta + np.sqrt(n)) / rate + 2 * l2))


def slots(*names, start=0.0, width=WIDTH):
    return {name: np.full((ROWS, width), start) for name in names}


ACCUMULATOR = {"initial_accumulator_value": 0.1}
MOMENTS = slots("exp_avg", "exp_avg_sq")
RULES = {
    "sgd": (optim.SGD, {}, sgd, {}),
    "momentum": (optim.Momentum, {}, momentum, slots("momentum_buffer")),
    "nesterov": (optim.Momentum, {"nesterov": True}, momentum, slots("momentum_buffer")),
    "adagrad": (optim.Adagrad, ACCUMULATOR, adagrad, slots("sum", start=0.1)),
    "row_wise": (optim.RowWiseAdagrad, {}, row_wise_adagrad, slots("sum", width=1)),
    "rmsprop": (optim.RMSProp, {"eps": 1e-3}, rmsprop, slots("square_avg")),
    "adam": (optim.Adam, {"eps": 1e-3}, adam, MOMENTS),
    "adamw": (optim.AdamW, {"eps": 1e-3}, adam, MOMENTS),
    "ftrl": (
        optim.FTRL,
        {"l1": 0.7, "l2": 0.2, "beta": 0.5},
        ftrl,
        slots("accumulator", start=0.1) | slots("linear"),
    ),
}


class Run:
    """Trains `w` [ROWS, WIDTH] on gradients that are fed, row by row."""

    def __init__(self, optimizer, form, **declared):
        self.form = form
        with cleave.Program(seed=1) as self.program:
            ids = cleave.input("ids", [None], "int64")
            g = cleave.input("g", [None, WIDTH])
            if form == "table":
                w = cleave.table("w", WIDTH, **{"init": cleave.init.normal()} | declared)
            else:
                w = cleave.parameter("w", [ROWS, WIDTH], **declared)
            optimizer.minimize(nn.sum(nn.lookup(w * 1.0 if form == "dense" else w, ids) * g))
        self.executor = cleave.Executor()

    def step(self, ids, g):
        self.executor.run(self.program, {"ids": ids, "g": g}, fetch=[])

    def read(self, name):
        if self.program[name].kind == "table":
            return self.executor.read(self.program, name, ids=np.arange(ROWS))
        return self.executor.read(self.program, name)


def gradients():
    """Steps of ids with repeats, the gradient of each, and their total for the whole."""
    random = np.random.default_rng(0)
    for _ in range(STEPS):
        ids = random.integers(0, ROWS, 10)
        g = random.normal(size=(10, WIDTH)).astype(np.float32)
        total = np.zeros((ROWS, WIDTH))
        np.add.at(total, ids, g)
        yield ids, g, total


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("form", ["dense", "sparse", "table"])
@pytest.mark.parametrize("decay", [0, 0.3])
@pytest.mark.parametrize("name", RULES)
@pytest.mark.usefixtures("each_device")
def test_an_optimizer_follows_its_formula(name, decay, form):
    make, settings, formula, start = RULES[name]
    run = Run(make(0.05, weight_decay=decay, **settings), form, rate_multiplier=2)
    first = run.read("w")
    w, state = first.astype(np.float64), dict(start)
    for step, (ids, g, total) in enumerate(gradients(), 1):
        run.step(ids, g)
        new_state = dict(state)
        inputs = (w * (1 - 0.1 * decay), total) if name == "adamw" else (w, total + decay * w)
        new_w = formula(*inputs, new_state, 0.1, step=step, table=form == "table", **settings)
        moves = np.isin(np.arange(ROWS), ids)[:, None] | (form != "table")
        w = np.where(moves, new_w, w)
        state = {slot: np.where(moves, new_state[slot], state[slot]) for slot in state}

    assert abs(w - first).max() > 0.1
    assert_close(run.read("w"), w)
    for slot, expected in state.items():
        assert_close(run.read(f"w.{slot}"), expected)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("ours", "theirs", "settings", "form"),
    [
        (optim.SGD, "SGD", {"weight_decay": 0.1}, "dense"),
        (optim.Momentum, "SGD", {"momentum": 0.8, "nesterov": True}, "dense"),
        (optim.Momentum, "SGD", {"momentum": 0.9, "weight_decay": 0.1}, "sparse"),
        (optim.Adagrad, "Adagrad", {}, "table"),
        (optim.RMSProp, "RMSprop", {}, "dense"),
        (optim.Adam, "Adam", {}, "sparse"),
        (optim.Adam, "SparseAdam", {"eps": 1e-2, "betas": (0.8, 0.9)}, "table"),
        (optim.AdamW, "AdamW", {}, "dense"),
    ],
)
def test_an_optimizer_matches_pytorch(ours, theirs, settings, form):
    import torch

    run = Run(ours(0.1, **settings), form)
    w = torch.tensor(run.read("w"), requires_grad=True)
    peer = getattr(torch.optim, theirs)([w], lr=0.1, **settings)
    for ids, g, _ in gradients():
        run.step(ids, g)
        peer.zero_grad()
        rows = torch.nn.functional.embedding(torch.tensor(ids), w, sparse=theirs == "SparseAdam")
        (rows * torch.tensor(g)).sum().backward()
        peer.step()

    assert_close(run.read("w"), w.detach())
    for slot, expected in peer.state[w].items():
        if slot != "step" or "Adam" in theirs:
            assert_close(run.read(f"w.{slot}"), expected)


@pytest.mark.parametrize("form", ["dense", "sparse", "table"])
@pytest.mark.usefixtures("each_device")
def test_a_gradient_is_clipped_by_norm_then_by_value_then_decayed(form):
    run = Run(optim.SGD(1, clip_norm=15, clip_value=1.5, weight_decay=0.5), form, init=0.25)
    w, factors = np.full((ROWS, WIDTH), 0.25), []
    for step, (ids, g, total) in enumerate(gradients()):
        scale = 3.0 if step % 2 else 0.5
        run.step(ids, g * scale)
        factors.append(min(1, 15 / np.linalg.norm(total * scale)))
        moves = np.isin(np.arange(ROWS), ids)[:, None] | (form != "table")
        w -= moves * (np.clip(total * scale * factors[-1], -1.5, 1.5) + 0.5 * w)

    assert min(factors) < 0.5 < max(factors) == 1
    assert_close(run.read("w"), w)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (optim.warmup(4), [0.25, 0.5, 0.75, 1, 1]),
        (optim.exponential(0.25, 2), [1, 0.5, 0.25, 0.125]),
        (optim.exponential(0.25, 2, staircase=True), [1, 1, 0.25, 0.25, 0.0625]),
        (optim.piecewise([1, 3], [0.5, 0]), [1, 0.5, 0.5, 0, 0]),
        (optim.cosine(3, 0.2), [1, 0.8, 0.4, 0.2, 0.2]),
        ([optim.warmup(2), optim.cosine(3)], [0.5, 0.75, 0.25, 0]),
    ],
)
@pytest.mark.usefixtures("each_device")
def test_a_schedule_scales_each_step(schedule, factors):
    run = Run(optim.SGD(0.5, schedule=schedule), "sparse", init=0)
    path = []
    for _ in factors:
        run.step([0], np.ones((1, WIDTH)))
        path.append(run.read("w")[0, 0])
    assert_close(path, -0.5 * np.cumsum(factors))


@pytest.mark.parametrize("form", ["dense", "sparse", "table"])
@pytest.mark.parametrize("name", RULES)
@pytest.mark.usefixtures("each_device")
def test_a_zero_gradient_with_no_eps_or_rate_gives_no_nan(name, form):
    make = RULES[name][0]
    settings = {"eps": 0} if name in ("adagrad", "row_wise", "rmsprop", "adam", "adamw") else {}
    if name == "ftrl":
        settings = {"initial_accumulator_value": 0}
    run = Run(make(0, **settings), form)
    run.step([3], np.zeros((1, WIDTH)))
    assert np.isfinite(run.read("w")).all()


def two_parameters():
    with cleave.Program() as program:
        x = cleave.input("x", [None])
        a, b = cleave.parameter("a", [], init=1), cleave.parameter("b", [], init=2)
        frozen = cleave.parameter("frozen", [], init=3, trainable=False)
        cleave.parameter("unused", [])
        nn.mean(x * a * b * frozen, name="loss")
        nn.mean(x * a * a * b, name="other")
    return program


@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "FTRL"])
def test_rows_of_one_element_get_the_bits_of_wider_rows(name):
    ids = np.arange(700)
    gradients = np.random.default_rng(0).normal(size=(3, len(ids), 1)).astype("float32")

    def train(width):
        with cleave.Program() as program:
            rows = nn.lookup(
                cleave.table("t", width, init=0.5), cleave.input("id", [None], "int64")
            )
            getattr(optim, name)(0.1).minimize(nn.sum(rows * cleave.input("g", [None, 1])))
        with cleave.Trainer(program) as trainer:
            for gradient in gradients:
                trainer.step({"id": ids, "g": gradient})
            return trainer.read("t", ids)[:, 0]

    narrow = train(1)
    assert len(set(narrow)) > 500
    np.testing.assert_array_equal(narrow, train(3))


def test_each_set_has_its_own_optimizer_rate_and_loss():
    program = two_parameters()
    first, second = optim.SGD(0.5), optim.SGD(0.25)
    first.minimize(program["other"], params=["a", program["frozen"]])
    second.minimize(program["loss"])

    executor = cleave.Executor()
    executor.run(program, {"x": [1.0]}, fetch=[])

    assert (first.rate_name, second.rate_name) == ("learning_rate", "learning_rate_1")
    values = [executor.read(program, name) for name in ("a", "b", "frozen", "unused")]
    assert values == [1 - 0.5 * 4, 2 - 0.25 * 3, 3, 0]


def test_one_optimizer_keeps_one_rate_for_all_its_sets():
    program = two_parameters()
    optimizer = optim.Adam(0.1, schedule=optim.warmup(2))
    optimizer.minimize(program["loss"], "a")
    optimizer.minimize(program["other"], "b")
    assert [var.name for var in program.vars if var.attrs.get("rate")] == ["learning_rate"]
    assert [op.type for op in program.blocks[-1].ops] == ["increment", "warmup", "adam", "adam"]


@pytest.mark.parametrize(
    ("loss", "params", "complaint"),
    [
        ("x", None, "must be one float32 number"),
        ("loss", ["a"], "'a' already has an optimizer"),
        ("loss", ["x"], "'x' is not a parameter or a table"),
        ("loss", ["frozen", "unused"], "depends on no trainable parameter"),
        ("loss", [], "depends on no trainable parameter"),
        ("loss", [two_parameters()["b"]], "belongs to another program"),
        ("loss", ["b"], "'b.sum' is taken"),
    ],
)
def test_a_refused_minimize_changes_nothing(loss, params, complaint):
    with two_parameters() as program:
        optim.SGD(1).minimize(program["loss"], ["a"])
        cleave.input("b.sum", [None])
    before = program.copy()
    with pytest.raises(cleave.Error, match=re.escape(complaint)):
        optim.Adagrad(1).minimize(program[loss], params)
    assert program == before


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: optim.SGD(-1), "rate must be"),
        (lambda: optim.SGD(math.nan), "rate must be"),
        (lambda: optim.SGD("0.1"), "SGD: expected"),
        (lambda: optim.SGD(1, clip_norm=0), "clip_norm must be a finite number above 0"),
        (lambda: optim.SGD(1, weight_decay=-1), "weight_decay must be"),
        (lambda: optim.SGD(1).rate_name, "until minimize"),
        (lambda: optim.Adam(1, betas=(0.9, 1)), "beta2 must be at least 0 and below 1"),
        (lambda: optim.Adagrad(1, initial_accumulator_value=-1), "initial_accumulator_value"),
        (lambda: optim.warmup(0), "steps must be at least 1"),
        (lambda: optim.piecewise([5, 5], [1, 1]), "must be above 0 and rise"),
        (lambda: optim.piecewise([5], [1, 0.1]), "a factor for each boundary"),
    ],
)
def test_a_bad_setting_is_refused_at_once(mistake, complaint):
    with pytest.raises(cleave.Error, match=complaint):
        mistake()
