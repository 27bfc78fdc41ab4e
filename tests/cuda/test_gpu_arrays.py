"""Feeds, fetches and the KVStore take and give arrays on a GPU, through DLPack."""

import contextlib
import ctypes
import sys
from types import SimpleNamespace as Namespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cleave
from cleave import GpuArray, nn, optim
from support.clicks import assert_equals_local, batches, click_model, state_of
from support.gpus import EMULATOR

pytestmark = pytest.mark.usefixtures("gpu")


class Foreign:
    """Another library's array, which notes the streams that ask for it."""

    def __init__(self, values, gpu=0):
        self.array, self.streams, self.shape = GpuArray(values, gpu), [], np.shape(values)
        self.__dlpack_device__ = self.array.__dlpack_device__

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        return self.array.__dlpack__()


def test_an_array_in_managed_memory_counts_as_on_its_gpu():
    managed = Foreign([1.0, 2.0])
    managed.__dlpack_device__ = lambda: (13, 0)
    with cleave.KVStore() as kv:
        assert np.asarray(kv.allreduce(managed)).tolist() == [1, 2]


def floats(*shape, seed=0):
    return np.random.default_rng(seed).integers(-8, 8, shape).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 3), (4, 3)])
def test_an_array_comes_back_as_it_went(dtype, shape):
    values = floats(*shape).astype(dtype)
    array = GpuArray(values)
    assert (array.shape, array.dtype, array.__dlpack_device__()) == (shape, dtype, (2, 0))
    assert_array_equal(np.asarray(array), values, strict=True)


