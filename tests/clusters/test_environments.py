"""What Cleave makes of each engine's variables. The engines themselves run in the other files."""

import subprocess
import sys
from pathlib import Path

import pytest

import cleave
from support import one_script
from support.command import CLEAVE, Command, cleave_command
from support.jobs import free_addresses

MPIRUN = {
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "PMIX_NAMESPACE": "7",
}
MPIRUN_ON_HOSTS = MPIRUN | {
    "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
    "OMPI_MCA_orte_hnp_uri": "7.0;tcp://10.0.0.1,10.1.0.1:40001",
    "OMPI_MCA_orte_precondition_transports": "the secret of mpirun",
}
HYDRA = {"PMI_SIZE": "3", "PMI_RANK": "1", "MPI_LOCALNRANKS": "3"}
SBATCH = {"SLURM_JOB_ID": "5", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
SRUN = SBATCH | {
    "SLURM_PROCID": "2",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "node[1-2]",
    "SLURMD_NODENAME": "node2",
}
TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "none",
    "WORLD_SIZE": "6",
    "RANK": "5",
    "LOCAL_WORLD_SIZE": "3",
    "MASTER_ADDR": "head",
    "MASTER_PORT": "29500",
}


@pytest.fixture
def cluster_in(monkeypatch):
    def read(variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return cleave.Cluster.from_environment()

    return read


@pytest.mark.parametrize(
    ("variables", "trainers", "rank", "host"),
    [
        (MPIRUN, 2, 1, "127.0.0.1"),
        (SRUN, 4, 2, "node1"),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1"}, 4, 2, "127.0.0.1"),
        (SRUN | {"SLURM_STEP_NODELIST": "gpu3,cpu[1-9]"}, 4, 2, "gpu3"),
        (SRUN | {"SLURM_STEP_NODELIST": "rack[1-2]n[07,09-12]-ib,gpu3"}, 4, 2, "rack1n07-ib"),
        (TORCHRUN, 6, 5, "head"),
        (SRUN | MPIRUN, 2, 1, "127.0.0.1"),
        (SRUN | TORCHRUN, 6, 5, "head"),
        (MPIRUN_ON_HOSTS | {"PMIX_RANK": "1"}, 2, 1, "10.0.0.1"),
        (HYDRA, 3, 1, "127.0.0.1"),
        (SRUN | HYDRA, 3, 1, "127.0.0.1"),
        ({"PMI_SIZE": "3", "PMI_RANK": "2", "CLEAVE_RENDEZVOUS": "head:1"}, 3, 2, "head"),
        (SRUN | {"PMI_SIZE": "4", "PMI_RANK": "2"}, 4, 2, "node1"),
        (SRUN | {"PMIX_RANK": "2"}, 4, 2, "node1"),
        ({"PMIX_RANK": "2", "CLEAVE_TRAINERS": "5", "CLEAVE_RENDEZVOUS": "head:1"}, 5, 2, "head"),
    ],
)
def test_tasks_are_colocated_trainers(cluster_in, variables, trainers, rank, host):
    cluster = cluster_in(variables)
    assert (cluster.trainers, cluster.rank, cluster.colocate) == (trainers, rank, True)
    assert cluster.rendezvous.rpartition(":")[0] == host


@pytest.mark.parametrize(
    "variables", [SBATCH, {"RANK": "1", "WORLD_SIZE": "2"}, {"PMIX_RANK": "0"}]
)
def test_a_process_that_is_no_task_runs_alone(cluster_in, variables):
    assert cluster_in(variables) == cleave.Cluster()


def test_jobs_on_one_host_meet_at_different_ports(cluster_in):
    others = [SRUN, SRUN | {"SLURM_STEP_ID": "1"}, SRUN | {"SLURM_JOB_ID": "6"}]
    others += [TORCHRUN, TORCHRUN | {"MASTER_PORT": "29501"}]
    assert len({cluster_in(each).rendezvous.rpartition(":")[2] for each in others}) == len(others)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (MPIRUN | {"OMPI_COMM_WORLD_RANK": ""}, "OMPI_COMM_WORLD_RANK go together"),
        (MPIRUN | {"OMPI_COMM_WORLD_SIZE": "two"}, "OMPI_COMM_WORLD_SIZE must be a whole number"),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "orte_hnp_uri: give CLEAVE_RENDEZVOUS"),
        (HYDRA | {"PMI_SIZE": ""}, "PMI_RANK and PMI_SIZE go together"),
        (HYDRA | {"MPI_LOCALNRANKS": "1"}, "on which host it runs: give CLEAVE_RENDEZVOUS"),
        ({"PMIX_RANK": "1"}, "PMIX_RANK and CLEAVE_TRAINERS go together"),
        (SRUN | {"PMI_ID": "1"}, "PMI_ID and CLEAVE_TRAINERS go together"),
        ({"PMIX_RANK": "0", "CLEAVE_TRAINERS": "2"}, "names no host: give CLEAVE_RENDEZVOUS"),
        (SRUN | {"SLURM_PROCID": ""}, "SLURM_PROCID go together"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": ""}, "SLURM_STEP_NUM_TASKS go together"),
        (SRUN | {"SLURM_PROCID": "4"}, "SLURM_PROCID must be .* below SLURM_STEP_NUM_TASKS"),
        (SRUN | {"SLURM_JOB_ID": ""}, "lacks SLURM_JOB_ID"),
        (SRUN | {"SLURM_STEP_NODELIST": "node[1-"}, "SLURM_STEP_NODELIST must be a list"),
        (SRUN | {"SLURM_PROCID": "0"}, "rank 0 is not on node1, the first of SLURM_STEP_NODELIST"),
        (TORCHRUN | {"WORLD_SIZE": ""}, "WORLD_SIZE go together"),
        (TORCHRUN | {"RANK": "-1"}, "RANK must be from 0"),
        (TORCHRUN | {"MASTER_ADDR": ""}, "lacks MASTER_ADDR"),
        (TORCHRUN | {"MASTER_PORT": ""}, "lacks MASTER_PORT"),
        ({"CLEAVE_METRICS": "9400"}, "CLEAVE_METRICS.*host:port"),
    ],
)
def test_a_wrong_or_partial_environment_names_the_variable(cluster_in, variables, message):
    with pytest.raises(cleave.Error, match=message):
        cluster_in(variables)


