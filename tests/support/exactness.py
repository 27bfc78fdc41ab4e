"""Trains a program locally and distributed, and compares every weight and optimizer slot."""

import numpy as np

import cleave


def tolerance(expected):
    return 1e-5 + 1e-4 * np.abs(expected)


def read_state(program, read, ids):
    """Every parameter, slot, rate and counter by name. `ids` maps a table to the rows to read."""
    state = {}
    for var in program.vars:
        if var.kind == "table":
            state[var.name] = read(var.name, ids=ids[var.attrs.get("slot_of", var.name)])
        elif var.role in ("parameter", "state"):
            state[var.name] = read(var.name)
    return state


class LocalRun:
    """The untranspiled program, run by one executor. It defines the right answer."""

    def __init__(self, program, feeds):
        self.program = program
        tables = [var for var in program.vars if var.kind == "table" and var.role == "parameter"]
        seen = {table.name: {0} for table in tables}
        lookups = [
            op.inputs for op in program.blocks[0].ops if op.inputs[:1] and op.inputs[0] in seen
        ]
        executor = cleave.Executor()
        for feed in feeds:
            fetched = executor.run(program, feed, fetch=list({ids for _, ids in lookups}))
            for table, ids in lookups:
                seen[table].update(np.ravel(getattr(fetched[ids], "values", fetched[ids])).tolist())
        self.ids = {
            table.name: sorted(seen[table.name] - {table.attrs.get("padding_id")} or {1})
            for table in tables
        }
        self.state = self._read(executor)
        self.start = self._read(cleave.Executor())

    def _read(self, executor):
        def read(name, **ids):
            return executor.read(self.program, name, **ids)

        return read_state(self.program, read, self.ids)

    def moved(self):
        """For each trained parameter: did it move far enough for a comparison to mean something?"""
        return {
            name: bool((abs(self.state[name] - start) > 100 * tolerance(start)).any())
            for name, start in self.start.items()
            if "minimizes" in self.program[name].attrs
        }

    def read(self, trainer):
        return read_state(self.program, trainer.read, self.ids)

    def assert_equals(self, state):
        assert state.keys() == self.state.keys()
        for name, expected in self.state.items():
            np.testing.assert_allclose(
                state[name], expected, rtol=1e-4, atol=1e-5, equal_nan=False, err_msg=name
            )


def assert_identical(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name, strict=True)
        assert first[name].tobytes() == second[name].tobytes(), name


def assert_equals_local(program, feeds, **options):
    """Trains with these options of Trainer, compares, and gives the state."""
    local = LocalRun(program, feeds)
    assert all(local.moved().values()), local.moved()
    with cleave.Trainer(program, **options) as trainer:
        trainer.train(feeds)
        state = local.read(trainer)
    local.assert_equals(state)
    return state
