"""OpenSSL frees its state at exit, which crashes a thread that still uses it or ends meanwhile."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import one_script
from support.command import Command
from support.jobs import free_addresses


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("raise ValueError", 1)])
def test_no_thread_of_a_job_with_tls_is_left_at_exit(tmp_path, ending, status):
    library, source = tmp_path / "last_threads.so", Path(__file__).with_name("last_threads.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    # hashlib starts OpenSSL, with its exit handler, before Cleave can.
    script = f"import hashlib, one_script; hashlib.sha256(); one_script.train('.')\n{ending}"
    env = {
        "CLEAVE_RENDEZVOUS": free_addresses(1)[0],
        "CLEAVE_TRAINERS": "2",
        "CLEAVE_COLOCATE": "1",
        "CLEAVE_ENCRYPT": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(one_script.__file__).parent),
        "LD_PRELOAD": str(library),
    }
    with ExitStack() as stack:
        trainers = [
            stack.enter_context(
                Command(
                    program=[sys.executable, "-c", script],
                    env=env | {"CLEAVE_RANK": str(rank)},
                    cwd=tmp_path,
                )
            )
            for rank in range(2)
        ]
        for trainer in trainers:
            main, *others = trainer.finish(status).stdout.split()
            assert main not in others  # Cleave's threads have its name, and gRPC's idle ones not


def test_a_daemon_thread_that_still_trains_does_not_abort_the_exit():
    script = """
import threading, time
import numpy as np
import cleave
with cleave.Program() as program:
    y = cleave.nn.linear(cleave.input("x", [None, 64]), 64)
    cleave.optim.SGD(0.01).minimize(cleave.nn.mean(y))
trainer, feed = cleave.Trainer(program), {"x": np.ones((2000, 64), np.float32)}
def train():
    while True:
        trainer.step(feed)
threading.Thread(target=train, daemon=True).start()
while trainer.steps < 3:
    time.sleep(0.01)
"""
    for _ in range(3):
        subprocess.run([sys.executable, "-c", script], timeout=60, check=True)
