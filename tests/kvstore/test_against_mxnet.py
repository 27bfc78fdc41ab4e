"""The same calls on MXNet 1.9, which lives in an environment of its own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.jobs import free_addresses

pytestmark = [pytest.mark.peers, pytest.mark.timeout(600)]

ROOT = Path(__file__).resolve().parents[2]
SEQUENCE = Path(__file__).with_name("call_sequence.py")


@pytest.fixture(scope="module")
def mxnet_python():
    if sys.version_info >= (3, 12):
        pytest.skip("MXNet 1.9 needs a NumPy that has no wheels for Python 3.12 and later")
    python = ROOT / "build/peers/mxnet/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    requirements = ROOT / "benchmarks/environments/mxnet.txt"
    subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements], check=True)
    return python


def run_mxnet(python, arguments, workers):
    host, port = free_addresses(1)[0].split(":")
    job = {"DMLC_PS_ROOT_URI": host, "DMLC_PS_ROOT_PORT": port, "DMLC_NODE_HOST": host}
    job |= {"DMLC_NUM_WORKER": "2", "DMLC_NUM_SERVER": "2", "OMP_NUM_THREADS": "1"}
    roles = ["worker"] * workers + (["server", "server", "scheduler"] if workers > 1 else [])
    with contextlib.ExitStack() as stack:
        processes = []
        for role in roles:
            call = [SEQUENCE, "mxnet", *arguments] if role == "worker" else ["-c", "import mxnet"]
            variables = job | {"DMLC_ROLE": role} if workers > 1 else {}
            processes.append(subprocess.Popen([python, *call], env=os.environ | variables))
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        assert [process.wait(60) for process in processes[:workers]] == [0] * workers


@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [
        *[("local", name) for name in ("none", "sgd", "momentum", "adagrad", "adam")],
        ("dist_sync", "none"),
        ("dist_sync", "sgd"),
        ("dist_sync", "adam"),
        ("dist_async", "momentum"),
    ],
)
def test_every_pull_equals_mxnets(mxnet_python, tmp_path, kind, optimizer):
    workers = 1 if kind == "local" else 2
    arguments = [kind, optimizer, tmp_path]
    run_mxnet(mxnet_python, arguments, workers)
    launch = ["-m", "cleave", "launch", "--trainers", str(workers), "--pservers", "2", "--"]
    ours = [sys.executable, *launch, sys.executable, SEQUENCE, "cleave", *arguments]
    subprocess.run(ours, check=True, timeout=100)
    for rank in range(workers):
        with (
            np.load(tmp_path / f"cleave{rank}.npz") as got,
            np.load(tmp_path / f"mxnet{rank}.npz") as expected,
        ):
            assert len(got) == len(expected) >= 36
            for name in expected:
                np.testing.assert_allclose(got[name], expected[name], 1e-4, 1e-4, err_msg=name)
