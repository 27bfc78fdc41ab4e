"""Jobs on a Ray cluster of two hosts, which the test starts."""

import contextlib
import json
import os
import re
import secrets
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import cleave
from support import dawdling, one_script
from support.hosts import TwoHosts

pytestmark = [pytest.mark.peers, pytest.mark.timeout(300)]

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
DRIVER = """
import itertools, json, os, signal, sys, time, ray, cleave, cleave.ray
from support import dawdling, one_script
ray.init(address="10.0.0.1:6379", _node_ip_address="10.0.0.1")
folder = sys.argv[1]

def failing(how):
    with cleave.Trainer(one_script.model()) as trainer:
        if trainer.rank == 1:
            os.kill(os.getpid(), 9) if how == "killed" else 1 / 0
        trainer.step(one_script.samples())

def coming_late():
    if os.path.exists(f"{{folder}}/steps-{{os.environ['CLEAVE_RANK']}}"):
        time.sleep(600)
    return dawdling.train(folder)

def local_rank():
    import cleave.torch
    return ray.util.get_node_ip_address(), cleave.torch.local_rank()

def threads():
    with cleave.Trainer(one_script.model()) as trainer:
        return trainer.threads

def interrupting(driver):
    def batches():
        yield from [one_script.samples()] * 3
        for _ in range(2 if trainer.rank == 0 else 0):
            os.kill(driver, signal.SIGTERM)
            time.sleep(2.5)  # as a long save would take
        yield from itertools.repeat(one_script.samples())

    with cleave.Trainer(one_script.model(), checkpoint_dir=folder) as trainer:
        trainer.train(batches(), on_event=lambda event: note_step(trainer), report_seconds=0)

def note_step(trainer):
    with open(f"{{folder}}-steps-{{trainer.rank}}", "a") as file:
        print(trainer.steps, file=file)

try:
    result = cleave.ray.run({call})
except cleave.Error as error:
    result = str(error)
except SystemExit as exit:
    result = "stopped" if exit.code else "succeeded"
while ray.available_resources().get("CPU") != 6:  # whatever happened, all is given back
    time.sleep(0.1)
print("result", json.dumps(result))
"""


@pytest.fixture(scope="module")
def run_on_ray(tmp_path_factory):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray") as folder, contextlib.ExitStack() as stack:
        hosts = TwoHosts(stack, tmp_path_factory.mktemp("hosts"))
        env = {"PYTHONPATH": str(Path(__file__).parents[1]), "RAY_TMPDIR": folder}
        env |= {"RAY_DEDUP_LOGS": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        # The hosts share a token for Ray, and none for Cleave.
        env |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "CLEAVE_TOKEN": "",
        }
        size = ["--num-cpus=3", "--object-store-memory=100000000", "--block"]
        places = [["--head", "--include-dashboard=false"], ["--address=10.0.0.1:6379"]]
        for host, place in enumerate(places):
            own = f"--node-ip-address={hosts.ADDRESSES[host]}"
            config = {"XDG_CONFIG_HOME": f"{folder}/{host}"}
            node = hosts.start(host, RAY, "start", *place, own, *size, env=env | config)
            node.running_until(lambda node=node: "Ray runtime started" in node.stdout + node.stderr)

        def run(call, folder, meanwhile=lambda job: None, **variables):
            text = DRIVER.format(call=call)
            job = hosts.start(0, [sys.executable], "-c", text, folder, env=env | variables)
            meanwhile(job)
            job.finish()
            return json.loads(job.stdout.rpartition("result ")[2].splitlines()[0]), job.stderr

        yield run


@pytest.mark.parametrize(("placement", "pservers"), [("pservers=2", 2), ("colocate=True", 4)])
def test_a_function_trains_on_both_hosts(run_on_ray, tmp_path, placement, pservers):
    ranks, stderr = run_on_ray(f"one_script.train, folder, trainers=4, {placement}", tmp_path)
    assert ranks == [0, 1, 2, 3]
    one_script.assert_equals_local(tmp_path, trainers=4, pservers=pservers)
    assert "(10.0.0.1:" in stderr and "(10.0.0.2:" in stderr


