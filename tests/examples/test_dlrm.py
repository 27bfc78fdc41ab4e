import difflib
import runpy
from pathlib import Path

import pytest

from support.jobs import ProcessJob

FOLDER = Path(__file__).resolve().parents[2] / "examples/dlrm"


def test_at_most_five_lines_differ():
    original, distributed = (
        (FOLDER / name).read_text().splitlines() for name in ("original.py", "distributed.py")
    )
    changes = difflib.SequenceMatcher(a=original, b=distributed).get_opcodes()
    assert 0 < sum(max(i2 - i1, j2 - j1) for op, i1, i2, j1, j2 in changes if op != "equal") <= 5


def weights_after(script, steps):
    import torch

    model = runpy.run_path(FOLDER / script)["train"](steps)
    weights = dict(model.state_dict())
    for number, table in enumerate(model.tables):
        if hasattr(table, "read"):
            weights[f"tables.{number}.weight"] = table.read(torch.arange(table.num_embeddings))
    return weights


@pytest.mark.peers
def test_two_workers_match_the_original_after_twenty_steps(tmp_path):
    import torch

    with ProcessJob(tmp_path) as job:
        job.all_pservers()
        workers = [job.trainer(rank, weights_after, "distributed.py", 20) for rank in range(2)]
        early, expected = (weights_after("original.py", steps) for steps in (1, 20))
        for worker in workers:
            torch.testing.assert_close(worker.succeeds(), expected, rtol=0, atol=1e-6)
    for name, value in expected.items():
        assert (value - early[name]).abs().max() > 2e-5, f"{name} hardly moved"
