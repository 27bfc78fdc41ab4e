"""Functions of one element, and products in bfloat16, on each instruction set."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cleave
from cleave import nn, optim

erfc = np.vectorize(math.erfc)
# Each with its absolute error, which is relative to x for gelu.
FUNCTIONS = {
    "exp": (np.exp, 1e-44),
    "log": (np.log, 2e-7),
    "log1p": (np.log1p, 1e-44),
    "logit": (lambda x: np.log(np.maximum(x, 1e-30) / np.maximum(1 - x, 1e-30)), 3e-7),
    "sqrt": (np.sqrt, 0),
    "tanh": (np.tanh, 1e-44),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 1e-38),
    "softplus": (lambda x: np.logaddexp(x, 0), 1e-44),
    "gelu": (lambda x: x * erfc(-x / math.sqrt(2)) / 2, 2e-6),
}


def values():
    sizes = np.concatenate([np.logspace(-44, 38, 3001), np.linspace(0, 110, 4001), [np.inf]])
    return np.concatenate([sizes, -sizes, [np.nan, -1]]).astype(np.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_right_to_some_last_bits_wherever_its_element_stands(name):
    with cleave.Program() as program:
        getattr(nn, name)(cleave.input("x", [None]), name="y")
    executor, x = cleave.Executor(), values()
    y = executor.run(program, {"x": x}, "y")["y"]
    exact, absolute = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, exact(x.astype(float)).astype(np.float32), 1e-6, absolute)
    for start in range(3000, 3100, 7):
        part = executor.run(program, {"x": x[start : start + 5]}, "y")["y"]
        np.testing.assert_array_equal(part, y[start : start + 5])


def rounded(x):
    """To the nearest bfloat16, which has 8 bits."""
    fraction, exponent = np.frexp(np.float32(x))
    return np.ldexp(np.round(fraction * 256.0) / 256, exponent).astype(float)


@pytest.mark.parametrize("samples", [1, 77, 1500])
def test_bfloat16_rounds_the_operands_of_large_products_and_nothing_else(samples):
    random = np.random.default_rng(samples)
    x, scale = random.normal(size=(samples, 100)), random.normal(size=(samples, 70))
    with cleave.Program(seed=1) as program:
        shift = cleave.parameter("shift", [100])
        y = nn.linear(cleave.input("x", [None, 100]) + shift, 70, bias_init=0.3, name="y")
        optim.SGD(1.0).minimize(nn.sum(y * cleave.input("scale", [None, 70])))
    results = []
    for threads in (1, 3):
        with cleave.Trainer(program, precision="bfloat16", threads=threads) as trainer:
            weight = trainer.read("y.weight")
            got = trainer.step({"x": x, "scale": scale}, ["y", "y.weight", "shift"])
        results.append([value.tobytes() for value in got.values()])
    assert results[0] == results[1]
    x, dy, w = rounded(x), rounded(scale), rounded(weight)
    np.testing.assert_allclose(got["y"], x @ w + 0.3, atol=1e-5)
    np.testing.assert_allclose(got["y.weight"], weight - x.T @ dy, atol=3e-4)
    np.testing.assert_allclose(got["shift"], -(dy @ w.T).sum(0), atol=3e-4)


@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_the_narrower_instruction_sets_too(isa):
    threads = Path(__file__).parents[1] / "trainer/test_threads.py"
    chosen = "a_function or bfloat16 or same_bits or a_prediction"
    command = [sys.executable, "-m", "pytest", "-qx", __file__, threads, "-k", chosen]
    run = subprocess.run(
        command, env=os.environ | {"CLEAVE_ISA": isa}, capture_output=True, text=True, timeout=100
    )
    assert run.returncode == 0, run.stdout