@pytest.mark.parametrize("trainer_device", ["cpu", "cuda"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_feed_on_the_gpu_gives_fetches_there(trainer_device, replicas):
    program, feeds = click_model(), batches(0, 10)
    local = cleave.Executor()
    with cleave.Trainer(program, replicas=replicas, device=trainer_device) as trainer:
        for feed in feeds:
            given = feed | {
                "ids": GpuArray(feed["ids"].astype("int32")),
                "dense": Foreign(feed["dense"]),
            }
            fetched = trainer.step(given, ["out", "loss"])
            expected = local.run(program, feed, ["out", "loss"])
            assert isinstance(fetched["out"], GpuArray)
            assert_allclose(np.asarray(fetched["out"]), expected["out"], atol=1e-5)
            assert float(fetched["loss"]) == pytest.approx(expected["loss"], abs=1e-5)
            assert given["dense"].streams and all(given["dense"].streams)
        assert_equals_local(state_of(program, trainer.read), program, feeds)


def test_lists_on_the_gpu_are_checked_and_given_back():
    with cleave.Program() as program:
        nn.square(cleave.input("x", [None, None]), name="y")
    executor, values = cleave.Executor(device="cuda"), GpuArray(np.float32([1, 2, 3]))

    y = executor.run(program, {"x": cleave.Ragged(values, GpuArray([0, 2, 2, 3]))}, "y")["y"]

    assert isinstance(y.values, GpuArray) and len(y) == 3
    assert y.tolist() == [[1, 4], [], [9]]
    assert cleave.Ragged(Foreign([5, 6]), Foreign([0, 2])).tolist() == [[5, 6]]
    with pytest.raises(cleave.Error, match="the offsets must rise from 0"):
        executor.run(program, {"x": cleave.Ragged(values, GpuArray([0, 4]))})


@pytest.mark.parametrize("wish", [{"copy": True}, {"dl_device": (1, 0)}])
def test_an_array_is_not_shared_with_one_who_asks_for_a_copy(wish):
    with pytest.raises(BufferError, match="only shared"):
        GpuArray([1]).__dlpack__(**wish)


def test_a_fetched_parameter_keeps_its_value_through_later_steps():
    with cleave.Program() as program:
        optim.SGD(1).minimize(nn.sum(cleave.parameter("w", [2], 0.0) * cleave.input("x", [2])))
    executor, feed = cleave.Executor(device="cuda"), {"x": GpuArray(np.float32([1, 2]))}
    fetched = [executor.run(program, feed, "w")["w"] for _ in range(3)]
    assert_array_equal([np.asarray(w) for w in fetched], [[-1, -2], [-2, -4], [-3, -6]])


def test_origin_4_a_row_sparse_pull_into_the_gpu_array_that_was_just_pushed():
    with cleave.KVStore("device") as kv:
        stored, ids = floats(4, 2), GpuArray([1, 3])
        kv.init("w", GpuArray(stored))
        kv.set_optimizer(optim.SGD(0.5))
        for step in range(100):
            array = GpuArray(floats(4, 2, seed=step))
            stored -= 0.5 * floats(4, 2, seed=step)
            kv.push("w", array)
            assert kv.row_sparse_pull("w", row_ids=ids, out=array) is array
            fresh = kv.row_sparse_pull("w", row_ids=ids)
            assert isinstance(fresh, GpuArray)
            assert_array_equal(np.asarray(array), np.asarray(fresh))
            assert_array_equal(np.asarray(array), stored * [[0], [1], [0], [1]])
        assert_array_equal(np.asarray(kv.pull("w")), stored)


def test_out_on_the_gpu_is_written_only_by_wait():
    with cleave.KVStore("device") as kv:
        kv.init("w", floats(3))
        outs = [GpuArray(np.zeros(3, "float32")), np.zeros(3, "float32")]
        handle = kv.pull_async("w", outs)
        assert not np.asarray(outs[0]).any()
        handle.wait()
        assert_array_equal([np.asarray(out) for out in outs], [floats(3)] * 2)
        with pytest.raises(cleave.Error, match=r"must be float32\[3\], not float64\[3\]"):
            kv.pull("w", GpuArray(np.zeros(3)))
        with pytest.raises(cleave.Error, match="must be float32, not float64"):
            kv.push("w", GpuArray(np.zeros(3)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_allreduce_gives_its_result_where_its_array_is(dtype):
    values = floats(5).astype(dtype)
    with cleave.KVStore("device") as kv:
        out = GpuArray(np.zeros_like(values))
        for result in (kv.allreduce(GpuArray(values)), kv.allreduce(values, out=out)):
            assert isinstance(result, GpuArray)
            assert_array_equal(np.asarray(result), values, strict=True)


class Borrower:
    """A library on the emulator that changes what it has borrowed, on a stream of its own."""

    stream = 16

    def __init__(self):
        self._emulator, self._held = ctypes.CDLL(EMULATOR), []

    def queue_zeroing(self, array):
        self._held.append(capsule := array.__dlpack__(stream=self.stream))
        unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        data = ctypes.c_void_p.from_address(tensor)  # the first field
        size = ctypes.c_size_t(array.shape[0] * array.dtype.itemsize)
        assert self._emulator.cleave_cuda_queue_zeroing(data, size) == 0
        assert not self.is_idle()

    def is_idle(self):
        return self._emulator.cleave_cuda_queued_zeroings() == 0


def test_a_borrowers_queued_work_comes_before_any_later_use(dials):
    uses = {
        "a copy": np.asarray,
        "a feed": lambda array: executor.run(program, {"x": array}, "y")["y"],
        "a second borrower": lambda array: array.__dlpack__(stream=borrower.stream + 8) and array,
    }
    with cleave.Program() as program:
        nn.square(cleave.input("x", [2]), name="y")
    executor, borrower = cleave.Executor(device="cuda"), Borrower()
    for name, use in uses.items():
        array = GpuArray(np.float32([3, 4]))
        borrower.queue_zeroing(array)
        result = use(array)
        assert borrower.is_idle(), name
        assert np.asarray(result).tolist() == [0, 0], name


def test_an_array_that_no_one_has_borrowed_costs_no_wait_for_the_whole_gpu(dials):
    borrower, array, other = Borrower(), GpuArray([1]), GpuArray([2])
    array.__dlpack__()
    np.asarray(array)  # finds that it has come back
    borrower.queue_zeroing(other)
    assert np.asarray(array).tolist() == [1]
    assert not borrower.is_idle()


def test_a_library_that_takes_no_stream_is_waited_for(dials):
    class LikeTensorFlow(Foreign):
        def __dlpack__(self, *, stream=None):
            if stream is not None:
                raise RuntimeError("no support for a stream")
            return self.array.__dlpack__(stream=-1)

    array, borrower = LikeTensorFlow(np.float32([3, 4])), Borrower()
    borrower.queue_zeroing(array.array)
    with cleave.KVStore() as kv:
        assert np.asarray(kv.allreduce(array)).tolist() == [0, 0]


def test_a_tensor_of_pytorchs_is_asked_on_its_own_gpu_and_keeps_a_pending_sign(dials, monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def device(gpu):
        current.append(gpu)
        yield
        current.pop()

    class Tensor(Foreign):
        def __init__(self, values, negated):
            super().__init__(values, gpu=1)
            self.is_neg, self.is_conj, self.resolve_conj = lambda: negated, bool, lambda: self
            self.resolve_neg = lambda: Tensor(-values, negated=False)

        def __dlpack__(self, *, stream=None):
            if current[-1] != 1:
                raise BufferError("on another device")
            return super().__dlpack__(stream=stream)

    with cleave.Program() as program:
        nn.sum(cleave.input("x", [2]), name="y")
    tensor = Tensor(np.float32([1, 2]), negated=True)
    with cleave.KVStore() as kv, monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", Namespace(Tensor=Tensor, cuda=Namespace(device=device)))
        assert float(cleave.Executor(device="cuda").run(program, {"x": tensor}, "y")["y"]) == -3
        assert np.asarray(kv.allreduce(tensor)).tolist() == [-1, -2]
        with pytest.raises(cleave.Error, match="negated or conjugated view"):
            kv.allreduce(np.float32([1, 2]), out=tensor)
    assert current == [0]
