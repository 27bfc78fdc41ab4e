"""A job outlives its trainers: the others compute a dead one's batches until it is back."""

import re
import signal

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support import failover
from support.command import wait_until
from support.failover import Gates, train, train_with
from support.jobs import ProcessJob, ThreadJob

QUICK = {"CLEAVE_DEAD_SECONDS": 4}


def undisturbed(trainers, **options):
    job = ThreadJob(trainers, pservers=1)
    return job.run(lambda cluster: train(cluster=cluster, **options))[0]


def await_newcomer(job, gates, gate):
    """Until it waits in train, unless it has taken part before the others came to the gate."""
    gates.reach(gate)
    wait_until(lambda: not re.search("was lost|on its way", cleave.status(job.addresses[0])))


def simple_model():
    with cleave.Program() as program:
        rows = nn.lookup(cleave.table("emb", 4), cleave.input("id", [None], "int64"))
        guess = nn.linear(rows + cleave.input("x", [None, 4]), 1, name="fc")
        optim.Adagrad(0.1).minimize(nn.mean(nn.squared_error(guess, cleave.input("y", [None, 1]))))
    return program


def with_nans():
    samples = failover.samples()
    samples["x"][::301] = np.nan
    return cleave.dataset(samples, batch_size=16)


def mapped():
    return failover.dataset().map(lambda feed: feed | {"x": 2 * feed["x"]})


def train_as(variant, gates=None, cluster=None):
    options = {
        "plain": {},
        "replicas": {"replicas": 2},
        "mapped": {"make_data": mapped, "bfloat16_wire": True},
        "skips": {"make_data": with_nans, "make_model": simple_model, "skip_non_finite": True},
    }
    return train(gates, cluster=cluster, **options[variant])


@pytest.mark.parametrize("variant", ["plain", "replicas", "mapped", "skips"])
def test_the_result_does_not_depend_on_how_many_processes_ran_it(tmp_path, variant):
    gates = Gates(tmp_path, 2)
    with ProcessJob(tmp_path, trainers=3, **QUICK) as job:
        job.all_pservers()
        first, second, third = [job.trainer(rank, train_as, variant, gates) for rank in range(3)]
        gates.reach(1)
        gates.open(1)
        first.signal(signal.SIGKILL)
        gates.reach(2)
        gates.open(2)
        assert "1 of 2 trainers are leaving" in cleave.resize(job.addresses[0], trainers=1)
        assert "the job goes on without it" in third.fails()
        bits, stats = second.succeeds()
    expected = ThreadJob(3, pservers=1).run(lambda cluster: train_as(variant, cluster=cluster))
    assert (bits, stats.failovers) == (expected[0][0], 1)


@pytest.mark.parametrize("trainers", [1, 2])
def test_new_processes_take_the_place_of_all_the_first(tmp_path, trainers):
    gates = Gates(tmp_path, 2 * trainers)
    options = {"gates": gates, "checkpoint_dir": tmp_path / "run", "checkpoint_every": 7}
    with ProcessJob(tmp_path, trainers=trainers) as job:
        job.all_pservers()
        running = [job.trainer(rank, train_with, options) for rank in range(trainers)]
        for rank in range(trainers):
            gates.reach(2 * rank + 1)
            gates.open(2 * rank + 1)
            running[rank].signal(signal.SIGKILL)
            running[rank] = job.trainer(rank, train_with, options)
            if trainers > 1:
                await_newcomer(job, gates, 2 * rank + 2)
            gates.open(2 * rank + 2)
        results = [trainer.succeeds() for trainer in running]
    assert [bits for bits, _ in results] == [undisturbed(trainers)[0]] * trainers
    assert all(stats.steps > 0 for _, stats in results)


def train_in_a_loop(loop, gates=None, cluster=None):
    data = failover.dataset()
    watching = gates.callback() if gates else {}
    with cleave.Trainer(simple_model(), cluster=cluster) as trainer:
        seen = []
        for _ in range(trainer.epoch, 4):
            if loop == "epochs":
                trainer.train(data, **watching)
            else:
                trainer.train(data, 9, max_steps=trainer.steps + 150, **watching)
            seen.append((trainer.steps, trainer.epoch))
        return seen, failover.bits_of(trainer.program, trainer.read), trainer.stats().steps


@pytest.mark.parametrize("loop", ["epochs", "steps"])
def test_a_new_process_finds_the_call_of_train_that_the_job_is_in(tmp_path, loop):
    gates = Gates(tmp_path, 10)
    for gate in range(1, 9):
        gates.open(gate)
    with ProcessJob(tmp_path) as job:
        job.all_pservers()
        survivor, doomed = [job.trainer(rank, train_in_a_loop, loop, gates) for rank in range(2)]
        gates.reach(9)
        doomed.signal(signal.SIGKILL)
        new = job.trainer(1, train_in_a_loop, loop, gates)
        gates.open(9)
        await_newcomer(job, gates, 10)
        gates.open(10)
        results = [survivor.succeeds(), new.succeeds()]
    expected = ThreadJob().run(lambda cluster: train_in_a_loop(loop, cluster=cluster))[0]
    assert [result[:2] for result in results] == [expected[:2]] * 2
    assert results[1][2] > 0


