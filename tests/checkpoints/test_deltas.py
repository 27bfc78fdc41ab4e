"""Saves of tables that are large enough to be saved in deltas, and behind the steps."""

import itertools
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import cleave
from support.command import wait_until
from support.jobs import ThreadJob, in_thread
from support.saving import counting_model, numbered_samples, uses_in

ROWS, DIM = 40_000, 64  # 10 MB
ALL = np.arange(ROWS)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def large_trainer(**options):
    trainer = cleave.Trainer(counting_model(dim=DIM), **options)
    trainer.write("uses", np.zeros((ROWS, DIM), "float32"), ids=ALL)
    return trainer


def test_a_save_costs_what_changed_and_loads_on_any_pservers(tmp_path):
    with large_trainer(pservers=2) as trainer:
        trainer.save(tmp_path)
        whole = bytes_in(tmp_path)
        trainer.step({"sample": ALL[::100]})
        trainer.save(tmp_path)
    save = cleave.Checkpoint(tmp_path).path
    assert bytes_in(save) < 0.02 * whole
    tensors = [safetensors.numpy.load_file(path) for path in save.glob("*.safetensors")]
    assert sorted(np.concatenate([part["delta:uses:ids"] for part in tensors])) == list(ALL[::100])
    for pservers in (1, 3):
        with cleave.Trainer(counting_model(dim=DIM), pservers=pservers) as trainer:
            trainer.load(tmp_path)
            assert trainer.row_count("uses") == ROWS
            np.testing.assert_array_equal(uses_in(trainer, ROWS), ALL % 100 == 0)


def test_a_folded_save_stands_alone(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    with large_trainer(pservers=2, checkpoint_dir=run) as trainer:
        for every in (7, 11):
            trainer.save(run)
            trainer.step({"sample": ALL[::every]})
    shutil.copytree(cleave.Checkpoint(run).path, copy)
    with pytest.raises(cleave.Error, match="cleave fold"):
        cleave.Checkpoint(copy)
    command = [sys.executable, "-m", "cleave", "fold", run, tmp_path / "folded", "--json"]
    save = json.loads(subprocess.check_output(command))["save"]
    shutil.rmtree(run)
    alone = cleave.Checkpoint(shutil.move(save, tmp_path / "elsewhere"))
    assert alone.step == 2
    np.testing.assert_array_equal(uses_in(alone, ROWS), 1.0 * (ALL % 7 == 0) + (ALL % 11 == 0))


def test_a_save_to_another_folder_is_whole_and_leaves_the_chain_alone(tmp_path):
    run = tmp_path / "run"
    with large_trainer(checkpoint_dir=run) as trainer:
        trainer.save(run)
        for sample in (1, 2):
            trainer.step({"sample": np.array([sample])})
            trainer.save(tmp_path / "best")
        assert bytes_in(cleave.Checkpoint(tmp_path / "best").path) > ROWS * DIM * 4
    assert bytes_in(cleave.Checkpoint(run).path) < 100_000
    assert list(uses_in(cleave.Checkpoint(run), 4)) == [0, 1, 1, 0]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_each_save_behind_the_steps_is_of_one_step(tmp_path, mode):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 20, "keep": 100, "mode": mode}

    def work(cluster):
        with large_trainer(cluster=cluster, **options) as trainer:
            trainer.train(numbered_samples(ROWS, 100))

    ThreadJob().run(work)
    saves = json.loads((tmp_path / "manifest.json").read_text())["saves"]
    assert len(saves) >= 10
    for save in (cleave.Checkpoint(tmp_path / name) for name in saves):
        uses = uses_in(save, ROWS)
        assert set(uses) <= {0, 1} and np.count_nonzero(uses) == save.samples

    shutil.copytree(tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns("copy"))
    with cleave.Trainer(counting_model(dim=DIM)) as resumed:
        resumed.load(tmp_path / "copy" / saves[4])
        resumed.train(numbered_samples(ROWS, 100), until_epoch=1)
        assert set(uses_in(resumed, ROWS)) == {1}


def test_a_save_is_committed_while_its_trainer_does_nothing(tmp_path):
    with large_trainer(checkpoint_dir=tmp_path, checkpoint_every=1) as trainer:
        trainer.step({"sample": ALL[:1]})
        wait_until((tmp_path / "manifest.json").exists)
        assert cleave.Checkpoint(tmp_path).step == 1


