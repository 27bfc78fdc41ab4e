import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.command import CLEAVE, Command, cleave_command
from support.runs import assert_same_bits

# w ends at -0.2 only if both trainers' samples met in one step.
JOINT_STEP = """
import numpy as np, cleave
from cleave import nn, optim
with cleave.Program() as program:
    w = cleave.parameter("w", [1], init=0.0)
    optim.SGD(0.1).minimize(nn.mean(w * cleave.input("x", [None, 1])))
with cleave.Trainer(program) as trainer:
    trainer.step({"x": np.float32([[[1], [1], [1]], [[5]]][trainer.rank])})
    print(f"{trainer.rank} of {trainer.world_size}: {trainer.read('w')[0]:.4f}")
"""

# Given "killed", trainer 1, with its pserver, dies at step 12 of its first try.
RESUMING = """
import os, sys, numpy as np, cleave
from cleave import nn, optim
with cleave.Program() as program:
    rows = nn.lookup(cleave.table("emb", dim=2), cleave.input("ids", [None], "int64"))
    optim.Adam(0.1).minimize(nn.mean(nn.square(nn.linear(rows, 1) - 1)))
data = cleave.dataset({"ids": np.arange(160) % 50}, batch_size=4, shuffle=True)
folder = f"{sys.argv[1]}/checkpoint"
with cleave.Trainer(program, checkpoint_dir=folder, checkpoint_every=5) as trainer:
    print("from step", trainer.steps)
    doomed = (sys.argv[1], trainer.rank, trainer.steps) == ("killed", 1, 0)
    die = lambda event: doomed and event.step >= 12 and os.kill(os.getpid(), 9)
    trainer.train(data, on_event=die, report_seconds=0)
"""

# It leaves a child of its own, and never joins the job.
SLEEPER = """
import os, subprocess, sys, time
subprocess.Popen(["sleep", "600"])
print("ready")
time.sleep(600)
"""


def script(text):
    return ["--", sys.executable, "-c", text]


def start_sleepers(*options):
    return Command("launch", "--trainers", 2, *options, *script(SLEEPER))


def wait_for_sleepers(job):
    job.running_until(lambda: job.stdout.count("ready") == 2)


@pytest.mark.parametrize("placement", [["--pservers", 2], ["--colocate"]], ids=str)
def test_trainers_share_one_model(placement):
    job = cleave_command("launch", "--trainers", 2, *placement, *script(JOINT_STEP))
    assert sorted(job.stdout.splitlines()) == [
        "[trainer 0] 0 of 2: -0.2000",
        "[trainer 1] 1 of 2: -0.2000",
    ]


def test_the_trainer_that_failed_first_is_named_with_its_cause():
    failing = JOINT_STEP.replace("    trainer.step", "    1 / (1 - trainer.rank)\n    trainer.step")
    job = cleave_command("launch", "--trainers", 2, *script(failing), status=1)
    assert job.stderr.splitlines()[-1] == (
        "cleave launch: trainer 1 exited with status 1: ZeroDivisionError: division by zero"
    )


@pytest.mark.parametrize(("restarts", "status"), [(1, 1), (2, 0)])
def test_restarts_are_counted(tmp_path, restarts, status):
    twice_killed = "echo >>tries; [ $(wc -l <tries) = 3 ] || kill -9 $$"
    arguments = ["launch", "--restarts", restarts, "--colocate", "--", "sh", "-c", twice_killed]
    job = cleave_command(*arguments, status=status, cwd=tmp_path)
    assert (tmp_path / "tries").read_text() == "\n" * (restarts + 1)
    assert job.stderr.count("trainer 0 was killed by signal 9") == 2


def test_a_restarted_script_ends_with_the_same_bits(tmp_path):
    for name, restarts in (("whole", 0), ("killed", 1)):
        arguments = ["--trainers", 2, "--colocate", "--restarts", restarts, *script(RESUMING), name]
        job = cleave_command("launch", *arguments, cwd=tmp_path)
    assert re.findall(r"\[trainer 0\] from step (\d+)", job.stdout) == ["0", "10"]
    assert_same_bits(tmp_path / "whole", tmp_path / "killed")


