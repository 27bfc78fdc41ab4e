"""Exports, programs, traces and a command's output, when it is stopped or the locale is ASCII."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cleave
from cleave._drafts import drafting
from support.clicks import click_model

CLEAVE = [sys.executable, "-m", "cleave"]
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
# An export that stops once its draft is written.
SLOW_EXPORT = """
import signal, sys, cleave.cli
from cleave._onnx.graph import Graph
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
write = Graph.write
Graph.write = lambda *a: (write(*a), print(flush=True), sys.stdin.read())
sys.exit(cleave.cli.main(["export", *sys.argv[1:]]))
"""
STEPS = """
import sys, cleave
with cleave.Program() as program:
    cleave.optim.SGD(0).minimize(cleave.nn.sum(cleave.parameter("w", [1]) * cleave.input("x", [1])))
with cleave.Trainer(program) as trainer:
    for _ in range(int(sys.argv[1])):
        trainer.step({"x": [1]})
"""


def run(*command, cwd=None, **variables):
    done = subprocess.run(command, capture_output=True, cwd=cwd, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(), done.stderr.decode()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accents")
    lines = "".join(f"{name},{i % 2}\n" for i, name in enumerate(["Zoë", "東京"] * 50))
    (folder / "données.csv").write_text("prénom,reçu\n" + lines, "utf-8")
    options = ["--data", "données.csv", "--label", "reçu", "--trainers", "2", "--out", "modèle"]
    assert "prénom" in run(*CLEAVE, "train", *options, cwd=folder, **ASCII)[1]
    return folder


@pytest.mark.parametrize("variables", [ASCII, {"PYTHONIOENCODING": "ascii"}], ids=["C", "streams"])
def test_commands_take_and_give_accents_in_any_locale(trained, variables):
    def output(*arguments):
        return run(*CLEAVE, *arguments, cwd=trained, **variables)[0]

    lines = output("predict", "modèle", "--data", "données.csv", "--keep", "prénom").splitlines()
    assert [line.split("\t")[0] for line in lines] == ["Zoë", "東京"] * 50
    assert output("export", "modèle", "é.onnx") == "é.onnx\n"


def slow_export(trained, path):
    command = [sys.executable, "-c", SLOW_EXPORT, trained / "modèle", path]
    export = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert export.stdout.readline() == b"\n"
    return export


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_stopped_export_leaves_the_old_model_and_no_litter_that_stays(trained, tmp_path, name):
    (model := tmp_path / "m.onnx").write_text("old")
    with slow_export(trained, model) as export:
        export.send_signal(getattr(signal, name))
        assert export.wait(30) != 0
    assert model.read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 1 + (name == "SIGKILL")
    click_model().save(tmp_path / "next.cleave")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "next.cleave"]


def test_an_export_leaves_alone_another_that_is_under_way(trained, tmp_path):
    model = tmp_path / "m.onnx"
    with slow_export(trained, model) as export:
        cleave.export_onnx(trained / "modèle/checkpoint", model)
        assert b"cleave.schema" not in model.read_bytes()
        export.communicate(timeout=30)
    assert export.returncode == 0
    assert b"cleave.schema" in model.read_bytes()
    assert list(tmp_path.iterdir()) == [model]


def test_writers_that_race_all_succeed_and_do_not_mix_their_files(tmp_path):
    def write(number):
        with drafting(tmp_path) as draft:
            for name in "abcdef":
                draft(name).write_text(str(number))

    with ThreadPoolExecutor(4) as pool:
        for _ in range(15):
            list(pool.map(write, range(4)))
            texts = [path.read_text() for path in tmp_path.iterdir()]
            assert texts == texts[:1] * 6


def test_a_trace_is_json_after_a_kill_and_is_mended_after_one_in_mid_write(tmp_path):
    trace = tmp_path / "trace.json"
    variables = {"CLEAVE_TRACE": str(trace)}
    command = [sys.executable, "-c", STEPS]
    with subprocess.Popen([*command, str(10**9)], env=os.environ | variables) as killed:
        while killed.poll() is None and not (trace.exists() and trace.stat().st_size > 10_000):
            time.sleep(0.01)
        with trace.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # so that it is between two writes
            killed.kill()
            killed.wait()
    before = json.loads(trace.read_text())
    os.truncate(trace, trace.stat().st_size - 20)
    run(*command, "1", **variables)
    after = json.loads(trace.read_text())
    assert after[: len(before) - 1] == before[:-1]
    assert killed.pid not in {event["pid"] for event in after[len(before) - 1 :]} != set()


def test_a_file_that_holds_no_trace_is_left_alone(tmp_path):
    (data := tmp_path / "data.json").write_text('{"a": {}}\n')
    assert "holds no trace" in run(sys.executable, "-c", STEPS, "1", CLEAVE_TRACE=str(data))[1]
    assert data.read_text() == '{"a": {}}\n'
