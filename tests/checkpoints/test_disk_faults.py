import contextlib
import itertools
import signal

import pytest

import cleave
from support.clicks import SLICED, batches
from support.command import wait_until
from support.exactness import assert_identical
from support.jobs import ProcessJob, ThreadJob, in_thread
from support.saving import adam_model, saved_state, saves_in, state


def faulty_disk(faulty_system, place):
    """The variables that make the folder `place / "run"` obey the file `place / "order"`."""
    return {
        "LD_PRELOAD": str(faulty_system),
        "FAULTY_FOLDER": str(place / "run"),
        "FAULTY_ORDER": str(place / "order"),
    }


@contextlib.contextmanager
def trainer_with_a_faulty_pserver(faulty_system, place, victim):
    """Gives the trainer, and that pserver's process and address. The other pserver is a thread."""
    healthy = ThreadJob(trainers=1, pservers=1)
    with ProcessJob(place, pservers=1, **faulty_disk(faulty_system, place)) as job:
        process = job.pserver(0)
        healthy.addresses.insert(victim, job.addresses[0])
        cluster = healthy.cluster(0)
        try:
            with cleave.Trainer(adam_model(), cluster=cluster, **SLICED) as trainer:
                yield trainer, process, job.addresses[0]
        finally:
            cleave.disconnect(cluster)


def replace_when_dead(process, address):
    """A new pserver on the port spares the trainer its wait for heartbeats."""
    process.popen.wait()
    cleave.serve(address)


def kill_in_a_second_save(faulty_system, place, victim, stage):
    """The call at which the pserver died, or None if a save has fewer; and the step that stands."""
    program, folder = adam_model(), place / "run"
    place.mkdir()
    states = {}
    with trainer_with_a_faulty_pserver(faulty_system, place, victim) as (trainer, process, address):
        successor = in_thread(replace_when_dead, process, address)
        trainer.train(batches(0, 3))
        trainer.save(folder)
        states[3] = state(trainer, program)
        trainer.train(batches(1, 3))
        states[6] = state(trainer, program)
        (place / "order").write_text(f"kill {stage}")
        try:
            trainer.save(folder)
            call = None
        except cleave.Error as error:
            assert f"pserver {victim} (" in str(error)
            call = (place / "order").read_text()

    cluster = cleave.Cluster([address], timeout_seconds=60)
    with cleave.Trainer(program, cluster=cluster, checkpoint_dir=folder) as trainer:
        assert_identical(state(trainer, program), states[trainer.steps])
        trainer.save(folder)
        assert len(saves_in(folder)) == 1, "the next save clears up"
    cleave.disconnect(cluster)
    successor.result(30)
    return call, trainer.steps


@pytest.mark.timeout(300)
@pytest.mark.parametrize("victim", [0, 1])
def test_ckpt_3_a_pserver_is_killed_at_each_stage_of_a_second_save(faulty_system, tmp_path, victim):
    committed, calls = False, set()
    for stage in itertools.count(1):
        place = tmp_path / str(stage)
        call, step = kill_in_a_second_save(faulty_system, place, victim, stage)
        if call is None:
            break
        assert step == (6 if committed else 3), call
        committed |= call == f"rename {place}/run/manifest.json"
        calls.add(call.split()[0])
    assert calls >= {"write", "sync", "close"}
    assert committed == (victim == 0)


@pytest.mark.parametrize("victim", [0, 1])
def test_ckpt_4_a_full_disk_at_each_stage_fails_only_the_save(faulty_system, tmp_path, victim):
    program, folder, order = adam_model(), tmp_path / "run", tmp_path / "order"
    feeds, calls = batches(0, 100), set()
    with trainer_with_a_faulty_pserver(faulty_system, tmp_path, victim) as (trainer, _, _):
        for stage, feed in enumerate(feeds, 1):
            trainer.save(folder)
            before, saves = state(trainer, program), saves_in(folder)
            trainer.step(feed)
            order.write_text(f"full {stage}")
            try:
                trainer.save(folder)
                message = None
            except cleave.Error as error:
                message = str(error)
            call, path = order.read_text().split(" ", 1)
            if call == "full":
                break
            calls.add(call)
            if message is None:
                assert call in ("mkdir", "remove"), "only clearing up may fail in silence"
            else:
                assert f"pserver {victim} (" in message
                assert f"{path}: No space left on device" in message
            if cleave.Checkpoint(folder).step < stage:
                assert message is not None
                assert saves_in(folder) == saves, "the failed save takes no space"
                assert_identical(saved_state(folder), before)
            elif message is not None:
                # Only the sync after the commit failed. Both saves stay, as either may survive.
                assert (call, path) == ("sync", str(folder))
                assert_identical(saved_state(saves[0]), before)
        assert call == "full", "the last stage was reached"
        assert_identical(saved_state(folder), state(trainer, program))
        with cleave.Trainer(program) as undisturbed:
            undisturbed.train(feeds[:stage])
            assert_identical(state(trainer, program), state(undisturbed, program))
    assert calls >= {"write", "sync", "close"}


def test_a_slow_save_holds_up_neither_status_nor_other_plans(faulty_system, tmp_path):
    with ProcessJob(tmp_path, trainers=1, pservers=1) as job:
        job.environment |= faulty_disk(faulty_system, tmp_path)
        job.pserver(0)
        cluster = cleave.Cluster(job.addresses, timeout_seconds=60)
        with (
            cleave.Trainer(adam_model(), cluster=cluster) as saving,
            cleave.Trainer(adam_model(), cluster=cluster) as other,
        ):
            (tmp_path / "order").write_text("slow 1")
            saved = in_thread(saving.save, tmp_path / "run")
            wait_until(lambda: (tmp_path / "order").read_text().startswith("write"))
            other.train(batches(0, 3))
            status = cleave.status(job.addresses[0])
            assert "it is writing a checkpoint" in status
            assert "plan 1 (sync) is at step 3" in status
            saved.result(30)
        cleave.disconnect(cluster)


def test_a_pserver_that_is_told_to_stop_waits_for_a_slower_disk(faulty_system, tmp_path):
    with ProcessJob(tmp_path, trainers=1) as job:
        quick = job.pserver(1)
        job.environment |= faulty_disk(faulty_system, tmp_path)
        job.pserver(0)
        cluster = cleave.Cluster(job.addresses, timeout_seconds=60)
        with (
            pytest.raises(cleave.Error, match="was told to stop"),
            cleave.Trainer(adam_model(), cluster=cluster, checkpoint_dir=tmp_path / "run") as ours,
        ):
            ours.step(batches(0, 1)[0])
            (tmp_path / "order").write_text("slow 1")
            quick.signal(signal.SIGTERM)
            ours.train(itertools.cycle(batches(0, 1)))
        quick.popen.wait(20)
    assert not (tmp_path / "order").read_text().startswith("slow")
    assert cleave.Checkpoint(tmp_path / "run").step == ours.steps > 0
