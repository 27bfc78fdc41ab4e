"""Jobs on a Slurm cluster of two hosts, which the test starts."""

import os
import re
import shlex
import shutil
import signal
import sys
import types
from pathlib import Path

import pytest

import cleave
from support import dawdling, one_script
from support.command import CLEAVE, wait_until

pytestmark = pytest.mark.peers

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node01(10.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
NodeName=node[01-02] NodeAddr=10.0.0.[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""

# It trains until it is told to stop.
ENDLESS = """
import itertools, sys, cleave
from support import one_script
with cleave.Trainer(one_script.model(), checkpoint_dir=sys.argv[1]) as trainer:
    trainer.step(one_script.samples())
    print("training", flush=True)
    trainer.train(itertools.repeat(one_script.samples()))
"""


@pytest.fixture
def slurm(hosts, tmp_path_factory):
    """slurm("srun", ...) starts one of Slurm's commands on the second host."""
    if not shutil.which("slurmctld"):
        pytest.skip("needs Debian's slurmctld, slurmd and slurm-client")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def start(program, *arguments, **variables):
        return hosts.start(1, [program], *arguments, env=env | variables, cwd=folder)

    def says(*command):
        return start(*command).finish().stdout.split()

    def cancel_jobs():  # their processes are in sessions of their own
        says("scancel", "--user=root")
        wait_until(lambda: not says("squeue", "--noheader"))

    controller = hosts.start(0, ["slurmctld", "-D"], env=env)
    controller.running_until(lambda: "Running as primary" in controller.stderr)
    for host in (0, 1):
        hosts.start(host, ["slurmd", "-D"], env=env)
    wait_until(lambda: says("sinfo", "--noheader", "--format=%D %t") == ["2", "idle"])
    hosts.stack.callback(cancel_jobs)
    return types.SimpleNamespace(start=start, says=says)


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_the_tasks_of_srun_are_colocated_trainers(slurm, tmp_path, mpi):
    job = slurm.start("srun", f"--mpi={mpi}", "-N2", "-n4", *one_script.command(tmp_path)).finish()
    one_script.assert_equals_local(tmp_path, trainers=4, pservers=4)
    assert "pserver 3 (10.0.0.2:" in job.stderr


def test_launch_gives_each_task_its_role_and_each_host_a_pserver(slurm, tmp_path):
    launch = [*CLEAVE, "launch", "--trainers", 4, "--pservers", 2, "--"]
    spread = ["-N2", "--ntasks-per-node=3"]
    job = slurm.start("srun", *spread, *launch, *one_script.command(tmp_path)).finish()
    one_script.assert_equals_local(tmp_path, trainers=4, pservers=2)
    assert "pserver 0 (node01:" in job.stderr
    assert "pserver 1 (10.0.0.2:" in job.stderr


def test_an_sbatch_script_runs_alone_and_its_sruns_as_jobs(slurm, tmp_path):
    runs = {"alone": [], "launched": ["srun", *CLEAVE, "launch", "--"], "tasks": ["srun"]}
    lines = [shlex.join([*runs[name], *one_script.command(tmp_path / name)]) for name in runs]
    (tmp_path / "job.sh").write_text("\n".join(["#!/bin/sh", "set -e", *lines, ""]))
    slurm.start("sbatch", "--wait", "-N2", "-n3", tmp_path / "job.sh").finish()
    one_script.assert_equals_local(tmp_path / "alone", trainers=1, pservers=1)
    one_script.assert_equals_local(tmp_path / "launched", trainers=2, pservers=1)
    one_script.assert_equals_local(tmp_path / "tasks", trainers=3, pservers=3)


def test_a_script_in_an_interactive_shell_runs_alone_and_its_srun_as_a_job(slurm, tmp_path):
    alone, tasks = (shlex.join(one_script.command(tmp_path / name)) for name in ("alone", "tasks"))
    # The other tasks end at once, as shells with no input do.
    typed = f'[ "$SLURM_PROCID" != 0 ] || {{ {alone} && srun --overlap {tasks}; }}'
    shell = shlex.join(["srun", "-N2", "-n2", "--pty", "sh", "-c", typed])
    slurm.start("script", "--quiet", "--return", "--command", shell, "/dev/null").finish()
    one_script.assert_equals_local(tmp_path / "alone", trainers=1, pservers=1)
    one_script.assert_equals_local(tmp_path / "tasks", trainers=2, pservers=2)


def test_a_job_that_is_cancelled_saves_first(slurm, tmp_path, pytestconfig):
    call = [*CLEAVE, "launch", "--", sys.executable, "-c", ENDLESS, tmp_path]
    job = slurm.start("srun", "-N2", "-n3", *call, PYTHONPATH=str(pytestconfig.rootpath / "tests"))
    job.running_until(lambda: job.stdout.count("training") == 2)
    slurm.says("scancel", "--user=root")
    assert job.process.wait(60) == 128 + signal.SIGTERM
    assert cleave.Checkpoint(tmp_path).step >= 1


def noting(folder):
    """In front of a command, it has each task note its process."""
    return ["sh", "-c", f'echo $$ > {folder}/task-$SLURM_PROCID; exec "$@"', "sh"]


def job_with_copies(slurm, folder, **variables):
    """Tasks 0 and 2 are pservers."""
    dawdling.hold(folder)
    call = [*noting(folder), *CLEAVE, "launch", "--copies", 2, "--", *dawdling.command(folder)]
    job = slurm.start("srun", "--no-kill", "-N2", "-n4", *call, **variables)
    dawdling.await_steps(job, folder)
    return job


def process_of(folder, task):
    keeper = (folder / f"task-{task}").read_text().strip()
    return int(Path(f"/proc/{keeper}/task/{keeper}/children").read_text())


def test_with_copies_a_task_replaces_its_process(slurm, tmp_path):
    job = job_with_copies(slurm, tmp_path)
    survivor = process_of(tmp_path, 3)
    for task in (0, 1):
        os.kill(process_of(tmp_path, task), signal.SIGKILL)
        dawdling.await_steps(job, tmp_path, rank=1)
    job.running_until(lambda: "trainer 0 is back" in job.stderr)
    dawdling.await_steps(job, tmp_path)
    # Only if the new pserver has its copies does the job outlive the other.
    address = re.search(r"pserver 0 \((\S+)\)", job.stderr)[1]
    status = [*CLEAVE, "status", address]
    wait_until(lambda: slurm.start(*status).finish().stdout.count("with a backup") == 2)
    os.kill(process_of(tmp_path, 2), signal.SIGKILL)
    dawdling.await_steps(job, tmp_path)
    wait_until(lambda: "has 2 pserver processes" in slurm.start(*status).finish().stdout)
    assert process_of(tmp_path, 3) == survivor
    dawdling.let_go(tmp_path)
    job.finish()
    assert job.stderr.count("another process takes its place") == 3
    dawdling.assert_undisturbed(tmp_path)


def test_a_task_replaces_a_trainer_that_was_given_up_and_none_that_was_drained(slurm, tmp_path):
    job = job_with_copies(slurm, tmp_path)
    frozen = process_of(tmp_path, 1)
    os.kill(frozen, signal.SIGSTOP)
    job.running_until(lambda: "The job goes on without it" in job.stderr)
    os.kill(frozen, signal.SIGCONT)
    job.running_until(lambda: "trainer 0 is back" in job.stderr)
    dawdling.await_steps(job, tmp_path)
    os.kill(process_of(tmp_path, 3), signal.SIGTERM)
    job.running_until(lambda: "trainer 1 was told to stop" in job.stderr)
    dawdling.let_go(tmp_path)
    job.finish()
    assert job.stderr.count("another process takes its place") == 1
    dawdling.assert_undisturbed(tmp_path)


def test_a_job_that_ends_without_trainer_0_has_not_succeeded(slurm, tmp_path):
    job = job_with_copies(slurm, tmp_path)
    os.kill(process_of(tmp_path, 1), signal.SIGTERM)
    job.running_until(lambda: "trainer 0 did not reach the end of its script" in job.stderr)
    dawdling.await_steps(job, tmp_path, rank=1)
    dawdling.let_go(tmp_path)
    job.finish(1)
    dawdling.assert_undisturbed(tmp_path)


def test_a_new_trainer_0_of_cleave_train_keeps_the_history(slurm, tmp_path):
    rows = (f"{number % 2},u{number % 997}\n" for number in range(20_000))
    (tmp_path / "clicks.csv").write_text("click,user\n" + "".join(rows))
    options = ["--data", tmp_path / "clicks.csv", "--label", "click", "--out", tmp_path / "run"]
    options += ["--pservers", 2, "--copies", 2, "--epochs", 1000]
    job = slurm.start("srun", "-N2", "-n4", *noting(tmp_path), *CLEAVE, "train", *options)
    history = tmp_path / "run/metrics.jsonl"
    job.running_until(lambda: history.exists() and history.read_text().count("\n") > 5)
    before = history.read_text().splitlines()[:5]
    os.kill(process_of(tmp_path, 1), signal.SIGKILL)
    job.running_until(lambda: "trainer 0 is back" in job.stderr)
    size = history.stat().st_size
    job.running_until(lambda: history.stat().st_size != size)
    assert history.read_text().splitlines()[:5] == before


def test_replacements_that_find_no_job_do_not_hold_the_allocation(slurm, tmp_path):
    job = job_with_copies(slurm, tmp_path, CLEAVE_DEAD_SECONDS="3")
    pservers = [process_of(tmp_path, task) for task in (0, 2)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pserver in pservers:
            os.kill(pserver, number)
    job.finish(1)
    assert job.stderr.count("finds no job to join") == 2


def test_a_job_with_copies_that_is_cancelled_saves_first(slurm, tmp_path):
    job = job_with_copies(slurm, tmp_path)
    step = dawdling.step_of(tmp_path)
    slurm.says("scancel", "--user=root")
    assert job.process.wait(60) == 128 + signal.SIGTERM
    assert "takes its place" not in job.stderr
    assert cleave.Checkpoint(tmp_path / "checkpoint").step >= step


def test_with_copies_the_job_goes_on_without_the_tasks_that_die(slurm, tmp_path):
    job = job_with_copies(slurm, tmp_path)
    for task in (0, 1):  # pserver 0 and trainer 0
        os.kill(int((tmp_path / f"task-{task}").read_text()), signal.SIGKILL)
        dawdling.await_steps(job, tmp_path, rank=1)
    dawdling.let_go(tmp_path)
    job.finish(128 + signal.SIGKILL)
    assert re.findall(r"(\d+) steps", job.stdout) == [str(dawdling.STEPS)]
    dawdling.assert_undisturbed(tmp_path)
