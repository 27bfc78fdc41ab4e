"""Sharding, shuffling and resuming use each sample once."""

import gzip
import itertools
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cleave
from support.feeds import joined

ROWS = 103


def numbers(feeds):
    return [int(row[0]) for row in joined(feeds).get("n", [])]


def rows(values):
    return "n,label\n" + "".join(f"{value},0\n" for value in values)


@pytest.fixture(params=["one file", "three files", "frame", "arrays"])
def make(request, save):
    """make(**options) is a dataset of the numbers below ROWS."""
    if request.param == "arrays":
        return lambda **options: cleave.dataset({"n": np.arange(ROWS)[:, None]}, **options)
    data = {
        "one file": save("all.csv", rows(range(ROWS))),
        "three files": [
            save("0.csv", rows(range(90))),
            save("1.csv", ""),
            save("2.csv", rows(range(90, ROWS))),
        ],
        "frame": pd.DataFrame({"n": range(ROWS)}),
    }[request.param]
    return lambda **options: cleave.dataset(data, inputs={"n": "n"}, **options)


@pytest.mark.parametrize("shuffle", [False, True, 10])
@pytest.mark.parametrize("trainers", [1, 3, 20])
def test_each_sample_goes_to_exactly_one_trainer(make, shuffle, trainers):
    data = make(batch_size=8, shuffle=shuffle)
    shares = [numbers(data.batches(rank, trainers, epoch=2)) for rank in range(trainers)]
    assert sorted(number for share in shares for number in share) == list(range(ROWS))
    assert max(map(len, shares)) - min(map(len, shares)) <= 8
    assert data.estimated_rows == ROWS


def test_a_step_has_the_same_samples_for_any_number_of_trainers(make):
    alone = make(batch_size=12, shuffle=True)
    shared = make(batch_size=4, shuffle=True)
    steps = zip(alone, *(shared.batches(rank, 3) for rank in range(3)), strict=False)
    assert [numbers([whole]) == numbers(parts) for whole, *parts in steps] == [True] * 8


@pytest.mark.parametrize(
    ("batch_size", "sizes"),
    [
        (25, [[25, 14, 13], [25, 13, 13]]),
        (17, [[17, 17, 9, 9], [17, 17, 9, 8]]),
        (60, [[52], [51]]),
        (1, [[1] * 52, [1] * 51]),
    ],
)
def test_an_even_end_has_no_tiny_step(make, batch_size, sizes):
    data = make(batch_size=batch_size, shuffle=True, even_end=True)
    shares = [list(data.batches(rank, 2)) for rank in range(2)]
    assert [[len(feed["n"]) for feed in share] for share in shares] == sizes
    steps = itertools.zip_longest(*shares, fillvalue={})
    assert numbers(itertools.chain(*steps)) == numbers(make(shuffle=True))
    last = len(shares[1]) - 1
    assert numbers(data.batches(1, 2, first_batch=last)) == numbers(shares[1][last:])


@pytest.mark.parametrize("trainers", [51, 60, 102, 200])
def test_an_even_end_with_too_few_samples_for_all_trainers(make, trainers):
    data = make(batch_size=1, even_end=True)
    shares = [numbers(data.batches(rank, trainers)) for rank in range(trainers)]
    assert sorted(itertools.chain(*shares)) == list(range(ROWS))


def test_the_shuffle_depends_on_the_seed_and_the_epoch_alone(make):
    def order(seed, epoch):
        return numbers(make(shuffle=True, seed=seed).batches(epoch=epoch))

    assert numbers(make()) == list(range(ROWS))
    assert order(1, 0) == order(1, 0)
    assert len({tuple(order(seed, epoch)) for seed in [1, 2] for epoch in [0, 1]}) == 4


def test_a_shuffle_puts_any_sample_anywhere(save):
    data = cleave.dataset(save("a.csv", rows(range(4))), inputs={"n": "n"}, shuffle=True)
    assert len({tuple(numbers(data.batches(epoch=epoch))) for epoch in range(200)}) == 24


@pytest.mark.parametrize("used", [0, 2, 7, 50])
def test_a_resumed_pass_gives_the_batches_that_were_left(make, used):
    whole = list(make(batch_size=8, shuffle=20).batches(1, 2, epoch=3))
    rest = make(batch_size=8, shuffle=20).batches(1, 2, epoch=3, first_batch=used)
    assert numbers(rest) == numbers(whole[used:])


def test_a_split_is_the_same_for_every_seed(make):
    train = numbers(make(test_fraction=0.3, split="train", shuffle=True, seed=5))
    test = numbers(make(test_fraction=0.3, split="test"))
    assert sorted(train + test) == list(range(ROWS))
    assert 18 < len(test) < 44


def test_whole_files_can_be_dealt_out(save):
    paths = [save(f"{i}.csv", rows(range(10 * i, 10 * i + 10))) for i in range(3)]
    data = cleave.dataset(paths, inputs={"n": "n"}, batch_size=4, shard_files=True)
    assert numbers(data.batches(0, 2)) == [*range(10), *range(20, 30)]
    assert numbers(data.batches(1, 2, first_batch=1)) == [*range(14, 20)]


def test_the_identity_follows_the_options(make):
    changes = [{}, {"shuffle": True}, {"shuffle": True, "seed": 1}]
    assert len({make(**change).identity for change in changes}) == len(changes)
    assert make().identity == make(batch_size=9, even_end=True).identity


def test_the_identity_follows_the_content_and_not_the_path(save, tmp_path):
    def identity(path, column="n"):
        return cleave.dataset(path, inputs={"n": column}).identity

    path = save("a.csv", rows([1, 2]))
    assert identity(path) == identity(shutil.copy(path, tmp_path / "b.csv"))
    assert identity(path) != identity(path, "label")
    assert identity(path) != identity(save("c.csv", rows([1, 3])))


def test_ragged_arrays_stay_with_their_samples():
    lists = [[i] * (i % 3) for i in range(10)]
    arrays = {"n": np.arange(10), "seen": cleave.Ragged.from_lists(lists)}
    samples = joined(cleave.dataset(arrays, batch_size=4, shuffle=True))
    assert samples["seen"] == [lists[n] for n in samples["n"]] != lists


def test_an_abandoned_pass_leaves_no_thread(save):
    data = cleave.dataset(save("a.csv", rows(range(1000))), inputs={"n": "n"}, batch_size=1)
    next(iter(data))
    threads = len(list(Path("/proc/self/task").iterdir()))
    for _ in range(20):
        next(iter(data))
    assert len(list(Path("/proc/self/task").iterdir())) < threads + 5


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_start_its_own_pass(save):
    data = cleave.dataset(save("a.csv", rows(range(ROWS))), inputs={"n": "n"}, batch_size=1)
    source = data.batch_source()
    source.next()
    time.sleep(0.05)  # until the reader waits for room
    if (child := os.fork()) == 0:
        try:
            source.start(0, 0, 1, 0)
            os._exit(len(list(iter(source.next, None))))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == ROWS
    assert numbers(iter(source.next, None)) == list(range(1, ROWS))


def test_memory_does_not_grow_with_the_file(save):
    text = gzip.compress((f"7,{'x' * 997}\n" * 10_000).encode())
    path = save("a.csv.gz", gzip.compress(b"n,note\n") + text * 30)  # 300 MB
    data = cleave.dataset(path, inputs={"n": "n"}, batch_size=10_000, shuffle=1000)

    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_bytes()
    sizes = [resident_bytes() for _ in data]
    assert len(sizes) == 30
    assert max(sizes) - before < 30e6
