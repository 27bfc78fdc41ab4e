"""Distribution does not change the answer, whatever the program.

`pytest -m large tests/transpiler/test_random_programs.py` checks the first 10,000 seeds.
"""

from collections import Counter

import numpy as np
import pytest

import cleave
from support.exactness import LocalRun, assert_identical
from support.random_programs import RandomModel

GROUP, USUAL, ALL = 20, 200, 10_000


def random_placement(model):
    return {
        "pservers": model.random.randint(1, 5),
        "placement": model.pick("balanced", "round_robin", "hash"),
        "min_block_size": model.pick(1, 4, 16, 8192),
    }


def in_parts(model):
    """The feeds as its replicas get them. In `evaluate`, each part mixes only its own samples."""
    for feed in model.feeds:
        batched = {name: x for name, x in feed.items() if model.program[name].shape[0] is None}
        samples = len(next(iter(batched.values())))
        for own in np.array_split(np.arange(samples), model.trainers):
            yield feed | {name: samples_of(x, own) for name, x in batched.items()}


def samples_of(x, own):
    if not isinstance(x, cleave.Ragged):
        return x[own]
    places = [np.arange(*x.offsets[i : i + 2]) for i in own]
    offsets = np.cumsum([0, *map(len, places)])
    return cleave.Ragged(x.values[np.concatenate([own[:0], *places])], offsets)


def train(model, local, *, step_by_step, **options):
    """Gives the state, the tables' row counts, and the losses as they are evaluated then."""
    is_alone = model.joins and "replicas" not in options
    try:
        with cleave.Trainer(model.tiled, **options) as trainer:
            if step_by_step:
                for feed in model.feeds:
                    trainer.step(feed)
            else:
                trainer.train(model.feeds)
            state = local.read(trainer)
            local.assert_equals(state)
            metrics = trainer.evaluate(list(in_parts(model)) if is_alone else model.feeds)
            losses = {name: metrics[name] for name in metrics if not model.program[name].attrs}
            return state, {table: trainer.row_count(table) for table in local.ids}, losses
    except Exception as error:
        error.add_note(f"with {options}, step by step: {step_by_step}")
        raise


def check(model):
    """Gives, for each trained parameter, whether it moved."""
    local = LocalRun(model.program, model.feeds)
    # These batches are far smaller than a tile would be by default.
    sizes = model.pick([1, 1], [2, 2], [1, 3], [4, 4], [64, 64])
    text = str(model.program).replace("program {", f"program {{tile_sizes = {sizes}, ", 1)
    model.tiled = cleave.Program.parse(text)
    assert model.tiled.attrs["tile_sizes"] == sizes

    def sync(threads, step_by_step):
        options = {"replicas": model.trainers, "threads": threads, **random_placement(model)}
        return train(model, local, step_by_step=step_by_step, **options)

    first, rows, losses = sync(1, step_by_step=False)
    second, same_rows, _ = sync(2, step_by_step=True)
    assert_identical(first, second)
    assert_identical(first, sync(3, step_by_step=False)[0])
    options = {"mode": "async", "max_lead": model.pick(None, 1), **random_placement(model)}
    _, async_rows, undivided = train(model, local, step_by_step=model.chance(0.5), **options)
    assert rows == same_rows == async_rows
    assert losses and losses == pytest.approx(undivided, rel=1e-3, abs=1e-4)
    return list(local.moved().values())


@pytest.mark.parametrize(
    "first",
    [
        pytest.param(first, marks=[pytest.mark.large] * (first >= USUAL))
        for first in range(0, ALL, GROUP)
    ],
)
def test_a_random_program_equals_its_local_run_under_any_placement(first):
    moved = []
    for seed in range(first, first + GROUP):
        model = RandomModel(seed)
        try:
            moved += check(model)
        except Exception as error:
            error.add_note(f"RandomModel({seed}):\n{model.program}")
            raise
    assert sum(moved) > len(moved) / 2


def test_the_usual_seeds_use_every_deterministic_function():
    used = set().union(*(RandomModel(seed).nn.used for seed in range(USUAL)))
    functions = {name for name in vars(cleave.nn) if not name.startswith("_")}
    assert functions - used == {"dropout"}


def test_the_usual_seeds_reach_every_op_that_optimizing_makes():
    programs = Counter()
    for seed in range(USUAL):
        program = cleave.transpile(RandomModel(seed).program).optimized_program(0)
        ops = [op for block in program.blocks for op in block.ops]
        programs.update({op.type for op in ops})
        backward = [op.attrs for op in ops if op.type == "gather_matmul_grad"]
        programs["several gathers"] += any(len(attrs["gathers"]) > 1 for attrs in backward)
        programs["trained rows"] += any(attrs["trained"] for attrs in backward)
        programs["other rows"] += any(attrs["trained"] != attrs["gathers"] for attrs in backward)
    factored = ["gather_matmul", "gather_linear", "gather_matmul_grad"]
    fused = ["linear", "gated_matmul", "gather_concat"]
    fused += ["standardize", "standardize_grad", "softmax_grad", "gather_sum", "gather_sum_grad"]
    fused += ["pack", "tiles"]
    forms = ["several gathers", "trained rows", "other rows"]
    assert {name: programs[name] for name in factored + fused + forms if programs[name] < 3} == {}
