"""What only the emulator can count, and the faults that only it can stage."""

import ctypes
import functools
import mmap
import re
from pathlib import Path

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.clicks import (
    SLICED,
    assert_equals_local,
    batches,
    click_model,
    state_of,
    train_and_read,
)
from support.gpus import EMULATOR
from support.jobs import ThreadJob


def test_every_op_runs_on_a_gpu_but_those_that_only_the_cpus_passes_make(dials):
    missing = ctypes.CDLL(EMULATOR).cleave_cuda_missing_ops
    missing.restype = ctypes.c_char_p
    factored = [b"gather_linear", b"gather_matmul", b"gather_matmul_grad"]
    whole = [
        b"gather_sum",
        b"gather_sum_grad",
        b"softmax_grad",
        b"standardize",
        b"standardize_grad",
    ]
    assert missing().split() == sorted([*factored, *whole, b"pack", b"tiles"])


def test_a_warm_step_allocates_nothing_and_waits_three_times(dials):
    feeds = batches(0, 1, size=64) * 10
    with cleave.Trainer(click_model(), device="cuda", pservers=2) as trainer:
        trainer.train(feeds)
        dials.allocations = dials.waits = 0
        trainer.train(feeds)
    assert dials.allocations == 0
    # For the number of distinct ids, those ids, and the gradients.
    assert dials.waits == 3 * len(feeds)


def test_host_buffers_that_the_backend_drops_are_used_again(dials):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    with cleave.Program() as program:
        nn.slice(cleave.input("x", [None, 1000]), 1, 0, 1, name="y")
    executor, feed = cleave.Executor(device="cuda"), {"x": np.ones((1000, 1000), np.float32)}
    sizes = []
    for _ in range(30):
        executor.run(program, feed, "y")
        sizes.append(resident_bytes())
    assert sizes[-1] - sizes[5] < 3 * feed["x"].nbytes


def test_only_distinct_rows_cross_the_bus(dials):
    with cleave.Program() as program:
        rows = nn.lookup(cleave.table("t", 64), cleave.input("ids", [None], "int64"))
        optim.SGD(1).minimize(nn.sum(nn.square(rows)))
    ids = np.arange(5000) % 10
    with cleave.Trainer(program, device="cuda") as trainer:
        trainer.step({"ids": ids})
    row_bytes = 10 * 64 * 4
    assert 0 <= dials.bytes_up - ids.nbytes - row_bytes < 100
    assert 0 <= dials.bytes_down - 10 * 8 - row_bytes < 100


def test_an_empty_batch_launches_nothing(dials):
    with cleave.Trainer(click_model(), device="cuda") as trainer:
        assert trainer.step(batches(0, 1, size=0)[0], "loss")["loss"] == 0
        cleave.Executor(device="cuda").run(click_model(), batches(0, 1, size=0)[0])
        assert dials.launches == 0
        trainer.step(batches(0, 1)[0])
        assert dials.launches > 0


def test_a_program_without_a_batch_axis_is_no_empty_batch(dials):
    with cleave.Program() as program:
        y = nn.exp(cleave.input("x", [3]), name="y")
        optim.SGD(1).minimize(nn.sum(y * cleave.parameter("w", [3])))
    with cleave.Trainer(program, device="cuda") as trainer:
        for run in (
            trainer.predict,
            functools.partial(cleave.Executor(device="cuda").run, program),
        ):
            dials.launches = 0
            assert run({"x": np.zeros(3)}, "y")["y"].tolist() == [1, 1, 1]
            assert dials.launches > 0


@pytest.mark.parametrize(("device", "share"), [("cuda", 0.5), ("cuda:0", 0), ("cuda:1", 1)])
def test_replicas_take_a_gpu_each_or_share_the_one_named(dials, device, share):
    with cleave.Trainer(click_model(), replicas=2, device=device) as trainer:
        trainer.train(batches(0, 3))
    assert dials.launches_on_second_gpu / dials.launches == share


