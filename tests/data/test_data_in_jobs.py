"""Datasets and failing readers in jobs over gRPC."""

import subprocess
import sys
import time

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.jobs import ThreadJob

INPUTS = {"id": "id", "x": "x", "seen": "seen"}
HEADER = "id,x,seen"


def counter():
    """Each sample lowers the row of its id, and those of its list, by 1."""
    with cleave.Program() as program:
        ids = cleave.input("id", [None, 1], "int64")
        lists = cleave.input("seen", [None, None], "int64")
        own = nn.flatten(nn.lookup(cleave.table("uses", 1, init=0), ids))
        pooled = nn.lookup(cleave.table("listed", 1, init=5), lists, pool="sum", name="pooled")
        optim.SGD(1).minimize(nn.sum(own * cleave.input("x", [None, 1]) + pooled, name="loss"))
    return program


def lines(count):
    return [HEADER, *(f"{i},1,{'3 4' if i % 2 else ''}" for i in range(count))]


def dataset(paths, **options):
    return cleave.dataset(paths, inputs=INPUTS, ids=["id", "seen"], batch_size=2, **options)


def uses(trainer, count):
    return (-trainer.read("uses", ids=np.arange(count))).ravel().tolist()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("5,1", "line 7: expected 3 fields, got 2"),
        ("5,one,3", "line 7, column 2 (x): expected a number"),
        (f"{2**64},1,3", "line 7, column 1 (id): expected an id"),
    ],
    ids=["field count", "number", "id"],
)
def test_data_1_a_bad_line_fails_the_whole_job_unless_it_is_skipped(save, line, message):
    text = lines(9)
    text[6] = line
    path = save("bad.csv", "\n".join(text))

    def train(cluster, skip=False):
        data = dataset(path, skip_bad_lines=skip)
        with cleave.Trainer(counter(), cluster=cluster) as trainer:
            trainer.train(data)
            return data.skipped, uses(trainer, 9)

    job = ThreadJob()
    for error in job.errors([job.start(train, rank) for rank in range(2)]):
        assert f"bad.csv, {message}" in error

    counts = [1, 1, 1, 1, 1, 0, 1, 1, 1]
    assert ThreadJob().run(lambda cluster: train(cluster, skip=True)) == [(1, counts), (0, counts)]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_data_2_one_untidy_file_serves_three_trainers(save, mode):
    paths = [save("empty.csv", ""), save("log.csv", "\r\n".join(lines(15)))]

    def train(cluster):
        with cleave.Trainer(counter(), mode, cluster=cluster) as trainer:
            time.sleep(0.1 * trainer.rank)  # in async mode, the others are under way by then
            samples = trainer.train(dataset(paths, shuffle=True)).samples
            pooled = trainer.predict(next(iter(dataset(paths))), ["pooled"])["pooled"]
            return samples, uses(trainer, 15), pooled.tolist()

    # Rows 3 and 4 start at 5, and are in 7 lists.
    assert ThreadJob(trainers=3).run(train) == [(15, [1] * 15, [[0], [2 * (5 - 7)]])] * 3


def feed_of(number):
    return {"id": [[number]], "x": [[1]], "seen": cleave.Ragged.from_lists([[]])}


def raising_reader():
    yield from map(feed_of, range(2))
    raise OSError("the disk went away")


def dying_reader():
    script = "import os; print('0 ok\\n1 ok\\n2 o', end='', flush=True); os._exit(9)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        for line in child.stdout:
            if not line.endswith(b"\n"):
                raise OSError(f"the reader exited with status {child.wait()}")
            yield feed_of(int(line.split()[0]))


@pytest.mark.parametrize(
    ("reader", "cause"), [(raising_reader, "the disk went away"), (dying_reader, "status 9")]
)
def test_data_3_a_failing_reader_is_not_the_end_of_the_data(reader, cause):
    def train(cluster):
        with cleave.Trainer(counter(), cluster=cluster) as trainer:
            trainer.train(reader() if cluster.rank == 1 else map(feed_of, range(10)))

    job = ThreadJob()
    peer, culprit = (job.start(train, rank) for rank in range(2))
    with pytest.raises(OSError, match=cause):
        culprit.result(60)
    for error in job.errors([peer]):
        assert "trainer 1" in error
        assert cause in error


def test_data_3_a_file_whose_writer_died_is_not_the_end_of_the_data(tmp_path):
    path = tmp_path / "clicks.tsv.gz"
    cleave.write_click_logs(path, 3000)
    schema = cleave.Schema.infer(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with (
        cleave.Trainer(cleave.models.logistic_regression()) as trainer,
        pytest.raises(cleave.Error, match=r"clicks\.tsv\.gz is cut short"),
    ):
        trainer.train(schema.dataset(path))


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("stop", [3, 15])
def test_a_resumed_job_uses_each_sample_once_an_epoch(save, tmp_path, mode, stop):
    path = save("log.csv", "\n".join(lines(41)))

    def train(cluster, max_steps=None):
        folder = tmp_path / "checkpoint"
        with cleave.Trainer(counter(), mode, cluster=cluster, checkpoint_dir=folder) as trainer:
            trainer.train(dataset(path, shuffle=8), 2 - trainer.epoch, max_steps=max_steps)
            return uses(trainer, 41)

    first, _ = ThreadJob().run(lambda cluster: train(cluster, stop))
    assert 0 < sum(first) < 82
    assert ThreadJob(pservers=3).run(train) == [[2] * 41] * 2
