"""Tables that outgrow a pserver's memory, and go on on its disk."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.command import cleave_command, wait_until
from support.jobs import ProcessJob, ThreadJob
from support.saving import counting_model, numbered_samples, uses_in

MIB = 1 << 20
IDS = 40_000


def two_table_model(**options):
    with cleave.Program() as program:
        ids = cleave.input("ids", [None, 4], "int64")
        rows = nn.flatten(nn.lookup(cleave.table("emb", 32, **options), ids))
        out = nn.linear(rows, 1) + nn.sum(nn.lookup(cleave.table("first", 1, **options), ids), 1)
        prediction = nn.sigmoid(out, name="prediction")
        optim.Adam(0.01).minimize(nn.mean(nn.square(prediction - cleave.input("label", [None, 1]))))
    return program


def skewed_samples(count=20_000):
    random = np.random.default_rng(0)
    ids = (IDS * random.random((count, 4)) ** 2).astype(np.int64)
    return {"ids": ids, "label": (ids[:, :1] % 2).astype(np.float32)}


def spilling(folder, limit=MIB, **more):
    return {"spill": folder / "spill", "memory_limit": limit, **more}


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16", "expire_after": 25}, {"max_rows": 20_000}], ids=str
)
def test_training_saving_loading_and_predicting_have_the_bits_of_a_run_in_memory(tmp_path, options):
    samples = skewed_samples()
    feed = {"ids": samples["ids"][:3000]}

    def run(folder, pservers, serving):
        def work(cluster):
            program = two_table_model(**options)
            with cleave.Trainer(program, cluster=cluster, checkpoint_dir=folder) as trainer:
                trainer.train(cleave.dataset(samples, batch_size=250), until_epoch=epoch)
                names = ("emb", "emb.exp_avg", "emb.exp_avg_sq", "first")
                state = {name: trainer.read(name, np.arange(IDS)) for name in names}
                return (
                    state
                    | trainer.predict(feed, ["prediction"])
                    | {"rows": trainer.row_count("emb")}
                )

        for epoch in (1, 2):
            state = ThreadJob(pservers=pservers + epoch, serving=serving).run(work)[0]
        return state

    expected = run(tmp_path / "memory", 1, None)
    got = run(tmp_path / "disk", 0, spilling(tmp_path, threads=2))
    assert expected["rows"] * 32 * 4 * 2 > 4 * MIB
    np.testing.assert_equal(got, expected)
    predictor = cleave.Predictor(tmp_path / "disk", "prediction", 2, **spilling(tmp_path, MIB // 2))
    for _ in range(2):
        np.testing.assert_array_equal(predictor.predict(feed)["prediction"], expected["prediction"])
    assert not list((tmp_path / "spill").iterdir())


def test_a_store_and_async_trainers_lose_no_push(tmp_path):
    def work(cluster):
        with cleave.KVStore("dist_async", cluster=cluster) as store:
            for name in "ab":
                store.init_table(name, 64, optim.SGD(1.0), init=0.0)
            for ids in np.arange(20_000).reshape(-1, 500):
                for name in "ab":
                    store.push(name, np.full((500, 64), -1, np.float32), row_ids=ids)
            store.barrier()
            return [np.unique(store.pull_rows(name, np.arange(20_000))).tolist() for name in "ab"]

    assert ThreadJob(serving=spilling(tmp_path)).run(work) == [[[2], [2]]] * 2


def test_without_spill_the_errors_at_the_limit_name_it(tmp_path):
    def work(cluster):
        with cleave.Trainer(counting_model(dim=256), cluster=cluster) as trainer:
            with pytest.raises(cleave.Error, match=r"would pass its memory limit .* --spill DIR"):
                trainer.write("uses", np.ones((5000, 256)), ids=range(5000))
            with pytest.raises(cleave.Error, match=r"reached its memory limit .* --spill DIR"):
                trainer.train(numbered_samples(5000, 100))
            trainer.save(tmp_path)

    ThreadJob(trainers=1, serving={"memory_limit": MIB}).run(work)
    with cleave.Program() as program:
        nn.lookup(cleave.table("uses", 256), cleave.input("sample", [None], "int64"), name="rows")
    with cleave.Trainer(program) as trainer:
        trainer.warm_start(tmp_path)
        trainer.save(tmp_path / "served")
    with pytest.raises(cleave.Error, match=r"the predictor would pass .* --spill DIR"):
        cleave.Predictor(tmp_path / "served", "rows", memory_limit=MIB)


def status_after_pushes(serving, steps, **options):
    """Of a table that gets 2,000 new ids in each step."""

    def work(cluster):
        with cleave.KVStore("dist_sync", cluster=cluster) as store:
            store.init_table("t", 64, optim.SGD(1.0), **options)
            for ids in np.arange(2000 * steps).reshape(steps, -1):
                store.push_async("t", np.ones((2000, 64), np.float32), row_ids=ids).wait()
            return cleave.status(cluster.pservers[0])

    return ThreadJob(trainers=1, pservers=1, serving=serving).run(work)[0]


@pytest.mark.parametrize(("spills", "max_rows"), [(False, 10**7), (True, None), (True, 10**7)])
def test_expired_rows_give_their_memory_back_far_below_any_limit(tmp_path, spills, max_rows):
    serving = spilling(tmp_path, 1000 * MIB) if spills else {}
    status = status_after_pushes(serving, 60, expire_after=1, max_rows=max_rows)
    assert float(re.search(r"rows in (\S+) MiB", status)[1]) < 6  # of 30 that were made


def test_status_counts_the_rows_on_disk(tmp_path):
    status = status_after_pushes(spilling(tmp_path), 10)
    assert int(re.search(r"has 20000 rows in \S+ MiB, with (\d+) on disk", status)[1]) > 16_000


def test_a_folder_that_cannot_be_used_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    stderr = cleave_command("pserver", "--spill", tmp_path / "file", status=1).stderr
    assert str(tmp_path / "file") in stderr


SAMPLES = 100_000  # of 1 KiB each


def count_samples(folder, **options):
    with cleave.Trainer(counting_model(dim=256), checkpoint_dir=folder, **options) as trainer:
        trainer.train(numbered_samples(SAMPLES, 500), until_epoch=1)


def spilling_pserver(job, folder):
    pserver = job.pserver(0, "--spill", folder / "spill", "--memory-limit", "4M", "--threads", "2")
    wait_until(lambda: pserver.stdout)
    return pserver


def assert_counts_each_sample_once(folder):
    checkpoint = cleave.Checkpoint(folder)
    assert checkpoint.row_count("uses") == checkpoint.samples > 0
    assert (checkpoint.read("uses", checkpoint.ids("uses")) == 1).all()
    return checkpoint.samples


def spill_file_of(pserver):
    files = Path(f"/proc/{pserver.popen.pid}/fd").iterdir()
    return next(path for path in files if "cleave-spill" in str(path.readlink()))


def peak_bytes(process):
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def count_and_wait(folder, stages):
    with cleave.Trainer(
        counting_model(dim=256), checkpoint_dir=folder, checkpoint_seconds=1e9
    ) as trainer:
        for stage in range(stages):
            trainer.train(numbered_samples(SAMPLES, 500), until_epoch=stage + 1)
            print("stage", stage, flush=True)
            wait_until((folder.parent / f"go{stage}").exists)
            trainer.load(folder)


def test_a_table_of_25_times_the_limit_trains_saves_and_loads_in_bounded_memory(tmp_path):
    with ProcessJob(tmp_path, trainers=1, pservers=1) as job:
        pserver = spilling_pserver(job, tmp_path)
        idle = peak_bytes(pserver)
        (tmp_path / "go0").touch()
        trainer = job.trainer(0, count_and_wait, tmp_path / "run", 2)
        wait_until(lambda: "stage 1" in trainer.stdout)
        assert peak_bytes(pserver) - idle < 32 * MIB
    assert (uses_in(cleave.Checkpoint(tmp_path / "run"), SAMPLES) == 2).all()


def test_a_full_disk_stops_the_job_between_steps_and_it_saves(tmp_path, faulty_system):
    with ProcessJob(tmp_path, trainers=1, pservers=1) as job:
        job.environment |= {"LD_PRELOAD": str(faulty_system), "FAULTY_ROOM": str(40 * MIB)}
        spilling_pserver(job, tmp_path)
        stderr = job.trainer(0, count_samples, tmp_path / "run").fails()
    assert f"cannot write to the spill folder {tmp_path / 'spill'}: No space left" in stderr
    assert 10_000 < assert_counts_each_sample_once(tmp_path / "run") < SAMPLES


@pytest.mark.parametrize(
    ("damage", "complaint"), [("zeros", "a checksum does not match"), ("cut", "Input/output error")]
)
def test_a_failing_disk_is_named_and_the_last_checkpoint_stays(tmp_path, damage, complaint):
    def train_on(folder):
        with cleave.Trainer(counting_model(dim=256), checkpoint_dir=folder) as trainer:
            trainer.train(numbered_samples(20_000, 500))
            file = spill_file_of(pserver)
            size = file.stat().st_size
            os.truncate(file, 0)
            os.truncate(file, size if damage == "zeros" else 0)
            trainer.train(numbered_samples(20_000, 500))

    with ProcessJob(tmp_path, trainers=1, pservers=1) as job, pytest.MonkeyPatch.context() as patch:
        pserver = spilling_pserver(job, tmp_path)
        patch.setenv("CLEAVE_PSERVERS", job.addresses[0])
        with pytest.raises(cleave.Error, match=f"spill folder .*{complaint}"):
            train_on(tmp_path / "run")
        assert complaint in pserver.fails()
    assert assert_counts_each_sample_once(tmp_path / "run") == 20_000


@pytest.mark.parametrize("victim", ["pserver", "trainer"])
def test_a_killed_job_leaves_no_file_and_resumes_with_each_sample_once(tmp_path, victim):
    folder = tmp_path / "run"
    with ProcessJob(tmp_path, trainers=1, pservers=1, CLEAVE_DEAD_SECONDS=1) as job:
        processes = {"pserver": spilling_pserver(job, tmp_path)}
        processes["trainer"] = job.trainer(0, count_with_saves, folder)
        wait_until((folder / "manifest.json").exists)
        processes.pop(victim).signal(signal.SIGKILL)
        assert "is dead" in processes.popitem()[1].fails()
        assert not list((tmp_path / "spill").iterdir())
        assert assert_counts_each_sample_once(folder) < SAMPLES
        spilling_pserver(job, tmp_path)
        job.trainer(0, count_samples, folder).succeeds()
    assert assert_counts_each_sample_once(folder) == SAMPLES


def count_with_saves(folder):
    count_samples(folder, checkpoint_every=40)


def test_the_command_line_spills_and_bounds_tables(tmp_path):
    logs = tmp_path / "logs.tsv"
    cleave.write_click_logs(logs, rows=10_000, seed=1)
    data = ["--format", "criteo", "--data", logs]
    bounds = ["--max-rows", 30_000, "--table-dtype", "bfloat16", "--expire-after", 1000]
    memory = ["--spill", tmp_path / "spill", "--memory-limit", "1M"]
    predictions = []
    for name, options in (("memory", []), ("disk", memory)):
        cleave_command("train", *data, *bounds, *options, "--out", tmp_path / name)
        predictions.append(cleave_command("predict", tmp_path / name, *data, *options).stdout)
    assert predictions[0] == predictions[1]
    checkpoint = cleave.Checkpoint(tmp_path / "disk" / "checkpoint")
    rows = checkpoint.read("emb", checkpoint.ids("emb"))
    assert 25_000 < len(rows) <= 30_000
    assert not (rows.view(np.uint32) & 0xFFFF).any()

    stderr = cleave_command("train", *data, "--out", tmp_path / "disk", status=1).stderr
    assert "--max-rows 30000, not unset" in stderr
    smaller = ["--init-from", tmp_path / "disk", "--max-rows", 500, "--admit-after", 2]
    stderr = cleave_command("train", *data, *smaller, "--out", tmp_path / "next").stderr
    assert "admit-after 2, expire-after 1000, max-rows 500, table-dtype bfloat16" in stderr
    assert cleave.Checkpoint(tmp_path / "next" / "checkpoint").row_count("first") <= 500
    lifted = ["--init-from", tmp_path / "next", "--max-rows", "none", "--admit-after", 1]
    cleave_command("train", *data, *lifted, "--out", tmp_path / "last")
    assert cleave.Checkpoint(tmp_path / "last" / "checkpoint").row_count("first") > 30_000
