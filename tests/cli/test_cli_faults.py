"""Real processes of `cleave train`, killed at random or cut off from one another."""

import contextlib
import os
import random
import signal
import time

import pytest

from support.command import Command, cleave_command
from support.runs import SMALL, assert_same_bits, records, wait_for_training

EPOCHS = 6
SAVE_EVERY = 10
VICTIMS = ["trainer 0", "pserver 1", "launcher", "trainer 1", "pserver 0"]


@pytest.fixture(scope="module")
def call(clicks):
    options = ["--epochs", EPOCHS, "--batch-size", 32, "--checkpoint-every", SAVE_EVERY]
    return ["train", *SMALL, "--data", clicks.train, "--test", clicks.test, *options, "--json"]


@pytest.fixture(scope="module")
def undisturbed(call, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    return folder, cleave_command(*call, "--trainers", 2, "--out", folder).json


def saved_step(folder):
    steps = [path.name for path in (folder / "checkpoint").glob("step-*")]
    return max((int(name.split("-")[1]) for name in steps), default=0)


def kill_during(call, folder, victim, step, pause):
    """Returns the job that came to an end, or None if the first had ended before the kill."""
    with Command(*call, "--out", folder) as job:
        roles = job.running_until(lambda: len(roles := job.roles()) == 4 and roles)
        handle = os.pidfd_open(roles.get(victim, job.process.pid))
        job.running_until(lambda: saved_step(folder) >= step)
        time.sleep(pause)
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        os.close(handle)
        if victim != "launcher":
            return job if f"{victim} was killed by signal 9" in job.finish().stderr else None
        if job.process.wait(10) == 0:
            return None
        job.finish(-signal.SIGKILL)
    return cleave_command(*call, "--out", folder)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.large] * (seed >= 3)) for seed in range(50)]
)
def test_a_job_killed_at_random_ends_with_the_same_bits(call, undisturbed, tmp_path, seed):
    expected_folder, expected = undisturbed
    draw = random.Random(seed)
    victim = VICTIMS[seed % len(VICTIMS)]
    # A fifth of the kills fall on the start. The pause spreads all over steps and saves.
    step = max(0, draw.uniform(-0.2, 0.8) * expected["steps"])
    pause = draw.uniform(0, 0.05 if step else 0.5)
    call = [*call, "--trainers", 2, "--pservers", 2, "--restarts", 1]
    for folder in (tmp_path / name for name in "abc"):  # on a busy machine a kill can be late
        if job := kill_during(call, folder, victim, step, pause):
            break
    assert job, f"no kill of {victim} was reported"
    assert_same_bits(expected_folder, folder)
    if not job.json["lost_trainers"]:  # a trainer is replaced, with no way back
        # The save that had begun may be lost, but not the one before it.
        assert (job.json["resumed_at_step"] or 0) >= step - SAVE_EVERY
    assert job.json["samples"] == EPOCHS * 3000
    assert job.json["test_loss"] == expected["test_loss"]
    steps = [record["step"] for record in records(folder)]
    assert steps == sorted(steps)


def start_job(hosts, call, folder, dead_seconds):
    """Starts a pserver and a trainer on each host. Returns the trainers, then the pservers."""
    pservers = [f"{address}:7001" for address in hosts.ADDRESSES]
    shared = {"CLEAVE_PSERVERS": ",".join(pservers), "CLEAVE_TRAINERS": "2"}
    shared["CLEAVE_DEAD_SECONDS"] = str(dead_seconds)

    def start(host, *arguments):
        env = shared | {"CLEAVE_RANK": str(host)}
        return hosts.stack.enter_context(Command(*arguments, env=env, prefix=hosts.prefix(host)))

    return [start(host, *call, "--out", folder) for host in range(2)] + [
        start(host, "pserver", "--listen", pservers[host]) for host in range(2)
    ]


def test_a_link_that_is_cut_and_mended_changes_no_bit(hosts, call, undisturbed, tmp_path):
    processes = start_job(hosts, call, tmp_path, dead_seconds=30)
    processes[0].running_until(lambda: saved_step(tmp_path))
    hosts.set_link("down")
    time.sleep(3)
    assert saved_step(tmp_path) < undisturbed[1]["steps"]
    hosts.set_link("up")
    for process in processes:
        process.finish()
    assert_same_bits(undisturbed[0], tmp_path)


def test_a_link_that_stays_cut_fails_both_sides_cleanly(hosts, call, tmp_path):
    processes = start_job(hosts, [*call, "--epochs", 100_000], tmp_path, dead_seconds=3)
    wait_for_training(processes[0], tmp_path)
    hosts.set_link("down")
    for process in processes:
        process.finish(1, seconds=30)
    for host in range(2):
        other_side = (f"trainer {1 - host}", f"pserver {1 - host}")
        assert any(name in processes[host].stderr.splitlines()[-1] for name in other_side)
