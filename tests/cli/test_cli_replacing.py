"""`cleave launch` starts a process in the place of one that died, and the others go on."""

import contextlib
import os
import re
import resource
import signal
import sys

import pytest

import cleave
from cleave._launcher.replacement import MOST_REPLACEMENTS
from support import dawdling
from support.command import Command, cleave_command
from support.failover import await_view
from support.runs import assert_same_bits

COPIES = ["--trainers", 2, "--copies", 2]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    cleave_command("launch", "--trainers", 2, "--pservers", 2, "--", *dawdling.command(folder))
    return folder


@contextlib.contextmanager
def held_job(folder, *options, env=None, **arguments):
    dawdling.hold(folder)
    with Command("launch", *options, "--", *dawdling.command(folder, **arguments), env=env) as job:
        job.running_until(lambda: dawdling.step_of(folder) > 5)
        yield job


def signal_and_await_successor(job, name, number=signal.SIGKILL):
    pid = job.roles()[name]
    os.kill(pid, number)
    job.running_until(lambda: job.roles().get(name, pid) != pid)


def await_backups(job):
    def are_whole():
        with contextlib.suppress(cleave.Error):
            status = cleave.status(re.findall(r"starting the job at (\S+)", job.stderr)[-1])
            return status.count("with a backup at") == 2 and "being copied" not in status

    job.running_until(are_whole)


def test_each_pserver_is_replaced_in_turn(undisturbed, tmp_path):
    (tmp_path / "tmp").mkdir()
    with held_job(tmp_path, *COPIES, env={"TMPDIR": str(tmp_path / "tmp")}) as job:
        trainer = job.roles()["trainer 0"]
        assert list(tmp_path.glob("tmp/cleave-views-*/*/view-0"))
        for name, number in (("pserver 0", signal.SIGKILL), ("pserver 1", signal.SIGTERM)):
            signal_and_await_successor(job, name, number)
            await_backups(job)
        assert job.roles()["trainer 0"] == trainer
        dawdling.let_go(tmp_path)
        job.finish()
    assert "pserver 0 was killed by signal 9 (Killed); another process takes its" in job.stderr
    assert "pserver 1 was drained; another process takes its place" in job.stderr
    assert job.stderr.count("starting the job") == 1
    assert list(tmp_path.glob("tmp/*")) == []
    assert_same_bits(undisturbed, tmp_path)


def test_a_script_can_ask_for_copies_by_itself(undisturbed, tmp_path):
    with held_job(tmp_path, "--trainers", 2, "--pservers", 2, copies=2) as job:
        dawdling.let_go(tmp_path)
        os.kill(job.roles()["pserver 1"], signal.SIGKILL)
        job.finish()
    assert_same_bits(undisturbed, tmp_path)


def test_the_launcher_follows_a_resize(undisturbed, tmp_path):
    def resize(pservers, trainers):
        cleave_command("resize", address, "--pservers", pservers, "--trainers", trainers)
        job.running_until(lambda: len(job.roles()) == pservers + trainers)
        assert len(set(await_view(address, pservers, backups=False))) == pservers

    with held_job(tmp_path, "--trainers", 2, "--pservers", 2, "--max-pservers", 6) as job:
        (address,) = re.findall(r"starting the job at (\S+)", job.stderr)
        resize(3, 1)
        resize(1, 2)
        dawdling.await_steps(job, tmp_path, rank=1)
        dawdling.let_go(tmp_path)
        job.finish()
    assert "takes its place" not in job.stderr
    assert_same_bits(undisturbed, tmp_path)


def test_the_copies_of_three_pservers_spread_over_five(undisturbed, tmp_path):
    with held_job(tmp_path, *COPIES, "--pservers", 3) as job:
        (address,) = re.findall(r"starting the job at (\S+)", job.stderr)
        cleave_command("resize", address, "--pservers", 5, "--trainers", 1)
        assert len(set(await_view(address, 5))) == 3
        dawdling.let_go(tmp_path)
        job.finish()
    assert job.stderr.count("starting the job") == 1
    assert_same_bits(undisturbed, tmp_path)


@pytest.mark.parametrize(("copies", "counts"), [(1, [3, 1]), (2, [5])])
def test_a_job_that_outgrows_its_places_resumes_with_more(undisturbed, tmp_path, copies, counts):
    with held_job(tmp_path, "--trainers", 2, "--pservers", 2, "--copies", copies) as job:
        (address,) = re.findall(r"starting the job at (\S+)", job.stderr)
        both = cleave_command("resize", address, "--pservers", 5, "--trainers", 1, status=1)
        assert "change the pservers first" in both.stderr
        for count in counts:
            assert "the job saves, and starts again" in cleave.resize(address, pservers=count)
            job.running_until(lambda count=count: f"the job resumes with {count} " in job.stderr)
            dawdling.await_steps(job, tmp_path)
            assert len(job.roles()) == count + 2
        steps = [int(line) for line in (tmp_path / "steps-0").read_text().split()]
        assert steps == sorted(set(steps))
        dawdling.let_go(tmp_path)
        job.finish()
    assert_same_bits(undisturbed, tmp_path)


