"""What `explain` and `dot` tell about a plan."""

import shutil
from xml.etree import ElementTree

import pytest

import cleave
from cleave import nn, optim

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def model(table="emb", **settings):
    with cleave.Program() as program:
        ids = cleave.input("ids", [None, 4], "int64")
        rows = nn.flatten(nn.lookup(cleave.table(table, 16), ids))
        frozen = cleave.parameter("frozen", [64], trainable=False)
        y = (rows + frozen) @ cleave.parameter("w", [64, 512])
        optim.Adagrad(0.1, **settings).minimize(nn.mean(y))
    return program


def rows_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_explain_gives_placement_memory_and_bytes():
    plan = cleave.transpile(model(), trainers=3, pservers=2)
    rows = rows_of(plan.explain(batch_size=256, distinct_ids=512))
    for row in [
        "w.block1 [32, 512] 1 128.0 KiB adagrad",
        "frozen [64] 0 256 B frozen",
        "emb [?, 16] all, by id 136 B a row adagrad",
        "1 dense: 128.0 KiB",
        f"each emb: {136e6 / 2 / 2**20:.1f} MiB for each million rows in the job",
        "Bytes per step of one trainer (batch size 256, 1 round trip)",
        "emb 36.0 KiB 32.0 KiB 512",
        "w 128.0 KiB 128.0 KiB",
    ]:
        assert row in rows


def test_without_distinct_ids_no_id_repeats():
    plan = cleave.transpile(model())
    assert plan.bytes_per_step(100) == plan.bytes_per_step(100, 400)
    assert plan.bytes_per_step(100) == plan.bytes_per_step(7, {"emb": 400})
    assert "no id repeats" in plan.explain()
    assert "no id repeats" not in plan.explain(distinct_ids={"emb": 400})


def test_wrong_7_only_a_global_norm_of_merged_gradients_costs_a_round_trip():
    assert "2 round trips" in cleave.transpile(model(clip_norm=1), trainers=2).explain()
    assert "1 round trip)" in cleave.transpile(model(clip_value=1), trainers=2).explain()
    assert "1 round trip)" in cleave.transpile(model(clip_norm=1), 2, mode="async").explain()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"batch_size": -1}, "batch_size must be from 0"),
        ({"distinct_ids": 2**62}, "distinct_ids must be from 0"),
        ({"distinct_ids": {"w": 1}}, "no lookup reads 'w'"),
    ],
)
def test_explain_refuses_a_workload_that_cannot_be(arguments, complaint):
    with pytest.raises(cleave.Error, match=complaint):
        cleave.transpile(model()).explain(**arguments)


def texts_in(svg):
    return [node.text.strip() for node in ElementTree.fromstring(svg).findall(".//{*}text")]


@needs_graphviz
def test_a_notebook_shows_both_sides_and_their_messages():
    plan = cleave.transpile(model(), trainers=2, pservers=2)
    texts = texts_in(plan._repr_mimebundle_()["image/svg+xml"])
    blocks = {"trainer 0 of 2", "pserver 1 of 2", "compute:", "optimize.emb:", "never updated"}
    messages = {"emb@GRAD.trainer_0.pserver_1", "rows of emb", "w.block1", "frozen"}
    assert blocks | messages <= set(texts)


@needs_graphviz
@pytest.mark.parametrize("name", ['a"]; x [label="b', "a\\", r"\N\l", "<b>&lt;&", "{a|b}", "größe"])
def test_a_name_is_drawn_as_it_is(name):
    assert f"rows of {name}" in texts_in(cleave.transpile(model(name)).svg())


@needs_graphviz
def test_the_picture_of_a_large_plan_stays_small():
    texts = texts_in(cleave.transpile(model("é" * 90), trainers=300, pservers=100).svg())
    assert "pserver 3 of 100" in texts
    assert len(texts) < 200
    assert max(map(len, texts)) < 70


def test_without_graphviz_a_notebook_shows_the_explanation(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    plan = cleave.transpile(model())
    (text,) = plan._repr_mimebundle_().values()
    assert plan.explain() in text
    assert "needs Graphviz" in text
