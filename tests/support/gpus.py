"""Fixtures that run a test on a real GPU, and on the emulator of tests/cuda/emulator."""

import ctypes
import functools
from pathlib import Path

import pytest

import cleave

EMULATOR = (
    Path(__file__).resolve().parents[2]
    / "build/release/tests/cuda/emulator/libcleave_cuda_emulated.so"
)
GPUS = [pytest.param("cuda", marks=pytest.mark.gpu), "emulated"]


@functools.cache
def why_no_gpu():
    try:
        cleave.Executor(device="cuda")
    except cleave.Error as error:
        return str(error)
    return None


def choose(kind, monkeypatch):
    if kind == "cuda" and why_no_gpu():
        pytest.skip(why_no_gpu())
    if kind == "emulated":
        if not why_no_gpu():
            pytest.skip("one process cannot use both a GPU and the emulator")
        if not EMULATOR.exists():
            pytest.skip("the emulator is built only where nvcc is found")
        monkeypatch.setenv("CLEAVE_CUDA_LIBRARY", str(EMULATOR))
    return "cpu" if kind == "cpu" else "cuda"


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    return choose(request.param, monkeypatch)


@pytest.fixture(params=["cpu", *GPUS])
def device(request, monkeypatch):
    return choose(request.param, monkeypatch)


@pytest.fixture
def each_device(device, monkeypatch):
    """Makes the device the default of every Executor and Trainer."""
    for name in ("Executor", "Trainer"):
        monkeypatch.setattr(cleave, name, functools.partial(getattr(cleave, name), device=device))


class Dials(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("gpus", "memory_limit", "failing_launch", "launches", "launches_on_second_gpu"),
            *("waits", "allocations", "bytes_up", "bytes_down"),
        )
    ]


@pytest.fixture
def dials(monkeypatch):
    """The emulator's counts, from 0, and its faults."""
    choose("emulated", monkeypatch)
    dials = Dials.in_dll(ctypes.CDLL(EMULATOR), "cleave_cuda_dials")
    usual = bytes(Dials(gpus=2, memory_limit=2**62, failing_launch=-1))
    ctypes.memmove(ctypes.byref(dials), usual, len(usual))
    yield dials
    ctypes.memmove(ctypes.byref(dials), usual, len(usual))
