"""A gradient that arrives runs the block that grad_to_block names for it, and no other."""

import numpy as np
import pytest

import cleave
from support.jobs import free_addresses, in_thread

PLAN = 'mode = "async", plan = "by hand", pservers = 1, trainers = 1'
PSERVER = """cleave 1
program {{{plan}, pserver = 0}}

parameter a: float32[2] {{init = "constant", init_args = [1.0]}}
parameter b: float32[2] {{init = "constant", init_args = [1.0]}}
state rate: float32[] {{init = "constant", init_args = [0.5]}}
state runs_of_b: int64[] {{init = "constant", init_args = [0.0]}}
input a@GRAD: float32[2]
input b@GRAD: float32[2]

block serve:
  listen_and_serve() {{grad_to_block = {entries}, phases = ["step"], prefetch = []}}

block step:

block optimize.a:
  a = sgd(a, a@GRAD, rate)

block optimize.b:
  runs_of_b = increment(runs_of_b)
  b = sgd(b, b@GRAD, rate)
"""
TRAINER = """cleave 1
program {{{plan}, trainer = 0}}

input gradient: float32[2]

block push:
  send(gradient) {{names = ["{name}@GRAD"], phase = "step", pserver = 0}}

block flush:
  exchange()
"""


def push_twice(name, entries):
    """Gives a, b and the runs of b's block, after two pushes of that one gradient."""
    cluster = cleave.Cluster(pservers=free_addresses(1), timeout_seconds=30)
    pserver = cleave.Program.parse(PSERVER.format(plan=PLAN, entries=entries))
    trainer = cleave.Program.parse(TRAINER.format(plan=PLAN, name=name))
    serving = in_thread(cleave.Executor(cluster).run, pserver)
    try:
        with cleave.Executor(cluster) as executor:
            for _ in range(2):
                executor.run(trainer, {"gradient": np.float32([1, 4])})
            return [executor.read(trainer, name).tolist() for name in ("a", "b", "runs_of_b")]
    finally:
        serving.exception(30)


def test_a_push_of_one_gradient_runs_only_its_block():
    entries = '["a@GRAD:2", "b@GRAD:3"]'
    assert push_twice("a", entries) == [[0, -3], [1, 1], 0]
    assert push_twice("b", entries) == [[1, 1], [0, -3], 2]


def test_swapped_entries_run_the_wrong_block():
    with pytest.raises(cleave.Error, match=r"step 1 failed: .*'b@GRAD' has no value"):
        push_twice("a", '["a@GRAD:3", "b@GRAD:2"]')


def test_a_block_that_no_entry_names_never_runs():
    assert push_twice("b", '["a@GRAD:2"]') == [[1, 1], [1, 1], 0]
