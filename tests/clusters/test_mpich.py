"""Scripts under Hydra, the mpiexec of MPICH, on one host and on two."""

import shutil

import pytest

from support import one_script
from support.command import CLEAVE

pytestmark = pytest.mark.peers


@pytest.fixture
def mpiexec(hosts, tmp_path):
    """Starts it on the first host."""
    if not shutil.which("mpiexec.hydra"):
        pytest.skip("needs Debian's mpich")
    launcher = ["-launcher", "ssh", "-launcher-exec", hosts.remote_shell(tmp_path)]
    return lambda *call, **env: hosts.start(0, ["mpiexec.hydra"], *launcher, *call, env=env)


@pytest.mark.parametrize("place", [[], ["-hosts", "node01,node02"]], ids=str)
def test_the_ranks_are_colocated_trainers(mpiexec, tmp_path, place):
    in_a_shell = ["sh", "-c", '"$@"; exit', "sh", *one_script.command(tmp_path)]
    job = mpiexec(*place, "-n", 3, *in_a_shell).finish()
    one_script.assert_equals_local(tmp_path, trainers=3, pservers=3)
    assert ("pserver 1 (10.0.0.2:" in job.stderr) == bool(place)


def test_launch_gives_each_rank_its_role(mpiexec, tmp_path):
    launch = [*CLEAVE, "launch", "--", *one_script.command(tmp_path)]
    mpiexec("-hosts", "node01,node02", "-n", 3, *launch).finish()
    one_script.assert_equals_local(tmp_path, trainers=2, pservers=1)


def test_rank_0_on_another_host_needs_a_rendezvous(mpiexec, tmp_path):
    call = ["-hosts", "node02,node01", "-n", 2, *one_script.command(tmp_path)]
    job = mpiexec(*call, CLEAVE_TIMEOUT_SECONDS="1").finish(status=1)
    assert "rank 0 is not on mpiexec's host, node01: give CLEAVE_RENDEZVOUS" in job.stderr
    mpiexec(*call, CLEAVE_RENDEZVOUS="node02:7001").finish()
    one_script.assert_equals_local(tmp_path, trainers=2, pservers=2)