def test_an_async_job_does_not_wait_for_a_suspended_trainer_to_exit():
    suspending = """
import os, signal, cleave
with cleave.Program() as program:
    cleave.optim.SGD(1).minimize(cleave.nn.sum(cleave.parameter("w", [1])))
with cleave.Trainer(program, "async") as trainer:
    trainer.step({})
    if trainer.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
"""
    options = ["--trainers", 2, "--keep-going", *script(suspending)]
    job = cleave_command("launch", *options, env={"CLEAVE_DEAD_SECONDS": "3"}, status=1)
    assert "trainer 1 is still suspended" in job.stderr
    assert "none could take over trainer 1's batches" in job.stderr


def test_keep_going_lets_the_others_finish():
    one_killed = '[ $CLEAVE_RANK = 0 ] && kill -9 $$; sleep 0.5; echo "$CLEAVE_RANK done"'
    options = ["--trainers", 2, "--keep-going"]
    job = cleave_command("launch", *options, "--", "sh", "-c", one_killed)
    assert job.stdout == "[trainer 1] 1 done\n"
    assert "trainer 0 was killed by signal 9" in job.stderr
    cleave_command("launch", *options, "--", "sh", "-c", "kill -9 $$", status=1)
    refused = cleave_command("launch", *options, "--colocate", "--", "true", status=2)
    assert "takes its pserver along" in refused.stderr


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGHUP, 1), (signal.SIGKILL, -9)],
)
def test_no_process_outlives_the_launcher(number, status):
    with start_sleepers("--pservers", 2) as job:
        wait_for_sleepers(job)
        assert len(job.pids()) >= 7
        job.process.send_signal(number)
        job.finish(status, seconds=10)


def test_a_killed_pserver_ends_the_job():
    with start_sleepers("--pservers", 2) as job:
        wait_for_sleepers(job)
        os.kill(job.roles()["pserver 1"], signal.SIGKILL)
        job.finish(1, seconds=20)
    assert job.stderr.endswith("cleave launch: pserver 1 was killed by signal 9 (Killed)\n")


def test_the_token_is_on_no_command_line_and_in_no_log():
    token = os.environ["CLEAVE_TOKEN"]
    with start_sleepers("--pservers", 2) as job:
        wait_for_sleepers(job)
        lines = [Path(f"/proc/{pid}/cmdline").read_text() for pid in job.pids()]
        job.process.terminate()
        job.finish(1)
    assert sum("pserver" in line.split("\0") for line in lines) == 2
    assert token not in "".join([*lines, job.stdout, job.stderr])


def test_status_reaches_a_launched_job_through_the_users_token_file(tmp_path, monkeypatch):
    monkeypatch.delenv("CLEAVE_TOKEN")
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    waiting = JOINT_STEP + "    import time; time.sleep(600)\n"
    with Command("launch", "--trainers", 2, *script(waiting)) as job:
        job.running_until(lambda: job.stdout.count("of 2") == 2)
        address = re.search(r"starting the job at (\S+)", job.stderr)[1]
        assert "trainer 1" in cleave_command("status", address, "--json").json["status"]
        stranger = cleave_command("status", address, env={"CLEAVE_TOKEN": "wrong"}, status=1)
        assert "token" in stranger.stderr


def test_arguments_reach_the_trainer_as_they_are():
    words = ["--trainers", "a b", "$HOME;`x`", "--"]
    job = cleave_command("launch", "--colocate", *script("import sys; print(sys.argv[1:])"), *words)
    assert job.stdout == f"[trainer 0] {words}\n"


def test_a_slow_reader_loses_no_line():
    command = [*CLEAVE, "launch", "--colocate", "--", "seq", "8000"]  # more than a pipe holds
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        first = process.stdout.readline()
        time.sleep(3)
        lines = [first, *process.stdout]
    assert lines == [f"[trainer 0] {number}\n" for number in range(1, 8001)]


def test_a_missing_program_is_named():
    job = cleave_command("launch", "--", "./no-such-program", status=1)
    assert "cannot run './no-such-program' as trainer 0" in job.stderr
