"""A predictor follows saves in deltas, with its tables in its own memory or on pservers."""

import contextlib
import threading

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.command import wait_until
from support.jobs import ProcessJob, ThreadJob, in_thread
from support.serving import Server, predicted

ROWS, DIM = 40_000, 64
IDS = np.arange(0, ROWS + 500, 37)


def model(**options):
    """Each step adds 1 to the bias, and to every number of its ids' rows."""
    with cleave.Program() as program:
        table = cleave.table("emb", dim=DIM, init=0.0, **options)
        rows = nn.lookup(table, cleave.input("ids", [None], "int64"), name="rows")
        bias = cleave.parameter("bias", [1], init=0.0)
        nn.add(nn.sum(rows, axis=1) * 0.0, bias, name="steps")
        optim.SGD(1.0).minimize(-nn.sum(rows) - nn.sum(bias))
    return program


def filled(folder, pservers=2, **options):
    trainer = cleave.Trainer(model(**options), pservers=pservers)
    values = np.random.default_rng(0).integers(-99, 99, (ROWS, DIM)).astype("float32")
    trainer.write("emb", values, ids=np.arange(ROWS))
    trainer.save(folder)
    return trainer


@contextlib.contextmanager
def on_pservers(count):
    job = ThreadJob(trainers=1, pservers=count)
    yield {"cluster": job.cluster(0)} if count else {}
    job.wait()


@pytest.mark.parametrize("pservers", [0, 3])
@pytest.mark.parametrize("options", [{}, {"expire_after": 6}, {"dtype": "bfloat16"}], ids=str)
def test_each_answer_is_from_one_whole_save(tmp_path, pservers, options):
    random, done, steps_seen = np.random.default_rng(1), threading.Event(), set()

    def ask_all_the_time(predictor):
        while not done.is_set():
            answer = predictor.predict({"ids": IDS})
            step = int(answer["steps"][0])
            np.testing.assert_array_equal(answer["rows"], expected[step])
            steps_seen.add(step)

    with filled(tmp_path, **options) as trainer, on_pservers(pservers) as place:
        expected = {0: trainer.read("emb", ids=IDS)}
        predictor = cleave.Predictor(tmp_path, ["rows", "steps"], **place)
        askers = [in_thread(ask_all_the_time, predictor) for _ in range(2)]
        try:
            for step in range(1, 25):
                trainer.step({"ids": random.choice(ROWS + 500, 6000, replace=False)})
                expected[step] = trainer.read("emb", ids=IDS)
                trainer.save(tmp_path)
                if step % 12 not in (3, 6, 7, 8, 9, 10):  # so that it falls behind folds too
                    assert predictor.refresh() == step
                    wait_until(lambda step=step: step in steps_seen or askers[0].done())
        finally:
            done.set()
        for asker in askers:
            asker.result(30)
        del predictor


def test_a_refresh_reads_only_the_deltas_and_checks_them(tmp_path):
    def flip_a_value(save):
        path = next(save.glob("*.safetensors"))
        data = bytearray(path.read_bytes())
        data[-1000] ^= 1
        path.write_bytes(data)

    with filled(tmp_path, pservers=1) as trainer:
        predictor = cleave.Predictor(tmp_path, "rows")
        flip_a_value(cleave.Checkpoint(tmp_path).path)
        trainer.step({"ids": IDS})
        trainer.save(tmp_path)
        assert predictor.refresh() == 1
        expected = trainer.read("emb", ids=IDS)
        trainer.step({"ids": IDS})
        trainer.save(tmp_path)
        flip_a_value(cleave.Checkpoint(tmp_path).path)
    with pytest.raises(cleave.Error, match="checksum"):
        predictor.refresh()
    assert predictor.step == 1
    np.testing.assert_array_equal(predictor.predict({"ids": IDS})["rows"], expected)


def test_a_refresh_keeps_within_the_memory_limit(tmp_path):
    with filled(tmp_path) as trainer:
        predictor = cleave.Predictor(tmp_path, "rows", memory_limit=18 << 20)
        for ids in (IDS, np.arange(ROWS)):
            assert predictor.refresh() == trainer.steps
            trainer.step({"ids": ids})
            trainer.save(tmp_path)
    with pytest.raises(cleave.Error, match="MiB of rows"):
        predictor.refresh()
    assert predictor.step == 1


def test_it_follows_a_job_back_to_fewer_rows(tmp_path):
    run, new = tmp_path / "run", np.array([ROWS + 1])
    with filled(run) as trainer:
        trainer.save(tmp_path / "before")
        trainer.step({"ids": new})
        trainer.save(run)
        predictor = cleave.Predictor(run, "rows")
        assert predictor.predict({"ids": new})["rows"].all()
        trainer.load(tmp_path / "before")
        trainer.save(run)
    assert predictor.refresh() == 0
    assert not predictor.predict({"ids": new})["rows"].any()


@pytest.mark.parametrize("pservers", [0, 2])
def test_rows_in_8_bits_are_within_half_a_level(tmp_path, pservers):
    with filled(tmp_path) as trainer, on_pservers(pservers) as place:
        predictor = cleave.Predictor(tmp_path, "rows", int8=True, **place)
        for _ in range(2):
            exact = trainer.read("emb", ids=IDS)
            error = abs(predictor.predict({"ids": IDS})["rows"] - exact)
            assert error.any() and (error <= abs(exact).max(1, keepdims=True) / 253).all()
            trainer.step({"ids": np.repeat(IDS, 5)})
            trainer.save(tmp_path)
            predictor.refresh()
        del predictor


def test_another_model_in_the_folder_is_refused(tmp_path):
    filled(tmp_path).close()
    predictor = cleave.Predictor(tmp_path, "rows")
    with cleave.Trainer(model(padding_id=3)) as other:
        other.save(tmp_path)
    with pytest.raises(cleave.Error, match="another model"):
        predictor.refresh()


def test_a_server_with_pservers_scores_alike_and_tells_of_their_loss(run, rows, tmp_path):
    with ProcessJob(tmp_path, trainers=1) as job:
        pservers = job.all_pservers()
        with Server(run, "--pservers", *job.addresses) as server:
            assert server.predict(rows)["predictions"] == predicted(run, rows)
            pservers[1].popen.kill()
            wait_until(lambda: server.ask("/v2/health/live")[0] == 503, 20)
            status, reply = server.ask("/predict", {"rows": rows})
            assert status >= 500 and "pserver 1" in reply["error"]
