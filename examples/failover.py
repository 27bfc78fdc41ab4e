"""Kills processes of a running job, which ends with the bits of an undisturbed one.

python examples/failover.py
"""

import hashlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import cleave
from cleave import nn, optim

IDS = np.arange(10_000)
VICTIMS = {100: "pserver 0", 200: "trainer 0"}  # by step


def train() -> None:
    """What each trainer runs. It has no checkpoint, so there is nothing to roll back to."""
    with cleave.Program(seed=1) as program:
        rows = nn.lookup(cleave.table("emb", dim=16), cleave.input("id", [None], "int64"))
        error = nn.linear(nn.tanh(rows), 1) - cleave.input("label", [None, 1])
        optim.Adam(0.01).minimize(nn.mean(nn.square(error)))
    ids = np.random.default_rng(0).choice(IDS, 600 * 2 * 64)
    data = cleave.dataset({"id": ids, "label": np.float32(ids % 2)[:, None]}, batch_size=64)

    def report(event: cleave.Event) -> None:
        print("step", event.step)
        time.sleep(0.005)  # as a larger model would take

    with cleave.Trainer(program) as trainer:
        trainer.train(data, until_epoch=1, on_event=report, report_seconds=0)
        print("checksum", hashlib.sha256(trainer.read("emb", IDS).tobytes()).hexdigest()[:16])


def find(launcher: int, name: str) -> int:
    """The process id of that child of the launcher."""
    role, number = name.split()
    mark = f"--index\0{number}\0" if role == "pserver" else f"CLEAVE_RANK={number}\0"
    for pid in Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split():
        told = Path("/proc", pid, "cmdline" if role == "pserver" else "environ").read_bytes()
        if mark.encode() in told:
            return int(pid)
    sys.exit(f"{name} is not running")


def run(victims: dict[int, str]) -> str:
    launch = [sys.executable, "-m", "cleave", "launch", "--trainers", "2", "--copies", "2"]
    command = [*launch, "--", sys.executable, __file__, "train"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            *_, kind, value = line.split()
            if kind == "checksum":
                checksum = value
            elif line.startswith("[trainer 1]") and (victim := victims.get(int(value))):
                print(f"step {value}: kill -9 {victim}", flush=True)
                os.kill(find(job.pid, victim), signal.SIGKILL)
    if job.returncode:
        sys.exit("the job has failed")
    return checksum


if __name__ == "__main__":
    if sys.argv[1:] == ["train"]:
        train()
    else:
        undisturbed, disturbed = run({}), run(VICTIMS)
        print(f"checksum of the undisturbed run: {undisturbed}")
        print(f"checksum after {len(VICTIMS)} kills:         {disturbed}")
        sys.exit(undisturbed != disturbed)
