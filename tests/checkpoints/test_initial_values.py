"""A checkpoint leaves out the rows that were never updated, so initial values may never change."""

import os
import subprocess
import sys

import pytest

DRAW = """
import hashlib, cleave, numpy
with cleave.Program(seed=7) as program:
    cleave.table("t", dim=13)
    cleave.table("u", dim=3, init=cleave.init.uniform(-1, 3))
    cleave.parameter("w", [1001, 7])
    cleave.parameter("n", [1001, 7], init=cleave.init.normal(1, 2))
executor, ids = cleave.Executor(), numpy.arange(-500, 1500)
values = [executor.read(program, name, ids if name in "tu" else None) for name in "tuwn"]
print(hashlib.md5(b"".join(value.tobytes() for value in values)).hexdigest())
"""


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_initial_values_are_those_of_format_1_on_every_instruction_set(isa):
    environment = os.environ | {"CLEAVE_ISA": isa}
    digest = subprocess.check_output([sys.executable, "-c", DRAW], env=environment, text=True)
    assert digest.strip() == "1061dddfdad8fb93ab76b8cf8a1908ea"