def test_cleaves_own_variables_come_first(cluster_in):
    variables = SRUN | {"CLEAVE_PSERVERS": "127.0.0.1:1"}
    assert cluster_in(variables) == cleave.Cluster(["127.0.0.1:1"], 4, 2)
    assert cluster_in(variables | {"CLEAVE_RANK": "0"}) == cleave.Cluster(["127.0.0.1:1"])
    assert cluster_in(SRUN | {"CLEAVE_RENDEZVOUS": "head:1"}).rendezvous == "head:1"


@pytest.mark.parametrize(
    ("variables", "token"),
    [
        (MPIRUN_ON_HOSTS, "the secret of mpirun"),
        (MPIRUN_ON_HOSTS | {"CLEAVE_RENDEZVOUS": "head:1"}, "the secret of mpirun"),
        (MPIRUN_ON_HOSTS | {"CLEAVE_PSERVERS": "head:1"}, "own"),
        (MPIRUN_ON_HOSTS | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "own"),
    ],
)
def test_mpiruns_secret_is_the_token_where_all_processes_are_its_ranks(
    cluster_in, variables, token
):
    assert cluster_in(variables | {"CLEAVE_TOKEN": "own"}).token == token


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--trainers", 16, "--pservers", 4],
            "20 tasks, but srun started 4 (SLURM_STEP_NUM_TASKS)",
        ),
        (["--pservers", 4], "5 tasks, but srun started 4"),
        (["--keep-going"], "--keep-going has no say"),
        (["--restarts", 1], "--restarts cannot start srun's tasks again"),
    ],
)
def test_launch_refuses_what_does_not_fit_the_tasks(options, message):
    assert message in cleave_command("launch", *options, "--", "true", env=SRUN, status=2).stderr


@pytest.mark.parametrize(("place", "told"), [(1, "0 0"), (2, "1 1"), (4, "2 0"), (5, "3 1")])
def test_a_trainers_ranks_leave_out_the_pservers(place, told):
    env = SRUN | {"SLURM_STEP_NUM_TASKS": "6", "SLURM_PROCID": str(place)}
    env |= {"SLURM_LOCALID": str(place % 3)}
    show = ["sh", "-c", "echo $CLEAVE_RANK $CLEAVE_LOCAL_RANK"]
    assert cleave_command("launch", "--pservers", 2, "--", *show, env=env).stdout == told + "\n"


@pytest.mark.parametrize(
    ("variables", "told"),
    [
        # Tasks 0 and 3 are the pservers, and the hosts take turns.
        (SRUN | {"SLURM_PROCID": "5", "SLURM_LOCALID": "2", "SLURM_GTIDS": "1,3,5"}, "3 1"),
        (SRUN | {"SLURM_PROCID": "4", "SLURM_LOCALID": "2", "SLURM_GTIDS": "0,2,4"}, "2 1"),
        (HYDRA | {"PMI_SIZE": "6", "PMI_RANK": "4", "MPI_LOCALRANKID": "2"}, "2"),
    ],
)
def test_a_local_rank_is_told_only_if_it_is_known(variables, told):
    env = variables | {"SLURM_STEP_NUM_TASKS": "6", "CLEAVE_RENDEZVOUS": "127.0.0.1:1"}
    show = ["sh", "-c", "echo $CLEAVE_RANK $CLEAVE_LOCAL_RANK"]
    assert cleave_command("launch", "--pservers", 2, "--", *show, env=env).stdout == told + "\n"


def test_launch_under_a_single_task_starts_the_whole_job(tmp_path):
    env = SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}
    cleave_command("launch", "--trainers", 2, "--", *one_script.command(tmp_path), env=env)
    one_script.assert_equals_local(tmp_path, trainers=2, pservers=1)