def test_a_resize_whose_save_fails_is_a_failure(tmp_path):
    with held_job(tmp_path, "--trainers", 2, "--pservers", 2) as job:
        (address,) = re.findall(r"starting the job at (\S+)", job.stderr)
        resource.prlimit(job.roles()["pserver 1"], resource.RLIMIT_FSIZE, (100, 100))
        cleave.resize(address, pservers=3)
        job.finish(1)
    assert "cannot save" in job.stderr.splitlines()[-1]
    assert job.stderr.count("starting the job") == 1


def test_a_stopped_job_does_not_wait_for_a_suspended_trainer(tmp_path):
    with held_job(tmp_path, *COPIES, env={"CLEAVE_DEAD_SECONDS": "4"}) as job:
        os.kill(job.roles()["trainer 1"], signal.SIGSTOP)
        step = dawdling.step_of(tmp_path)
        job.process.terminate()
        job.finish(1)
    assert cleave.Checkpoint(tmp_path / "checkpoint").step >= step


def kill_both_pservers(job):
    pids = [pid for name, pid in job.roles().items() if name.startswith("pserver")]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)


def test_a_job_that_loses_both_copies_falls_back_to_its_checkpoint(undisturbed, tmp_path):
    with held_job(tmp_path, *COPIES, checkpoint_every=500) as job:
        kill_both_pservers(job)
        dawdling.let_go(tmp_path)
        job.finish()
    assert "both copies of a pserver are lost, so the job falls back to its" in job.stderr
    assert_same_bits(undisturbed, tmp_path)


def test_sigterm_to_the_launcher_saves_and_stops_a_job_with_copies(tmp_path):
    with held_job(tmp_path, *COPIES) as job:
        step = dawdling.step_of(tmp_path)
        job.process.terminate()
        job.finish(1)
    assert "takes its place" not in job.stderr
    assert step <= cleave.Checkpoint(tmp_path / "checkpoint").step < dawdling.STEPS


def acting(text):
    """A trainer that only says what real ones do. `$run` counts the starts of its rank."""
    start = """
    say() { echo "$1 ${2:-trainer $CLEAVE_RANK}" >> $CLEAVE_ROLL; }
    echo >> runs-$CLEAVE_RANK; run=$(wc -l < runs-$CLEAVE_RANK); say joined
    """
    return ["--", "sh", "-c", start + text]


def runs(folder, rank=0):
    return len((folder / f"runs-{rank}").read_text())


def test_a_trainer_that_keeps_crashing_is_given_up(tmp_path):
    job = cleave_command("launch", *acting("say replaceable; kill -9 $$"), cwd=tmp_path, status=1)
    assert runs(tmp_path) == 1 + MOST_REPLACEMENTS
    assert "it has ended too often to be replaced again" in job.stderr
    assert job.stderr.endswith("cleave launch: trainer 0 was killed by signal 9 (Killed)\n")


@pytest.mark.parametrize(
    ("end", "options"),
    [("say pushes; kill -9 $$", []), ("kill -9 $$", ["--colocate"]), ("exit 3", [])],
)
def test_a_trainer_that_cannot_be_replaced_fails_the_job(tmp_path, end, options):
    cleave_command("launch", *options, *acting(f"say replaceable; {end}"), cwd=tmp_path, status=1)
    assert runs(tmp_path) == 1


def test_a_job_that_gets_no_further_stops_falling_back(tmp_path):
    lost = "echo it is dead, and the job has no other copy of its values >&2; kill -9 $$"
    call = ["launch", "--copies", 2, *acting(f"""say copies; say pushes; $SAVES; {lost}""")]
    job = cleave_command(*call, cwd=tmp_path, env={"SAVES": "true"}, status=1)
    assert "both copies of a pserver are lost, with no checkpoint_dir" in job.stderr
    assert runs(tmp_path) == 1
    job = cleave_command(*call, cwd=tmp_path, env={"SAVES": 'say saves "none"'}, status=1)
    assert job.stderr.count("falls back to its start") == 3


