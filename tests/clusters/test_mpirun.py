"""Scripts under Open MPI's mpirun, on one host and on two."""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import cleave
from support import one_script
from support.command import CLEAVE, Command, wait_until
from support.runs import SMALL, assert_same_bits

MNIST = Path(__file__).resolve().parents[2] / "examples/mnist"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
SCRIPTS = ["with_cleave.py", pytest.param("with_torch.py", marks=pytest.mark.peers)]
SUM_OF_RANKS = """
import cleave
with cleave.KVStore("dist_sync") as kv:
    print(f"<{kv.rank} of {kv.num_workers}: {kv.allreduce(kv.rank)}>")
"""


def python(*arguments):
    with Command(*arguments, program=[sys.executable]) as command:
        return command.finish()


@pytest.fixture
def on_two_hosts(hosts, tmp_path):
    """Starts mpirun on the first host, with a rank on each. The hosts share no token."""
    remote_shell = hosts.remote_shell(tmp_path)

    def start(*arguments, forward=(), **variables):
        options = ["--host", ",".join(hosts.ADDRESSES), "--mca", "plm_rsh_agent", remote_shell]
        env = {"CLEAVE_TOKEN": "", "XDG_CONFIG_HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
        options += [word for name in ("OMP_NUM_THREADS", *forward) for word in ("-x", name)]
        call = [*options, sys.executable, *arguments]
        command = Command(*call, program=MPIRUN, prefix=hosts.prefix(0), env=env | variables)
        hosts.stack.callback(end_ranks, tmp_path)
        return hosts.stack.enter_context(command)

    return start


def ranks_of(folder):
    """The processes of the job that was started for this folder."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            variables = path.read_text(errors="replace")
            rank = re.search(r"\0OMPI_COMM_WORLD_RANK=(\d+)", "\0" + variables)
            if rank and f"XDG_CONFIG_HOME={folder}" in variables:
                found[int(rank[1])] = int(path.parent.name)
    return found


def end_ranks(folder):
    for pid in ranks_of(folder).values():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_ranks_on_one_host_find_one_another():
    with Command("-n", 3, sys.executable, "-c", SUM_OF_RANKS, program=MPIRUN) as job:
        lines = re.findall("<.*?>", job.finish().stdout)
    assert sorted(lines) == [f"<{rank} of 3: 3>" for rank in range(3)]


@pytest.mark.parametrize(
    ("variables", "forward"),
    [
        ({}, ()),
        ({"CLEAVE_TOKEN": "known only on the first host"}, ()),
        ({"CLEAVE_RENDEZVOUS": "10.0.0.1:7001"}, ()),
        ({"CLEAVE_RENDEZVOUS": "10.0.0.1:7001"}, ["CLEAVE_RENDEZVOUS"]),
    ],
    ids=str,
)
def test_ranks_on_two_hosts_find_one_another(on_two_hosts, variables, forward):
    job = on_two_hosts("-c", SUM_OF_RANKS, forward=forward, **variables).finish()
    assert sorted(re.findall("<.*?>", job.stdout)) == ["<0 of 2: 1>", "<1 of 2: 1>"]
    assert "pserver 1 (10.0.0.2:" in job.stderr


@pytest.mark.parametrize(("placement", "count"), [([], 1), (["--colocate"], 2)], ids=str)
def test_launch_gives_each_rank_on_two_hosts_its_role(on_two_hosts, tmp_path, placement, count):
    launch = [*CLEAVE[1:], "launch", *placement, "--", *one_script.command(tmp_path)]
    on_two_hosts(*launch, CLEAVE_TOKEN="known only on the first host").finish()
    one_script.assert_equals_local(tmp_path, trainers=count, pservers=count)


def test_the_users_own_token_gets_the_status_of_such_a_job(on_two_hosts, hosts):
    own = {"CLEAVE_TOKEN": "known only on the first host"}
    wait = SUM_OF_RANKS + "    import sys, time; sys.stdout.flush(); time.sleep(100)"
    job = on_two_hosts("-c", wait, CLEAVE_RENDEZVOUS="10.0.0.1:7001", **own)
    job.running_until(lambda: job.stdout.count("of 2") == 2)
    status = hosts.start(0, CLEAVE, "status", "10.0.0.1:7001", env=own).finish()
    assert "pserver 1 is at 10.0.0.2:" in status.stdout
    stranger = hosts.start(0, CLEAVE, "status", "10.0.0.1:7001").finish(status=1)
    assert "refused the token" in stranger.stderr


def test_train_shares_the_ranks_among_its_roles(tmp_path):
    cleave.write_click_logs(tmp_path / "logs.tsv", rows=1000)
    train = [*CLEAVE, "train", *SMALL, "--data", tmp_path / "logs.tsv", "--json", "--trainers", 2]
    with Command("-n", 3, *train, "--out", tmp_path / "ranks", program=MPIRUN) as job:
        assert job.finish().json["samples"] == 1000
    python(*train[1:], "--out", tmp_path / "launched")
    assert_same_bits(tmp_path / "launched", tmp_path / "ranks")


@pytest.mark.parametrize("script", SCRIPTS)
def test_mnist_on_two_hosts_equals_one_process_and_learns(
    script, on_two_hosts, shared_data, tmp_path
):
    call = [MNIST / script, shared_data("mnist/mnist_5k.csv.gz")]
    python(*call, "--steps", 20, "--save", tmp_path / "alone.npz")
    on_two_hosts(*call, "--steps", 20, "--save", tmp_path / "together.npz").finish()
    with np.load(tmp_path / "alone.npz") as alone, np.load(tmp_path / "together.npz") as together:
        assert len(alone) >= 8
        for name in alone:
            np.testing.assert_allclose(together[name], alone[name], atol=1e-5, err_msg=name)
    (accuracy,) = re.findall(r"accuracy (\S+)", on_two_hosts(*call).finish().stdout)
    assert float(accuracy) >= 0.9


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_rank_that_is_stopped_is_named_by_the_other(script, on_two_hosts, shared_data, tmp_path):
    call = [MNIST / script, shared_data("mnist/mnist_5k.csv.gz"), "--steps", 10**9]
    limits = {"CLEAVE_STALL_SECONDS": "1", "CLEAVE_DEAD_SECONDS": "4"}
    job = on_two_hosts(*call, forward=limits, **limits)
    job.running_until(lambda: "pserver 1 (10.0.0.2:" in job.stderr)
    time.sleep(5)
    os.kill(ranks_of(tmp_path)[1], signal.SIGSTOP)
    wait_until(lambda: re.search(r"Error: trainer 1 .*dead", job.stderr))
    assert re.search(r"trainer 0 has waited.*\n.*trainer 1", job.stderr)
    assert job.process.wait(30) != 0
