"""The commands that read a run or a program: predict, export and transpile."""

import csv
import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet
import pytest

import cleave
from cleave import _core
from support.command import CLEAVE, cleave_command
from support.runs import SMALL


@pytest.fixture(scope="module")
def run(clicks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    cleave_command("train", *SMALL, "--data", clicks.train, "--pservers", 2, "--out", folder)
    return folder


def write_csv(path, header, rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def test_predictions_follow_the_input_order(cli, run, clicks):
    lines = clicks.train.read_text().splitlines(keepends=True) * 2  # more than one batch
    Path("forward.tsv").write_text("".join(lines))
    Path("backward.tsv").write_text("".join(reversed(lines)))
    forward = np.loadtxt(cli("predict", run, "--data", "forward.tsv").stdout.splitlines())
    backward = cli("predict", run, "--data", "backward.tsv", "--json").json["predictions"]
    assert len(set(forward)) > 2900
    np.testing.assert_allclose(forward, backward[::-1], atol=1e-6)


def test_a_regression_scores_a_file_without_labels_and_keeps_its_keys(cli):
    x = np.random.default_rng(0).uniform(0, 10, (2000, 2))
    write_csv("houses.csv", ["a", "b", "price"], np.c_[x, 3 * x[:, 0] - x[:, 1] + 5])
    options = ["--model", "linear", "--optimizer", "sgd", "--learning-rate", 0.1, "--epochs", 20]
    cli("train", "--data", "houses.csv", "--label", "price", *options, "--out", "run")
    write_csv("new.csv", ["b", "key", "a"], [[1, "007", 2], [4, 'tab\tand "quote"', 8]])
    output = cli("predict", "run", "--data", "new.csv", "--keep", "key").stdout
    keys, prices = zip(*csv.reader(output.splitlines(), delimiter="\t"), strict=True)
    assert keys == ("007", 'tab\tand "quote"')
    assert list(map(float, prices)) == pytest.approx([10, 25], abs=0.01)
    as_json = cli("predict", "run", "--data", "new.csv", "--keep", "key", "--json").json
    assert as_json == {"predictions": list(map(float, prices)), "kept": {"key": list(keys)}}


def test_numbers_are_spelt_as_python_spells_their_shortest_digits():
    any_bits = np.random.default_rng(0).integers(2**32, size=300_000, dtype=np.uint32)
    edges = np.float32([*10.0 ** np.arange(-45, 39), *2.0 ** np.arange(-149, 128), 0, np.inf])
    near = [np.nextafter(edges, np.float32(towards)) for towards in (0, np.inf)]
    matrix = np.concatenate([any_bits.view(np.float32), edges, -edges, *near]).reshape(-1, 2)

    expected = [f"{float(a)!r}; {float(b)!r}" for a, b in matrix.astype(str)]
    assert _core.decimal_rows(matrix, "; ") == expected


@pytest.mark.parametrize("probabilities", [[], ["--probabilities"]])
def test_output_is_what_the_csv_and_json_modules_write(cli, probabilities):
    words = ["plain", 'a "b"', "a\tb", "a\nb", "nan inf 東京"]
    rows = [(words[i % 5], f"k{i}" if i % 7 else "", words[i % 3]) for i in range(5000)]
    write_csv("odd.csv", ["word", "key", "label"], rows)
    cli("train", "--data", "odd.csv", "--categorical", "word", "key", "--out", "run")
    schema = cleave.Schema.from_json(Path("run/schema.json").read_text())
    (feed,) = schema.dataset("odd.csv", batch_size=len(rows), labelled=False)
    values = cleave.Predictor("run/checkpoint", "prediction").predict(feed)["prediction"]
    numbers = values.astype(str).astype(float).tolist()
    names = [schema.classes[index] for index in values.argmax(axis=1)]
    kept = {"word": [row[0] for row in rows], "key": [row[1] for row in rows]}
    lines = io.StringIO()
    csv.writer(lines, delimiter="\t", lineterminator="\n").writerows(
        [*row[:2], *(each if probabilities else [name])]
        for row, each, name in zip(rows, numbers, names, strict=True)
    )
    whole = {"predictions": numbers if probabilities else names, "kept": kept}

    call = ["predict", "run", "--data", "odd.csv", "--keep", "word", "key", *probabilities]
    assert cli(*call).stdout.splitlines(True) == lines.getvalue().splitlines(True)
    assert cli(*call, "--json").stdout.split(" ") == (json.dumps(whole) + "\n").split(" ")


def test_retrieval_learns_from_pairs_with_no_label(cli):
    write_csv("pairs.csv", ["user", "item"], [[i % 20, i % 20 + 100] for i in range(4000)])
    cli("train", "--data", "pairs.csv", "--model", "two_tower", "--epochs", 3, "--out", "run")
    write_csv("new.csv", ["user", "item"], [[7, item] for item in range(100, 120)])
    assert np.loadtxt(cli("predict", "run", "--data", "new.csv").stdout.splitlines()).argmax() == 7


def test_classes_are_predicted_by_name(cli):
    animals = {"bark": "dog", "mew": "cat", "moo": "cow"}
    write_csv("farm.csv", ["sound", "animal"], list(animals.items()) * 300)
    cli("train", "--data", "farm.csv", "--label", "animal", "--epochs", 10, "--out", "run")
    write_csv("new.csv", ["sound"], [["moo"], ["bark"], ["mew"]])
    assert cli("predict", "run", "--data", "new.csv").stdout == "cow\ndog\ncat\n"
    table = cli("predict", "run", "--data", "new.csv", "--probabilities").stdout
    probabilities = np.loadtxt(table.splitlines())
    assert probabilities.argmax(axis=1).tolist() == [1, 2, 0]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)


def test_predict_says_which_class_a_probability_is_of(cli):
    write_csv("ads.csv", ["ad", "event"], [["good", "click"], ["bad", "no_click"]] * 300)
    cli("train", "--data", "ads.csv", "--label", "event", "--epochs", 10, "--out", "run")
    result = cli("predict", "run", "--data", "ads.csv", "--json")
    assert result.stderr == "the probability that event is click\n"
    assert result.json["predictions"][:2] == pytest.approx([1, 0], abs=0.1)


def test_predictions_of_many_batches_keep_their_order_up_to_a_bad_line(cli, run, clicks):
    Path("long.tsv").write_text(clicks.test.read_text() * 50)
    Path("bad.tsv").write_text(clicks.test.read_text() * 50 + "not a line\n")
    once = np.loadtxt(cli("predict", run, "--data", clicks.test).stdout.splitlines())
    whole = cli("predict", run, "--data", "long.tsv").stdout
    np.testing.assert_allclose(np.loadtxt(whole.splitlines()), np.tile(once, 50), atol=1e-6)
    cut = cli("predict", run, "--data", "bad.tsv", status=1).stdout
    assert cut
    assert whole.startswith(cut)


def test_predict_skips_bad_lines_only_where_keys_show_it(cli, run, clicks):
    first, _, third, *_ = clicks.test.read_text().splitlines(keepends=True)
    Path("good.tsv").write_text(first * 3 + third)
    Path("bad.tsv").write_text(first * 3 + "1\t2\t3\n" + third)
    call = ["predict", run, "--data", "bad.tsv"]
    assert "--skip-bad-lines" in cli(*call, status=1).stderr
    assert "needs --keep" in cli(*call, "--skip-bad-lines", status=2).stderr
    result = cli(*call, "--skip-bad-lines", "--keep", "C1")
    assert result.stdout == cli("predict", run, "--data", "good.tsv", "--keep", "C1").stdout
    assert result.stderr == "bad lines skipped: 1\n"
    Path("bad.tsv").write_text(first * 10_000 + "1\t2\t3\n" * 9000 + third)  # whole batches are bad
    lines = cli(*call, "--skip-bad-lines", "--keep", "C1").stdout.splitlines()
    assert (len(lines), lines[-2:]) == (10_001, result.stdout.splitlines()[-2:])


@pytest.mark.parametrize("name", ["model.cleave", "checkpoint/manifest.json"])
def test_an_export_overwrites_no_part_of_its_run(cli, run, name):
    path = Path(shutil.copytree(run, "copy"), name)
    assert "part of the run" in cli("export", "copy", path, status=2).stderr
    assert path.read_bytes() == (run / name).read_bytes()
    cli("export", "copy", "copy/model.onnx")


def test_predict_ends_quietly_when_its_reader_leaves(run, clicks):
    command = [*CLEAVE, "predict", run, "--data", *[clicks.train, clicks.next_day, clicks.test]]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 1


@pytest.mark.parametrize("name", ["job.json", "schema.json", "model.cleave", "checkpoint"])
@pytest.mark.parametrize("damage", ["remove", "garble"])
def test_a_damaged_run_is_named(cli, run, clicks, name, damage):
    path = Path(shutil.copytree(run, "copy"), name)
    path = path / "manifest.json" if path.is_dir() else path
    path.unlink() if damage == "remove" else path.write_bytes(b"\xff[")
    assert "copy" in cli("predict", "copy", "--data", clicks.test, status=1).stderr


def test_a_run_of_a_later_version_is_refused(cli, run):
    path = Path(shutil.copytree(run, "copy"), "job.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    assert "later version" in cli("export", "copy", "model.onnx", status=1).stderr


def test_an_exported_model_gives_what_predict_gives(cli, run, clicks):
    assert cli("export", run, "model.onnx", "--json").json == {"files": ["model.onnx"]}
    session = onnxruntime.InferenceSession("model.onnx")
    schema = cleave.Schema.from_json((run / "schema.json").read_text())
    (feed,) = schema.dataset(clicks.test, batch_size=1000)
    (exported,) = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    predicted = cli("predict", run, "--data", clicks.test, "--json").json["predictions"]
    np.testing.assert_allclose(exported.ravel(), predicted, atol=1e-5)


def test_a_table_that_is_too_large_is_exported_beside_the_model(cli, run):
    files = cli("export", run, "model.onnx", "--max-table-bytes", "1K").stdout.split()
    assert {"model.onnx", "model.ids.onnx", "model.emb.parquet"} <= set(files)
    rows = pyarrow.parquet.read_table("model.emb.parquet").to_pydict()
    checkpoint = cleave.Checkpoint(run / "checkpoint")
    assert sorted(rows["id"]) == sorted(checkpoint.ids("emb"))
    np.testing.assert_array_equal(rows["row"], checkpoint.read("emb", rows["id"]))


@pytest.mark.parametrize("model", sorted(set(cleave.models.MODELS) - {"esmm"}))  # of two labels
def test_every_model_trains_and_predicts(cli, model):
    rows = [[f"u{i % 7}", f"m{i % 5}", f"m{i % 3}|m4", "ny"[i % 5 == 0]] for i in range(60)]
    write_csv("views.csv", ["user", "item", "seen", "bought"], rows)
    roles = ["--ignore", "seen"] if model == "mf" else ["--shared", "item,seen"]
    options = ["--label", "bought", *roles, "--batch-size", 10, "--out", "run"]
    cli("train", "--model", model, "--data", "views.csv", *options)
    write_csv("new.csv", ["user", "item", "seen"], [row[:3] for row in rows[:5]])
    predictions = cli("predict", "run", "--data", "new.csv", "--json").json["predictions"]
    assert len(set(predictions)) == 5
    assert np.isfinite(predictions).all()


def test_transpile_prints_the_plan(cli, run):
    call = ["transpile", run / "model.cleave", "--trainers", 2, "--pservers", 3, "--mode", "async"]
    program = cleave.Program.load(run / "model.cleave")
    plan = cleave.transpile(program, trainers=2, pservers=3, mode="async")
    expected = {f"trainer {i}": str(plan.trainer_program(i)) for i in range(2)}
    expected |= {f"pserver {i}": str(plan.pserver_program(i)) for i in range(3)}
    programs = cli(*call, "--json").json["programs"]
    assert {each["name"]: each["text"] for each in programs} == expected
    text = cli(*call, "--dump-passes").stdout
    assert text.startswith("# after ")
    assert all(f"# {name}\n{program.rstrip()}" in text for name, program in expected.items())
    assert cli(*call, "--explain").stdout.strip() == plan.explain(batch_size=1024).strip()
    assert cli(*call, "--dot").stdout.strip() == plan.dot().strip()
