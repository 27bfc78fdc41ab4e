"""Runs the README's examples and the demo as they are written."""

import ast
import json
import re

import pytest
from pages import blocks

import cleave


def test_the_examples_run(shell, tmp_path):
    logs = tmp_path / "build/demo"
    logs.mkdir(parents=True)
    cleave.write_click_logs(logs / "train.tsv", rows=3000, seed=0)
    cleave.write_click_logs(logs / "test.tsv", rows=1000, seed=2)
    (script,) = blocks("README.md", "python")
    (tmp_path / "train.py").write_text(script)
    from_files, own_model = blocks("README.md", "sh")

    assert "test AUC 0." in shell(from_files)
    assert len((tmp_path / "build/predictions.txt").read_text().split()) == 1000
    assert (tmp_path / "build/model.onnx").exists()
    alone, first, second = map(ast.literal_eval, re.findall(r"\{.*\}", shell(own_model)))
    assert first == second
    assert max(alone["loss"], first["loss"]) < 0.65  # a model that knows nothing has ln 2


@pytest.mark.large
@pytest.mark.timeout(600)
def test_the_demo_comes_near_the_best_auc_and_passes_arguments_on(shell):
    reached, best = map(float, re.findall(r"AUC[^\d]*(0\.\d+)", shell("scripts/demo")))
    assert best - 0.03 < reached < best
    result = json.loads(shell("scripts/demo --mode async --colocate --test-fraction 0.5 --json"))
    assert result["samples"] == pytest.approx(250_000, rel=0.01)