def train_two_models(gates):
    for _ in range(2):
        with cleave.Trainer(simple_model()) as trainer:
            trainer.train(failover.dataset(), **gates.callback())
    gates.wait_at(2)


def test_a_plan_is_freed_although_one_of_its_trainers_is_lost(tmp_path):
    gates = Gates(tmp_path, 1)
    with ProcessJob(tmp_path, **QUICK) as job:
        job.all_pservers()
        survivor, doomed = [job.trainer(rank, train_two_models, gates) for rank in range(2)]
        gates.reach(1)
        doomed.signal(signal.SIGKILL)
        gates.open(1)
        gates.reach(2)
        wait_until(lambda: "plan" not in cleave.status(job.addresses[0]), 10)
        gates.open(2)
        survivor.succeeds()


def test_sigterm_drains_a_trainer_that_is_in_its_callback(tmp_path):
    gates = Gates(tmp_path, 1)
    options = {"gates": gates, "copies": 2, "checkpoint_dir": tmp_path / "run"}
    with ProcessJob(tmp_path) as job:
        job.all_pservers()
        leaving, staying = [job.trainer(rank, train_with, options) for rank in range(2)]
        gates.reach(1)
        leaving.signal(signal.SIGTERM)
        assert leaving.popen.wait(60) == 128 + signal.SIGTERM
        gates.open(1)
        assert staying.succeeds()[0] == undisturbed(2)[0]


@pytest.mark.parametrize("others_fate", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_sigterm_to_the_last_living_trainer_saves(tmp_path, others_fate):
    gates = Gates(tmp_path, 1)
    folder = tmp_path / "run"
    options = {"gates": gates, "copies": 2, "checkpoint_dir": folder, "checkpoint_every": 1000}
    with ProcessJob(tmp_path, **QUICK) as job:
        job.all_pservers()
        last, other = [job.trainer(rank, train_with, options) for rank in range(2)]
        gates.reach(1)
        other.signal(others_fate)
        last.signal(signal.SIGTERM)
        assert last.popen.wait(60) == 128 + signal.SIGTERM
        wait_until(lambda: (folder / "manifest.json").exists(), 30)
    assert cleave.Checkpoint(folder).step == failover.STEPS_TO_A_GATE


def train_on_files(path, gates=None, cluster=None):
    def data():
        inputs = {"id": "id", "x": ["a", "b", "c", "d"], "y": "y"}
        return cleave.dataset(path, inputs=inputs, batch_size=16)

    return train(gates, make_data=data, cluster=cluster)


def test_a_frozen_trainer_is_left_behind_in_a_pass_over_a_file(tmp_path):
    path, gates = tmp_path / "samples.csv", Gates(tmp_path, 2)
    table = np.column_stack(list(failover.samples().values()))
    np.savetxt(path, table, "%.6g", ",", header="id,a,b,c,d,y", comments="")
    with ProcessJob(tmp_path, **QUICK) as job:
        job.all_pservers()
        frozen, other = [job.trainer(rank, train_on_files, path, gates) for rank in range(2)]
        gates.reach(1)
        gates.open(1)
        frozen.signal(signal.SIGSTOP)
        gates.reach(2)
        frozen.signal(signal.SIGCONT)
        gates.open(2)
        bits, _ = other.succeeds()
        frozen.fails()
    assert bits == ThreadJob().run(lambda cluster: train_on_files(path, cluster=cluster))[0][0]


def go_on_by_hand(gates):
    with cleave.Trainer(simple_model()) as trainer:
        trainer.train(failover.dataset(), **gates.callback())
        trainer.step(next(iter(failover.dataset().batches())))


def test_a_step_that_lacks_a_dead_trainers_own_batch_fails_the_job(tmp_path):
    gates = Gates(tmp_path, 1)
    with ProcessJob(tmp_path, **QUICK) as job:
        job.all_pservers()
        survivor, doomed = [job.trainer(rank, go_on_by_hand, gates) for rank in range(2)]
        gates.reach(1)
        doomed.signal(signal.SIGKILL)
        gates.open(1)
        assert "trainer 1 is dead, and no other process can compute" in survivor.fails()


def test_resize_explains_what_it_cannot_do(tmp_path):
    gates = Gates(tmp_path, 1)
    with ProcessJob(tmp_path) as job:
        job.all_pservers()
        trainers = [job.trainer(rank, train_with, {"gates": gates}) for rank in range(2)]
        gates.reach(1)
        for wanted, cause in [
            ({"trainers": 3}, "1 to 2 trainer processes"),
            ({"pservers": 3, "trainers": 1}, "--max-pservers"),
            ({}, "needs a number"),
        ]:
            with pytest.raises(cleave.Error, match=cause):
                cleave.resize(job.addresses[0], **wanted)
        gates.open(1)
        assert [trainer.succeeds()[1].failovers for trainer in trainers] == [0, 0]