def test_tasks_can_arrive_in_any_order(tmp_path):
    """Task 0, where all meet, is the last, and the others have said that they wait for it."""
    variables = SRUN | {"CLEAVE_RENDEZVOUS": free_addresses(1)[0], "CLEAVE_STALL_SECONDS": "0.2"}

    def start(place):
        call = ["launch", "--pservers", 2, "--", *one_script.command(tmp_path)]
        return Command(*call, env=variables | {"SLURM_PROCID": str(place)})

    with start(3) as last, start(2) as middle, start(1) as second:
        for task, role in ((last, "trainer 1"), (middle, "pserver 1"), (second, "trainer 0")):
            task.running_until(lambda task=task, role=role: f"cleave: {role} " in task.stderr)
        with start(0) as first:
            for task in (first, second, middle, last):
                task.finish()
    one_script.assert_equals_local(tmp_path, trainers=2, pservers=2)


def test_a_rendezvous_whose_name_never_resolves_is_reported_and_given_up(hosts):
    call = ["pserver", "--rendezvous", "nowhere:7001", "--index", 1, "--pservers", 2]
    job = hosts.start(0, CLEAVE, *call, env={"CLEAVE_TIMEOUT_SECONDS": "0.5"}).finish(status=1)
    assert "pserver 1 has waited 0 s for the rendezvous: cannot resolve nowhere" in job.stderr
    assert "pserver 1 stops: pserver 1 gave up on the rendezvous after 0.5 s" in job.stderr


def test_hosts_meet_at_a_name_that_only_the_name_service_switch_knows(hosts, tmp_path):
    module = ["-o", tmp_path / "libnss_cleave.so.2", Path(__file__).with_name("name_service.c")]
    subprocess.run(["cc", "-shared", "-fPIC", *module], check=True)
    (tmp_path / "nsswitch.conf").write_text("hosts: files cleave\n")
    switch = ["sh", "-c", 'mount --bind nsswitch.conf /etc/nsswitch.conf && exec "$@"', "sh"]
    env = {"CLEAVE_RENDEZVOUS": "head:7001", "CLEAVE_TRAINERS": "2", "CLEAVE_COLOCATE": "1"}
    env |= {"LD_LIBRARY_PATH": str(tmp_path), "CLEAVE_TIMEOUT_SECONDS": "40"}
    script = one_script.command(tmp_path)
    trainers = [
        hosts.start(rank, switch, *script, env=env | {"CLEAVE_RANK": str(rank)}, cwd=tmp_path)
        for rank in range(2)
    ]
    for trainer in trainers:
        trainer.finish()
    one_script.assert_equals_local(tmp_path, trainers=2, pservers=2)


@pytest.mark.parametrize(
    ("listen", "dialled"),
    [("0.0.0.0", "[::1]"), ("[::1]", "both"), ("10.0.0.1", "both"), ("[::]", "10.0.0.1")],
)
def test_a_pserver_is_reached_by_either_version_of_ip(hosts, listen, dialled):
    if not Path("/proc/net/if_inet6").exists():
        pytest.skip("needs IPv6")
    hosts.add_name("both", 0, "::1")
    pserver = hosts.start(0, CLEAVE, "pserver", "--listen", f"{listen}:7001")
    assert pserver.running_until(lambda: pserver.stdout) == f"{listen}:7001\n"
    assert "awaits" in hosts.start(0, CLEAVE, "status", f"{dialled}:7001").finish().stdout


def test_a_trainer_says_that_a_name_does_not_resolve(hosts, tmp_path):
    env = {"CLEAVE_PSERVERS": "nowhere:7001", "CLEAVE_TIMEOUT_SECONDS": "1"}
    job = hosts.start(0, one_script.command(tmp_path), env=env).finish(status=1)
    assert "never came (cannot resolve nowhere:7001" in job.stderr


@pytest.mark.peers
def test_workers_started_by_hand_count_their_local_ranks(hosts):
    # Worker 0 never asks, and has left by the time that the last one does.
    script = (
        "import time, cleave.torch as hvd; time.sleep(hvd.rank() / 2); "
        "print(hvd.rank() and hvd.local_rank())"
    )
    pserver = hosts.start(0, CLEAVE, "pserver", "--listen", "10.0.0.1:7001")
    env = {"CLEAVE_PSERVERS": "10.0.0.1:7001", "CLEAVE_TRAINERS": "4"}
    workers = [
        hosts.start(host, [sys.executable], "-c", script, env=env | {"CLEAVE_RANK": str(rank)})
        for rank, host in enumerate([0, 1, 1, 0])
    ]
    assert [int(worker.finish().stdout) for worker in workers] == [0, 0, 1, 1]
    pserver.finish()


def test_hosts_meet_at_a_name_that_is_loopback_on_its_own_host(hosts, tmp_path):
    variables = {"CLEAVE_RENDEZVOUS": "node01:7001", "CLEAVE_TRAINERS": "3", "CLEAVE_COLOCATE": "1"}
    script = one_script.command(tmp_path)[1:]
    trainers = [
        hosts.start(host, [sys.executable], *script, env=variables | {"CLEAVE_RANK": str(rank)})
        for rank, host in enumerate([0, 0, 1])
    ]
    for trainer in trainers:
        trainer.finish()
    one_script.assert_equals_local(tmp_path, trainers=3, pservers=3)