def test_a_reader_holds_few_files_open(tmp_path):
    with large_trainer() as trainer:
        for sample in range(4):
            trainer.step({"sample": np.array([sample])})
            trainer.save(tmp_path)
    checkpoint = cleave.Checkpoint(tmp_path)
    assert list(uses_in(checkpoint, 5)) == [1, 1, 1, 1, 0]
    targets = [path.resolve() for path in Path("/proc/self/fd").iterdir()]
    assert {path.parent for path in targets if tmp_path in path.parents} == {checkpoint.path}


def test_a_folder_loads_while_another_job_keeps_saving_to_it(tmp_path):
    done = threading.Event()

    def keep_saving(trainer):
        while not done.is_set():
            trainer.step({"sample": ALL[:1]})

    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path, checkpoint_every=1) as writer:
        writer.step({"sample": ALL[:1]})
        writing = in_thread(keep_saving, writer)
        try:
            with cleave.Trainer(counting_model(), pservers=2) as reader:
                for _ in range(200):
                    reader.load(tmp_path)
                    assert uses_in(reader, 1) == reader.steps
        finally:
            done.set()
            writing.result(30)


def run_faulty(faulty_system, place, script):
    environment = {
        "LD_PRELOAD": str(faulty_system),
        "FAULTY_FOLDER": str(place / "run"),
        "FAULTY_ORDER": str(place / "order"),
        "PYTHONPATH": ":".join(sys.path),
    }
    program = f"import runpy; runpy.run_path({__file__!r})[{script!r}]({str(place)!r})"
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def step_during_a_slow_save(place):
    run = Path(place, "run")
    with large_trainer(checkpoint_dir=run, checkpoint_every=100) as trainer:
        Path(place, "order").write_text("slow 1")
        for sample in range(150):
            trainer.step({"sample": np.array([sample])})
        assert not (run / "manifest.json").exists()
        wait_until((run / "manifest.json").exists)
        np.testing.assert_array_equal(uses_in(cleave.Checkpoint(run), ROWS), ALL < 100)


def test_steps_go_on_while_the_disk_is_slow(faulty_system, tmp_path):
    done = run_faulty(faulty_system, tmp_path, "step_during_a_slow_save")
    assert done.returncode == 0, done.stderr


def fill_the_disk_once(place):
    with large_trainer(checkpoint_dir=Path(place, "run"), checkpoint_every=1) as trainer:
        Path(place, "order").write_text("full 2")
        for sample in range(3):
            trainer.step({"sample": np.array([sample])})


def test_a_save_that_fails_behind_the_steps_is_told_and_loses_nothing(faulty_system, tmp_path):
    done = run_faulty(faulty_system, tmp_path, "fill_the_disk_once")
    assert "Training goes on" in done.stderr and "1 of the job's periodic saves" in done.stderr
    np.testing.assert_array_equal(uses_in(cleave.Checkpoint(tmp_path / "run"), ROWS), ALL < 3)


def slice_at(step):
    return ALL[step % 3 :: 3]


def save_until_killed(place):
    """From the save that starts the first fold, until the one that clears up after it."""
    run = Path(place, "run")
    with large_trainer() as trainer:
        for step in range(9):
            if step == 5:
                Path(place, "order").write_text(Path(place, "stage").read_text())
            trainer.step({"sample": slice_at(step)})
            trainer.save(run)
            print(step + 1, flush=True)
            if step == 6:
                wait_until(lambda: list(run.glob("*/*.fold-*")))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.large)])
def test_a_kill_at_any_write_of_a_delta_or_a_fold_leaves_a_save(faulty_system, tmp_path, stride):
    calls = []
    for stage in itertools.count(1, stride):
        place = tmp_path / str(stage)
        place.mkdir()
        (place / "stage").write_text(f"kill {stage}")
        done = run_faulty(faulty_system, place, "save_until_killed")
        assert done.returncode in (0, -9), done.stderr
        with cleave.Trainer(counting_model(dim=DIM), checkpoint_dir=place / "run") as trainer:
            assert trainer.steps - int(done.stdout.split()[-1]) in (0, 1)
            trained = np.concatenate([slice_at(step) for step in range(trainer.steps)])
            np.testing.assert_array_equal(uses_in(trainer, ROWS), np.bincount(trained))
            trainer.save(place / "run")
        assert bytes_in(place / "run") < 1.1 * ROWS * DIM * 4, "the next save clears up"
        if done.returncode == 0:
            break
        calls.append((place / "order").read_text())
        shutil.rmtree(place)
    assert len(calls) > 60 // stride
    assert stride > 1 or any(call.startswith("write") and ".fold-" in call for call in calls)