def test_a_job_with_copies_starts_again_after_a_kill_at_its_start(tmp_path):
    job = cleave_command(
        "launch", "--copies", 2, *acting("[ $run = 2 ] || kill -9 $$"), cwd=tmp_path
    )
    assert "training had not begun, so the job starts again" in job.stderr


@pytest.mark.parametrize("command", [["launch", "--", "true"], ["train", "--data", "none.csv"]])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--copies", 2, "--pservers", 1], "give --pservers 2 or more"),
        (["--copies", 2, "--colocate"], "cannot go with --colocate"),
        (["--copies", 3], "invalid choice"),
    ],
)
def test_copies_need_two_pserver_processes(cli, command, options, cause):
    assert cause in cli(command[0], *options, *command[1:], status=2).stderr


@pytest.mark.parametrize(
    ("number", "fate"),
    [(signal.SIGKILL, "was killed by signal 9 (Killed)"), (signal.SIGTERM, "was drained")],
)
def test_a_trainer_is_replaced_and_takes_its_share_back(undisturbed, tmp_path, number, fate):
    with held_job(tmp_path, "--trainers", 2, "--pservers", 2) as job:
        signal_and_await_successor(job, "trainer 0", number)
        dawdling.await_steps(job, tmp_path)
        dawdling.let_go(tmp_path)
        job.finish()
    assert f"trainer 0 {fate}; another process takes its place" in job.stderr
    assert job.stdout.count(f"{dawdling.STEPS} steps") == 2
    assert_same_bits(undisturbed, tmp_path)


def test_a_trainer_that_was_drained_is_replaced(tmp_path):
    drained_once = "say replaceable; [ $run = 2 ] || { say drained; exit 143; }"
    job = cleave_command("launch", *acting(drained_once), cwd=tmp_path)
    assert "trainer 0 was drained; another process takes its place" in job.stderr


def test_a_trainer_that_was_frozen_is_replaced_when_it_wakes(undisturbed, tmp_path):
    with held_job(tmp_path, *COPIES, env={"CLEAVE_DEAD_SECONDS": "4"}) as job:
        os.kill(job.roles()["trainer 0"], signal.SIGSTOP)
        dawdling.await_steps(job, tmp_path, rank=1)
        signal_and_await_successor(job, "trainer 0", signal.SIGCONT)
        dawdling.await_steps(job, tmp_path)
        dawdling.let_go(tmp_path)
        job.finish()
    assert_same_bits(undisturbed, tmp_path)


@pytest.mark.parametrize(("rank", "status"), [(0, 1), (1, 0)])
def test_a_replacement_that_comes_too_late_is_ended(undisturbed, tmp_path, rank, status):
    late = f'[ -e {tmp_path}/steps-$CLEAVE_RANK ] && exec sleep 600; exec "$@"'
    dawdling.hold(tmp_path)
    call = ["--", "sh", "-c", late, "sh", *dawdling.command(tmp_path)]
    with Command("launch", "--trainers", 2, "--pservers", 2, "--restarts", 1, *call) as job:
        dawdling.await_steps(job, tmp_path, rank)
        signal_and_await_successor(job, f"trainer {rank}")
        dawdling.let_go(tmp_path)
        job.finish(status)
    assert f"the job has ended before the new trainer {rank} could join it" in job.stderr
    assert f"trainer {rank} did not reach the end of its script" in job.stderr.splitlines()[-1]
    assert job.stderr.count("starting the job") == 1
    assert_same_bits(undisturbed, tmp_path)


KILLED_AS_IT_WRITES = """
import os, numpy as np, cleave
with cleave.Program() as program:
    cleave.optim.SGD(1).minimize(cleave.nn.sum(cleave.nn.linear(cleave.input("x", [None, 1]), 1)))
with cleave.Trainer(program) as trainer:
    trainer.train(cleave.dataset({"x": np.ones((8, 1), np.float32)}, batch_size=2))
if trainer.rank == 0:
    os.kill(os.getpid(), 9)
"""


def test_a_job_whose_rank_0_dies_after_training_has_not_succeeded():
    call = ["--trainers", 2, "--", sys.executable, "-c", KILLED_AS_IT_WRITES]
    assert "trainer 0" in cleave_command("launch", *call, status=1).stderr.splitlines()[-1]


def test_a_job_whose_rank_0_never_wakes_has_not_succeeded(undisturbed, tmp_path):
    with held_job(tmp_path, *COPIES, env={"CLEAVE_DEAD_SECONDS": "4"}) as job:
        os.kill(job.roles()["trainer 0"], signal.SIGSTOP)
        dawdling.let_go(tmp_path)
        job.finish(1)
    assert "trainer 0 did not reach the end of its script" in job.stderr.splitlines()[-1]
    assert_same_bits(undisturbed, tmp_path)
