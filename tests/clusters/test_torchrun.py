"""Jobs under torchrun, on one host and on two."""

import sys

import pytest

from support import one_script
from support.command import CLEAVE

pytestmark = pytest.mark.peers

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
BESIDE_GLOO = """
import torch, torch.distributed as dist
import cleave.torch as hvd
dist.init_process_group("gloo")
theirs = torch.tensor([1.0 + dist.get_rank()])
ours = hvd.allreduce(theirs, name="x", op="sum")
dist.all_reduce(theirs)
print(f"<{hvd.rank()} {hvd.local_rank()} {ours.item()} {theirs.item()}>", flush=True)
dist.destroy_process_group()
"""


def on_two_hosts(hosts, per_host, *command):
    options = ["--nnodes=2", f"--nproc-per-node={per_host}", "--master-addr=10.0.0.1"]
    env = {"GLOO_SOCKET_IFNAME": "wire"}
    agents = [
        hosts.start(
            host, TORCHRUN, *options, f"--node-rank={host}", "--no-python", *command, env=env
        )
        for host in (1, 0)
    ]
    return "".join(agent.finish().stdout for agent in agents)


def test_the_workers_of_one_host_are_colocated_trainers(hosts, tmp_path):
    script = one_script.command(tmp_path)[1:]
    hosts.start(0, TORCHRUN, "--standalone", "--nproc-per-node=3", *script).finish()
    one_script.assert_equals_local(tmp_path, trainers=3, pservers=3)


def test_launch_gives_each_worker_on_two_hosts_its_role(hosts, tmp_path):
    on_two_hosts(hosts, 2, *CLEAVE, "launch", "--pservers", 2, "--", *one_script.command(tmp_path))
    one_script.assert_equals_local(tmp_path, trainers=2, pservers=2)


def test_cleave_and_gloo_share_the_workers(hosts):
    output = on_two_hosts(hosts, 1, sys.executable, "-c", BESIDE_GLOO)
    assert sorted(output.splitlines()) == ["<0 0 3.0 3.0>", "<1 0 3.0 3.0>"]