def test_local_ranks_count_within_each_host(run_on_ray, tmp_path):
    places, _ = run_on_ray("local_rank, trainers=4, colocate=True", tmp_path)
    for address in TwoHosts.ADDRESSES:
        ranks = [rank for host, rank in places if host == address]
        assert ranks == list(range(len(ranks))) != []


def test_a_job_whose_driver_is_stopped_saves_first(run_on_ray, tmp_path):
    ended, _ = run_on_ray("interrupting, os.getpid(), trainers=2", tmp_path / "saved")
    assert ended == "stopped"
    last_step = int((tmp_path / "saved-steps-0").read_text().split()[-1])
    assert cleave.Checkpoint(tmp_path / "saved").step >= last_step >= 3


@pytest.mark.parametrize(
    ("how", "cause"),
    [("raising", "ZeroDivisionError: division by zero"), ("killed", "its actor died")],
)
def test_the_trainer_that_failed_first_is_named(run_on_ray, tmp_path, how, cause):
    error, _ = run_on_ray(f"failing, {how!r}, trainers=2", tmp_path)
    assert error == f"trainer 1 failed: {cause}"


def test_a_job_that_does_not_fit_says_so_and_gives_up(run_on_ray, tmp_path):
    limits = {"CLEAVE_STALL_SECONDS": "0.5", "CLEAVE_TIMEOUT_SECONDS": "1.2"}
    error, stderr = run_on_ray("print, trainers=6", tmp_path, **limits)
    assert "the driver has waited" in stderr
    assert "gave up" in error and "room for 7 actors" in error


@pytest.mark.parametrize(
    ("call", "outcome"),
    [
        ("sys.exit, 0", [None]),
        ("sys.exit, 3", "trainer 0 failed: it called sys.exit(3)"),
        ("print, memory_limit='1G'", "memory_limit must be a whole number of bytes, not '1G'"),
        ("print, trainer_resources=2", "resources must be a dict such as {'CPU': 4}, not 2"),
    ],
)
def test_an_exit_or_a_wrong_argument(run_on_ray, tmp_path, call, outcome):
    assert run_on_ray(call, tmp_path)[0] == outcome


def test_a_trainer_computes_on_the_cpus_of_its_bundle(run_on_ray, tmp_path):
    assert run_on_ray("threads, trainers=1, trainer_resources={'CPU': 3}", tmp_path)[0] == [3]


@pytest.mark.parametrize(
    ("copies", "victims"),
    [
        (2, {"pserver 0": signal.SIGKILL, "trainer 0": signal.SIGKILL}),
        (2, {"pserver 0": signal.SIGTERM, "trainer 0": signal.SIGKILL}),
        (1, {"trainer 0": signal.SIGTERM}),
    ],
)
def test_an_actor_that_dies_is_replaced(run_on_ray, tmp_path, copies, victims):
    def end(job, name, number):
        # Ray puts the actor's name and process in front of its lines.
        pid = job.running_until(lambda: re.search(rf"\({name} pid=(\d+)", job.stderr))[1]
        os.kill(int(pid), number)
        job.running_until(lambda: re.search(f"{name} failed: .* takes its place", job.stderr))
        dawdling.await_steps(job, tmp_path)

    def disturb(job):
        dawdling.await_steps(job, tmp_path)
        for name, number in victims.items():
            end(job, name, number)
        dawdling.let_go(tmp_path)

    dawdling.hold(tmp_path)
    call = f"dawdling.train, folder, trainers=2, pservers=2, copies={copies}"
    failovers, _ = run_on_ray(call, tmp_path, disturb)
    assert None not in failovers
    assert any(failovers) == (signal.SIGKILL in victims.values())  # a drain is none
    dawdling.assert_undisturbed(tmp_path)


def test_a_job_that_ends_without_trainer_0_raises(run_on_ray, tmp_path):
    def disturb(job):
        dawdling.await_steps(job, tmp_path)
        pid = job.running_until(lambda: re.search(r"\(trainer 0 pid=(\d+)", job.stderr))[1]
        os.kill(int(pid), signal.SIGKILL)
        dawdling.let_go(tmp_path)

    dawdling.hold(tmp_path)
    error, log = run_on_ray("coming_late, trainers=2, pservers=2", tmp_path, disturb)
    assert error.startswith("trainer 0 did not reach the end of its script"), log
    dawdling.assert_undisturbed(tmp_path)
