"""Runs the README's examples and the demo as they are written."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import CLEAVE

ROOT = Path(__file__).resolve().parents[2]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)


@pytest.fixture
def shell(tmp_path):
    """Runs lines in a checkout that is set up already, with this Python as its .venv."""
    programs = {".venv/bin/python": [sys.executable], ".venv/bin/cleave": CLEAVE}
    for name, command in (programs | {"scripts/setup": ["true"]}).items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        path.chmod(0o755)
    shutil.copy(ROOT / "scripts/demo", tmp_path / "scripts")
    env = os.environ | {"PATH": f"{tmp_path}/.venv/bin:{os.environ['PATH']}"}

    def run(lines):
        done = subprocess.run(
            ["sh", "-ec", lines], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_examples_run(shell, clicks, tmp_path):
    logs = tmp_path / "build/demo"
    logs.mkdir(parents=True)
    for path in (clicks.train, clicks.test):
        shutil.copy(path, logs)
    (script,) = blocks("python")
    (tmp_path / "train.py").write_text(script)
    from_files, own_model = blocks("sh")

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
