"""The calls that users are promised, spelt as they are promised.

tests/cli and tests/docs have the rest of the command line, and `scripts/demo`.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cleave
from cleave import nn, optim
from cleave.cli import main
from support.command import Command, cleave_command
from support.jobs import ThreadJob, free_addresses, in_thread


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def click_model(width=64):
    with cleave.Program(seed=7) as program:
        ids = cleave.input("ids", [None, 26], "int64")
        dense = cleave.input("dense", [None, 13])
        label = cleave.input("label", [None, 1])
        table = cleave.table("emb", dim=16)
        x = nn.concat([nn.flatten(nn.lookup(table, ids)), dense], axis=1)
        x = nn.relu(nn.linear(x, width, name="fc1"))
        logit = nn.linear(x, 1, name="out")
        loss = nn.mean(nn.sigmoid_cross_entropy(logit, label), name="loss")
        nn.auc(logit, label, name="auc")
        optim.Adagrad(0.05).minimize(loss)
    return program


@pytest.fixture
def program():
    return click_model()


def draw(seed=0, size=8):
    random = np.random.default_rng(seed)
    dense = random.normal(size=(size, 13)).astype("float32")
    label = (dense[:, :1] > 0).astype("float32")
    return {"ids": random.integers(0, 100, (size, 26)), "dense": dense, "label": label}


def local_loss(program, feed):
    return cleave.Executor().run(program, feed, ["loss"])["loss"]


# Building a program.


def test_a_program_has_its_layers_names_and_survives_both_forms(program, capsys):
    assert (program["fc1.weight"].shape, program["fc1.bias"].shape) == ((429, 64), (64,))
    assert (program["out"].shape, program["dense"].dtype) == ((None, 1), "float32")
    print(program)
    assert cleave.Program.parse(capsys.readouterr().out) == program
    program.save("model.cleave")
    assert cleave.Program.load("model.cleave") == program


def test_init_is_a_number_an_array_or_an_initializer():
    with cleave.Program() as program:
        cleave.parameter("number", [2], init=3, trainable=True)
        cleave.parameter("array", [2], init=np.array([4, 5]), trainable=False)
        cleave.parameter("drawn", [100], init=cleave.init.uniform(6, 7))
        cleave.table("default", dim=16)
        cleave.table("ones", dim=1, num_rows=5, init=1, padding_id=0, trainable=False)
        cleave.table("rows", dim=1, init=cleave.init.uniform(6, 7))
    with cleave.Trainer(program) as trainer:
        assert [*trainer.read("number"), *trainer.read("array")] == [3, 3, 4, 5]
        assert trainer.read("drawn").mean() == pytest.approx(6.5, abs=0.1)
        assert trainer.read("default", ids=range(500)).std() == pytest.approx(0.01, rel=0.05)
        assert trainer.read("ones", ids=[0, 4]).tolist() == [[0], [1]]
        assert trainer.read("rows", ids=range(100)).mean() == pytest.approx(6.5, abs=0.1)


def test_operators_broadcast_and_reductions_take_axes_and_weights():
    a, v, m = np.float32([[1, 2], [3, 5], [0, 4]]), np.float32([1, 0, 3]), np.float32([[2], [7]])
    with cleave.Program() as program:
        x, w = cleave.input("x", [None, 2]), cleave.input("w", [None])
        y = (x + 1) * x / 2 - x @ cleave.parameter("m", [2, 1], init=m)
        nn.identity(y, name="y")
        nn.sum(x, axis=1, name="sums")
        nn.mean(x, axis=0, name="means")
        nn.mean(nn.sum(x, axis=1), weight=w, name="weighted")
        nn.auc(nn.sum(x, axis=1), cleave.input("label", [None]), weight=w, name="auc")
        with pytest.raises(cleave.Error, match=r"multiply.*\[batch, 1\].*\[batch\]"):
            cleave.input("column", [None, 1]) * w
    expected = {"y": (a + 1) * a / 2 - a @ m, "sums": a.sum(1), "means": a.mean(0)}
    expected |= {"weighted": np.average(a.sum(1), weights=v), "auc": 1}  # 0.5 without weights
    feed = {"x": a, "w": v, "label": [0, 0, 1], "column": np.zeros((3, 1))}
    for name, value in cleave.Executor().run(program, feed, list(expected)).items():
        assert_allclose(value, expected[name], rtol=1e-6, err_msg=name)


def test_every_function_takes_a_name():
    functions = {name: each for name, each in vars(nn).items() if not name.startswith("_")}
    assert [name for name, each in functions.items() if " name: str" not in each.__doc__] == []


def test_lists_are_pooled_and_padded():
    with cleave.Program() as program:
        ids, weights = cleave.input("ids", [None, None], "int64"), cleave.input("w", [None, None])
        table = cleave.table("emb", dim=1, init=2, padding_id=0)
        nn.lookup(table, ids, pool="sum", weights=weights, name="sum")
        nn.lookup(table, ids, pool="mean", name="mean")
        padded, mask = nn.pad(ids, 2)
    offsets = [0, 3, 4]
    feed = {"ids": cleave.Ragged([5, 0, 6, 7], offsets), "w": cleave.Ragged([1, 9, 2, 4], offsets)}
    got = cleave.Executor().run(program, feed, ["sum", "mean", padded, mask])
    assert (got["sum"].tolist(), got["mean"].tolist()) == ([[6], [8]], [[2], [2]])
    assert got[padded.name].tolist() == [[5, 0], [7, 0]]
    assert got[mask.name].tolist() == [[1, 1], [1, 0]]


def test_each_set_of_parameters_has_its_own_optimizer():
    optimizers = [optim.SGD(0.1), optim.Momentum(0.1, momentum=0.9), optim.Adagrad(0.1)]
    optimizers.append(optim.Adam(0.1))
    with cleave.Program() as program:
        params = [cleave.parameter(f"w{i}", [], init=0) for i in range(4)]
        loss = nn.mean(cleave.input("x", [None]) * sum(params[1:], params[0]))
        for optimizer, param in zip(optimizers, params, strict=True):
            optimizer.minimize(loss, params=[param])
    with cleave.Trainer(program) as trainer:
        trainer.train([{"x": [2]}] * 2)
        moved = [-trainer.read(param) for param in params]
    assert_allclose(moved, [0.2 + 0.2, 0.2 + 0.38, 0.1 + 0.1 / np.sqrt(2), 0.1 + 0.1], rtol=1e-5)


# Transpiling it.


def test_a_plan_has_each_roles_program_and_both_lists(program):
    before = str(program)
    plan = cleave.transpile(program, trainers=2, pservers=3, mode="async")
    assert str(program) == before
    assert isinstance(plan.trainer_program(1), cleave.Program)
    assert "listen_and_serve" in str(plan.pserver_program(0))
    assert plan.trainer_side_table_grad_list("emb", 1) == [
        f"emb@GRAD.pserver_{p}" for p in range(3)
    ]
    assert plan.pserver_side_table_grad_list("emb", 0) == []
    assert len(cleave.transpile(program, 2, 3).pserver_side_table_grad_list("emb", 0)) == 2
    for heading in ("Placement", "Memory per pserver", "Bytes per step"):
        assert heading in plan.explain(batch_size=1024)


def test_executors_drive_the_two_sides(program):
    plan = cleave.transpile(program, trainers=2, pservers=3, mode="async")
    cluster = cleave.Cluster(pservers=free_addresses(3), trainers=2)
    pservers = [in_thread(cleave.Executor(cluster).run, plan.pserver_program(p)) for p in range(3)]
    losses = []
    for trainer in (1, 0):
        with cleave.Executor(cluster) as executor:
            step = executor.run(plan.trainer_program(trainer), draw(), fetch=["loss"])
        losses.append(step["loss"])
    for pserver in pservers:
        pserver.result(30)
    local = cleave.Executor()
    assert_allclose(losses, [local.run(program, draw(), ["loss"])["loss"] for _ in losses], 1e-4)


# Training it.


def test_the_calls_of_a_trainer(program, capsys):
    feed, batches, ids = draw(), [draw(1), draw(2)], np.array([-1, 2**40])
    with cleave.Trainer(program, mode="sync", replicas=1, device="cpu") as trainer:
        assert (trainer.rank, trainer.world_size) == (0, 1)
        assert_allclose(trainer.step(feed, fetch=["loss"])["loss"], local_loss(program, feed), 1e-6)

        trainer.train(batches, epochs=2, on_event=print)
        assert (trainer.steps, capsys.readouterr().out.count("epoch_end")) == (5, 2)

        out = trainer.predict({name: feed[name] for name in ("ids", "dense")}, fetch=["out"])["out"]
        scores = trainer.evaluate([feed])
        assert scores.keys() == {"loss", "auc"}
        assert_allclose(scores["loss"], np.mean(np.logaddexp(0, out) - out * feed["label"]), 1e-3)

        value, rows = trainer.read("fc1.weight") + 1, trainer.read("emb", ids=ids) + 1
        count = trainer.row_count("emb")
        trainer.write("fc1.weight", value)
        trainer.write("emb", rows, ids=ids)
        assert trainer.row_count("emb") == count + 2

        trainer.save("ckpt")
        trainer.step(feed)
        trainer.load("ckpt")
        for source in (trainer, cleave.Checkpoint("ckpt")):
            assert_array_equal(source.read("fc1.weight"), value)
            assert_array_equal(source.read("emb", ids=ids), rows)
        assert set(ids) < set(cleave.Checkpoint("ckpt").ids("emb"))

    with cleave.Trainer(click_model(width=32)) as trainer:
        report = trainer.warm_start("ckpt", skip=["fc1.*"])
        assert_array_equal(trainer.read("emb", ids=ids), rows)
    assert {"emb", "out.bias"} <= set(report.loaded)
    assert {"fc1.weight", "fc1.bias", "out.weight"} <= set(report.left)


def test_of_several_trainers_writes_the_first_value_counts_and_rows_are_united(program):
    def work(cluster):
        with cleave.Trainer(program, cluster=cluster) as trainer:
            own = np.full((1, 16), trainer.rank + 1)
            trainer.write("out.bias", own[0, :1])
            trainer.write("emb", own, ids=[trainer.rank])
            with pytest.raises(cleave.Error, match="emb"):
                trainer.write("emb", own, ids=[7])
            rows = trainer.read("emb", ids=[0, 1])[:, 0].tolist()
            return trainer.rank, trainer.world_size, trainer.read("out.bias").tolist(), rows

    assert ThreadJob().run(work) == [(rank, 2, [1], [1, 2]) for rank in range(2)]


def test_replicas_split_a_batch_as_array_split_does():
    with cleave.Program(batch_scope="trainer") as program:
        nn.identity(nn.sample_index(cleave.input("x", [None])), name="place")
    with cleave.Trainer(program, replicas=3) as trainer:
        places = trainer.step({"x": np.zeros(8)}, fetch=["place"])["place"]
    assert places.tolist() == [i for part in np.array_split(range(8), 3) for i in range(len(part))]


def test_async_takes_overlap_and_max_lead(program):
    with cleave.Trainer(program, mode="async", overlap=True, max_lead=2) as trainer:
        assert trainer.train([draw()] * 5).steps == 5
        assert trainer.stats().max_staleness == 1


def test_a_dataset_resumes_at_its_next_sample(program):
    cleave.write_click_logs("train.tsv", rows=100)

    def train(batch_size, **limits):
        inputs = {"ids": [f"C{i}" for i in range(1, 27)], "label": "label"}
        inputs["dense"] = [f"I{i}" for i in range(1, 14)]
        batches = cleave.dataset(["train.tsv"], batch_size=batch_size, inputs=inputs, shuffle=True)
        with cleave.Trainer(program, checkpoint_dir="run", checkpoint_every=2, keep=2) as trainer:
            return trainer.train(batches, **limits).samples

    assert train(10, max_steps=3) == 30
    assert train(10, max_steps=4) == 10
    assert train(10, epochs=2) == 60 + 100
    assert train(10, max_steps=23) == 30
    assert train(20) == 70
    assert len(list(Path("run").glob("step-*"))) == 2


@pytest.mark.parametrize(
    ("place", "fields"),
    [
        ({"RENDEZVOUS": "127.0.0.1:1"}, {"rendezvous": "127.0.0.1:1"}),
        ({"PSERVERS": "127.0.0.1:1,127.0.0.1:2"}, {"pservers": ["127.0.0.1:1", "127.0.0.1:2"]}),
    ],
)
def test_each_variable_is_a_field_of_cluster(monkeypatch, place, fields):
    alone = cleave.Cluster.from_environment()
    assert alone.is_local
    assert (alone.stall_seconds, alone.dead_seconds, alone.timeout_seconds) == (30, 30, 1800)
    others = {"trainers": 3, "rank": 2, "token": "secret"}
    others |= {"stall_seconds": 4, "dead_seconds": 5, "timeout_seconds": 6}
    expected = cleave.Cluster(**fields, **others)
    for name, value in (place | others).items():
        monkeypatch.setenv(f"CLEAVE_{name.upper()}", str(value))
    assert cleave.Cluster.from_environment() == expected


# The command line.


def test_train_writes_a_run_and_one_object():
    cleave.write_click_logs("train.tsv.gz", rows=3000, seed=1)
    cleave.write_click_logs("test.tsv.gz", rows=1000, seed=2)
    line = """train --model deepfm --format criteo --data train.tsv.gz --test test.tsv.gz
              --trainers 2 --pservers 2 --mode sync --epochs 1 --seed 0 --out run --json"""
    result = cleave_command(*line.split()).json
    assert result["samples"] == cleave.Checkpoint("run/checkpoint").samples == 3000
    assert result["samples_per_second"] > 0
    assert result["test_auc"] > 0.55
    assert result["test_loss"] < np.log(2)


def test_status_asks_a_pserver_that_listens_where_it_is_told():
    (address,) = free_addresses(1)
    with Command("pserver", "--listen", address) as pserver:
        pserver.running_until(lambda: pserver.stdout)
        assert address in cleave_command("status", address).stdout


LINES = {
    "libsvm": "{label} {id}:1",
    "libffm": "{label} 0:{id}:1",
    "slot": "label:{label} user:{id}",
}


@pytest.mark.parametrize("named", [False, True], ids=["by --format", "by name"])
@pytest.mark.parametrize("format", ["csv", "tsv", "parquet", *LINES])
def test_train_learns_from_each_format_and_writes_nothing(format, named, capfd):
    frame = pd.DataFrame({"label": np.arange(400) % 2, "id": np.arange(400) % 4 + 1})
    path = Path(f"data.{format}" if named else "data")
    if format == "parquet":
        frame.to_parquet(path)
    elif format in LINES:
        path.write_text("\n".join(LINES[format].format(**row) for row in frame.to_dict("records")))
    else:
        frame.to_csv(path, sep="," if format == "csv" else "\t", index=False)
    line = f"train --data {path} --model logistic --batch-size 20 --test-fraction 0.2 --json"
    assert main(line.split() + ["--format", format] * (not named)) == 0
    assert json.loads(capfd.readouterr().out)["test_auc"] == 1
    assert list(Path().iterdir()) == [path]


def test_options_name_the_columns():
    Path("data.csv").write_text("y,w,a,b,c\n" + "0,1,1,2,3\n1,2,4,5,6\n" * 10)
    line = "train --data data.csv --label y --weight w --categorical a --numeric b --ignore c"
    assert main([*line.split(), "--out", "run"]) == 0
    schema = cleave.Schema.from_json(Path("run/schema.json").read_text())
    assert (schema.label, schema.weight) == ("y", "w")
    assert (schema.categorical, schema.numeric) == (("a",), ("b",))


# Pushing and pulling.


@pytest.mark.parametrize("kind", ["local", "device", "dist_sync", "dist_async"])
def test_the_calls_of_a_kvstore(kind):
    array, grad, ids = np.zeros((3, 2), np.float32), np.ones((3, 2), np.float32), np.array([2])
    with cleave.KVStore(kind) as kv:
        kv.init("w", array)
        if kind == "dist_async":
            with pytest.raises(cleave.Error, match="set_optimizer"):
                kv.push("w", grad)
        else:
            kv.push("w", [grad, grad])
            assert_array_equal(kv.pull("w"), 2 * grad)
            kv.push("w", array)
        kv.set_optimizer(optim.SGD(0.1))
        kv.push("w", grad)
        kv.push("w", grad[:1], row_ids=ids)
        kv.pull("w", out=array)
        assert_allclose(array[:, 0], [-0.1, -0.1, -0.2])
        kv.row_sparse_pull("w", row_ids=ids, out=array)
        assert_allclose(array[:, 0], [0, 0, -0.2])
        assert_array_equal(kv.allreduce(array, name="g", op="mean"), array)


def test_an_argument_of_the_wrong_kind_is_a_cleave_error():
    with cleave.Program() as program:
        optim.SGD(0.1).minimize(nn.mean(cleave.parameter("w", [1])))
    for call in (
        lambda: cleave.Trainer(program, cluster="a:1"),
        lambda: cleave.KVStore("dist_sync", cluster="a:1"),
        lambda: cleave.Executor("a:1"),
        lambda: cleave.serve(cluster="a:1"),
    ):
        with pytest.raises(cleave.Error, match="cluster must be a cleave"):
            call()
    with cleave.Trainer(program) as trainer, pytest.raises(cleave.Error, match="on_event must"):
        trainer.train([], on_event=3)
