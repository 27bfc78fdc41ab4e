"""Follows the tutorial as it is written."""

import re

import numpy as np
import onnxruntime
import pytest
from pages import blocks

PAGE = "docs/tutorial.md"


def results(output):
    """The steps, loss and AUC of each run of train.py."""
    return np.array(re.findall(r"(\d+) steps, loss (\S+), AUC (\S+)", output), float)


def test_the_tutorial_gives_what_it_says(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for script in blocks(PAGE, "python"):
        (tmp_path / re.match(r"# (\w+\.py)\n", script)[1]).write_text(script)

    ready_made, three_ways, plan, resumed, served = map(shell, blocks(PAGE, "sh"))

    best, reached = map(float, re.findall(r"AUC[^\d]*(0\.\d+)", ready_made))
    assert best - 0.08 < reached < best

    alone, on_threads, as_a_job = results(three_ways)
    assert best - 0.08 < alone[2] < best
    assert on_threads == pytest.approx(alone, abs=1e-3)
    assert as_a_job == pytest.approx(alone, abs=1e-3)

    (excerpt,) = blocks(PAGE, "text")
    assert excerpt in plan

    first, second = results(resumed)
    assert first[0] == 100
    assert second.tolist() == [as_a_job[0] - 100, *as_a_job[1:]]

    model = {}
    exec((tmp_path / "model.py").read_text(), model)
    feed = next(iter(model["batches"]("test.tsv", 3)))
    inputs = {name: feed[name] for name in ("ids", "dense")}
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    printed = np.array(served.strip("[]\n").split(), float)
    assert len(set(printed)) == 3
    np.testing.assert_allclose(printed, exported.ravel(), atol=1e-5)