def test_a_full_gpu_gets_back_what_its_other_users_merely_keep(dials):
    with cleave.Program() as program:
        nn.slice(cleave.input("x", [None, 1024]), 1, 0, 1, name="y")
    x = np.ones((8192, 1024), np.float32)
    dials.memory_limit = 3 * x.nbytes // 2
    first, second = cleave.Executor(device="cuda"), cleave.Executor(device="cuda")
    for executor in (first, second, first):
        for rows in (x, x[:1]):  # which takes the place of the large feed
            assert executor.run(program, {"x": rows}, "y")["y"].sum() == len(rows)


def test_an_array_takes_only_its_own_size_and_a_full_gpu_gets_that_back(dials):
    with cleave.Program() as program:
        nn.slice(cleave.input("x", [None, 1024]), 1, 0, 1, name="y")
    x = np.ones((8192, 1024), np.float32)
    dials.memory_limit = 3 * x.nbytes // 2
    assert cleave.GpuArray(x).shape == x.shape
    assert cleave.Executor(device="cuda").run(program, {"x": x}, "y")["y"].sum() == len(x)


def test_for_a_sanitizer_no_memory_is_used_twice(dials, monkeypatch):
    monkeypatch.setenv("CLEAVE_CUDA_EXACT_MEMORY", "1")
    program, feeds = click_model(), batches(0, 1) * 4
    with cleave.Trainer(program, device="cuda") as trainer:
        trainer.train(feeds[:3])
        dials.allocations = 0
        trainer.train(feeds[3:])
        assert dials.allocations > 0
        assert_equals_local(state_of(program, trainer.read), program, feeds)


def test_a_gpu_that_is_not_there(dials):
    with pytest.raises(cleave.Error, match="there is no device 'cuda:2': the last is 'cuda:1'"):
        cleave.Trainer(click_model(), device="cuda:2")
    dials.gpus = 0
    with pytest.raises(cleave.Error, match="needs an NVIDIA GPU with a driver for CUDA"):
        cleave.Executor(device="cuda")


@pytest.mark.parametrize(
    ("fault", "value", "complaint"),
    [
        ("memory_limit", 0, r"deduplicate\(ids\): out of GPU memory: could not allocate \d+ bytes"),
        ("failing_launch", 60, r"\w+\(.*\): the GPU failed, .*cudaErrorIllegalAddress"),
    ],
)
def test_a_fault_names_the_op_in_every_process(dials, fault, value, complaint):
    setattr(dials, fault, value)
    program, data, job = click_model(), [batches(rank, 20) for rank in range(2)], ThreadJob()

    def work(cluster):
        # The job must end even if the trainer's own program carries on.
        trainer = cleave.Trainer(program, cluster=cluster, device="cuda", **SLICED)
        with pytest.raises(cleave.Error, match=complaint):
            trainer.train(data[0])
        return job.errors([other])

    other = job.start(train_and_read(program, data), 1)
    for error in job.start(work, 0).result(60):
        assert re.search(f"trainer 0: {complaint}", error), error


@pytest.mark.parametrize(
    "call",
    [
        lambda trainer, feed: trainer.predict(feed, "out"),
        lambda trainer, feed: trainer.evaluate([feed]),
    ],
)
def test_a_fault_in_the_last_kernel_ends_the_job(dials, call):
    feed, complaint = batches(0, 1)[0], r"after \w+: the GPU failed"
    trainer = cleave.Trainer(click_model(), device="cuda")
    call(trainer, feed)
    dials.failing_launch = 2 * dials.launches
    with pytest.raises(cleave.Error, match=complaint):
        call(trainer, feed)
    dials.failing_launch = -1
    with pytest.raises(cleave.Error, match=complaint):
        trainer.step(feed)


@pytest.mark.parametrize("call", ["step", "train"])
def test_a_fault_in_reading_a_feed_reaches_the_other_processes(dials, call):
    program, job, feed = click_model(), ThreadJob(), batches(0, 1)[0]
    feed["ids"] = cleave.GpuArray(feed["ids"])
    dials.failing_launch = 0

    def work(cluster):
        trainer = cleave.Trainer(program, cluster=cluster, **SLICED)
        with pytest.raises(cleave.Error, match="input 'ids': the GPU failed"):
            trainer.step(feed) if call == "step" else trainer.train([feed])
        return job.errors([other])

    other = job.start(train_and_read(program, [[], batches(1, 20)]), 1)
    for error in job.start(work, 0).result(60):
        assert "trainer 0 failed: input 'ids': the GPU failed" in error
