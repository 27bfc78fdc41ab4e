"""What keeps tables within a pserver's memory."""

import itertools

import numpy as np
import pytest

import cleave
from support.jobs import ProcessJob, ThreadJob
from support.saving import counting_model, numbered_samples, uses_in


def expected_uses(steps, admit_after=1, expire_after=None):
    """The rows of counting_model after each step, by the documented rules."""
    uses, updated, waited = {}, {}, {}
    for step, ids in enumerate(steps):
        for id in set(ids):
            if id not in uses:
                waited[id] = waited.get(id, 0) + 1
                if waited[id] < admit_after:
                    continue
                del waited[id]
            uses[id], updated[id] = uses.get(id, 0) + ids.count(id), step
        if expire_after is not None:
            uses = {id: count for id, count in uses.items() if step - updated[id] <= expire_after}
        yield dict(uses)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(
    "limits",
    [
        {"admit_after": 3},
        {"expire_after": 0},
        {"expire_after": 4},
        {"admit_after": 2, "expire_after": 6},
    ],
    ids=str,
)
def test_admission_and_expiry_do_not_depend_on_pservers_or_restarts(tmp_path, limits, mode):
    random = np.random.default_rng(0)
    # Steps of one id leave most pservers with none.
    steps = [random.integers(30, size=random.choice([1, 10])).tolist() for _ in range(60)]
    history = zip(steps, expected_uses(steps, **limits), strict=True)
    for pservers in (1, 5, 2, 3):
        options = {"pservers": pservers, "replicas": 2 if mode == "sync" else 1}
        with cleave.Trainer(
            counting_model(**limits), mode, checkpoint_dir=tmp_path, **options
        ) as trainer:
            for ids, uses in itertools.islice(history, 15):
                trainer.step({"sample": ids})
                assert trainer.row_count("uses") == len(uses)
                assert uses_in(trainer, 30).tolist() == [uses.get(id, 0) for id in range(30)]
            trainer.save(tmp_path)
        assert cleave.Checkpoint(tmp_path).ids("uses").tolist() == sorted(uses)


SAMPLES = 20_000
MIB = 1 << 20


def wide_model(**limits):
    return counting_model(dim=256, **limits)  # a row is 1 KiB


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_memory_limit_stops_between_steps_and_the_job_can_still_save(tmp_path, mode):
    def outgrow(cluster):
        with cleave.Trainer(wide_model(), mode, cluster=cluster) as trainer:
            complaint = r"pserver \d .* memory limit of 2097152 bytes: table 'uses' has \d+ rows"
            with pytest.raises(cleave.Error, match=complaint):
                trainer.train(numbered_samples(SAMPLES, 100))
            with pytest.raises(cleave.Error, match=complaint):
                trainer.step({"sample": [0]})
            trainer.save(tmp_path)

    def finish(cluster):
        with cleave.Trainer(wide_model(), mode, cluster=cluster) as trainer:
            trainer.load(tmp_path)
            trainer.train(numbered_samples(SAMPLES, 100))
            return uses_in(trainer, SAMPLES)

    ThreadJob(serving={"memory_limit": 2 * MIB}).run(outgrow)
    checkpoint = cleave.Checkpoint(tmp_path)
    assert checkpoint.row_count("uses") == checkpoint.samples
    assert 3000 < checkpoint.samples < 4096 + 400
    assert ThreadJob().run(finish)[0].tolist() == [1] * SAMPLES


def test_write_and_load_keep_to_the_memory_limit(tmp_path):
    def write(trainer, ids):
        trainer.write("uses", np.ones((len(ids), trainer.read("uses", [0]).size)), ids=ids)

    with cleave.Trainer(wide_model()) as trainer:
        write(trainer, np.arange(5000))
        trainer.save(tmp_path)

    def work(cluster):
        with cleave.Trainer(wide_model(), cluster=cluster) as trainer:
            for _ in range(3):  # rows that are there take no more room
                write(trainer, np.arange(3000))
            for call in (
                trainer.load,
                trainer.warm_start,
                lambda _: write(trainer, np.arange(5000)),
            ):
                with pytest.raises(cleave.Error, match="would pass its memory limit of 2097152"):
                    call(tmp_path)
                assert trainer.row_count("uses") == 3000

    ThreadJob(trainers=1, serving={"memory_limit": 2 * MIB}).run(work)


def outgrow_alone(folder):
    with cleave.Trainer(wide_model(), checkpoint_dir=folder) as trainer:
        trainer.train(numbered_samples(SAMPLES, 100))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_loop_of_steps_saves_at_the_memory_limit(tmp_path, mode):
    def work(cluster):
        with (
            cleave.Trainer(wide_model(), mode, cluster=cluster, checkpoint_dir=tmp_path) as trainer,
            pytest.raises(cleave.Error, match="memory limit"),
        ):
            for ids in np.arange(SAMPLES).reshape(2, -1, 100)[cluster.rank]:
                trainer.step({"sample": ids})
        return trainer.samples

    samples = ThreadJob(serving={"memory_limit": MIB}).run(work)
    checkpoint = cleave.Checkpoint(tmp_path)
    assert samples == [checkpoint.row_count("uses")] * 2


def test_a_job_with_no_limit_saves_before_the_machine_runs_out(tmp_path, faulty_system):
    (tmp_path / "meminfo").write_text("MemTotal: 4194304 kB\nMemAvailable: 102400 kB\n")
    variables = {"LD_PRELOAD": faulty_system, "FAULTY_MEMINFO": tmp_path / "meminfo"}
    with ProcessJob(tmp_path, trainers=1, pservers=0, **variables) as job:
        del job.environment["CLEAVE_PSERVERS"]
        stderr = job.trainer(0, outgrow_alone, tmp_path / "run").fails()
    assert "with 100 MiB left of its machine's 4096 MiB: table 'uses' has" in stderr
    checkpoint = cleave.Checkpoint(tmp_path / "run")
    assert 0 < checkpoint.row_count("uses") == checkpoint.samples < SAMPLES


def test_a_job_with_a_checkpoint_dir_saves_at_the_memory_limit(tmp_path):
    with ProcessJob(tmp_path, trainers=1) as job:
        job.pserver(0)
        job.pserver(1, "--memory-limit", "1M")
        stderr = job.trainer(0, outgrow_alone, tmp_path / "run").fails()
        assert f"pserver 1 ({job.addresses[1]}) has reached its memory limit" in stderr
    checkpoint = cleave.Checkpoint(tmp_path / "run")
    assert 0 < checkpoint.row_count("uses") == checkpoint.samples < 2500


def test_expiry_keeps_an_endless_stream_of_ids_under_the_limit():
    def work(cluster):
        with cleave.Trainer(wide_model(expire_after=4), cluster=cluster) as trainer:
            trainer.train(numbered_samples(SAMPLES, 100))
            return trainer.row_count("uses")

    assert ThreadJob(serving={"memory_limit": 2 * MIB}).run(work) == [1000, 1000]
