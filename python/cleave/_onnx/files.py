"""Decides which tables go into a model, and writes it with whatever goes beside it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from cleave._core import Checkpoint, Error, Op
from cleave._drafts import drafting
from cleave._onnx.tables import Rows
from cleave._onnx.translation import Translation, ops_needed_for

_MAX_MODEL_BYTES = 2_000_000_000  # of the 2 GiB that Protocol Buffers allow


def _fitting(tables: Mapping[str, Rows], lookups: Sequence[Op], room: int) -> dict[str, Rows]:
    inside = {}
    for name, rows in sorted(tables.items(), key=lambda item: item[1].size_bytes()):
        room -= rows.size_bytes(sum(op.inputs[0] == name for op in lookups))
        if room < 0:
            break
        inside[name] = rows
    return inside


def _models(
    checkpoint: Checkpoint, fetch: Sequence[str], inside: Mapping[str, Rows], outside: Sequence[Op]
) -> list[Translation]:
    """The model and, if some lookups are the caller's, the one that gives their ids."""
    stems = {op.outputs[0]: f"{op.inputs[0]}.{number}" for number, op in enumerate(outside)}
    model = Translation(checkpoint, inside, {name: f"{stem}.rows" for name, stem in stems.items()})
    model.add_outputs({name: name for name in fetch}, with_offsets=True)
    if not outside:
        return [model]
    ids = {f"{stems[op.outputs[0]]}.ids": op.inputs[1] for op in outside}
    for op in ops_needed_for(checkpoint.program, list(ids.values())):
        if op.outputs[0] in stems:
            raise Error(f"ids depend on the rows of '{op.inputs[0]}', which do not fit the model")
    finder = Translation(checkpoint, inside, {})
    finder.add_outputs(ids, with_offsets=False)
    return [model, finder]


def write_files(
    checkpoint: Checkpoint,
    path: Path,
    fetch: Sequence[str],
    max_table_bytes: int,
    metadata: Mapping[str, str],
) -> list[Path]:
    program = checkpoint.program
    ops = ops_needed_for(program, fetch)
    read = [program[name] for name in dict.fromkeys(name for op in ops for name in op.inputs)]
    tables = {var.name: Rows(checkpoint, var) for var in read if var.kind == "table"}
    dense = [var for var in read if var.role == "parameter" and var.kind == "dense"]
    room = _MAX_MODEL_BYTES - sum(4 * math.prod(n or 0 for n in var.shape) for var in dense)
    if room < 0:
        raise Error("the dense parameters are over the 2 GB that an ONNX file holds")
    lookups = [op for op in ops if op.type == "lookup" and op.inputs[0] in tables]
    inside = _fitting(tables, lookups, min(room, max_table_bytes))
    models = _models(checkpoint, fetch, inside, [x for x in lookups if x.inputs[0] not in inside])

    model_names = [path.name, f"{path.stem}.ids.onnx"][: len(models)]
    beside = {
        f"{path.stem}.{quote(table, safe='')}.parquet": tables[table]
        for table in sorted(tables.keys() - inside.keys())
    }
    with drafting(path.parent) as draft:
        for name, rows in beside.items():
            rows.write_parquet(draft(name))
        for name, model in reversed(list(zip(model_names, models, strict=True))):  # the model last
            model.graph.write(draft(name), metadata)
    return [path.with_name(name) for name in (*model_names, *beside)]
