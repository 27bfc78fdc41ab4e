"""Decides which tables go into a model, and writes it with whatever goes beside it."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from cleave._core import Checkpoint, Error, Op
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

    # Nothing is replaced until all is written, and the model itself last.
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        names = [path.name, f"{path.stem}.ids.onnx"][: len(models)]
        for name, model in zip(names, models, strict=True):
            Path(folder, name).write_bytes(model.graph.serialized(metadata))
        for table in sorted(tables.keys() - inside.keys()):
            names.append(f"{path.stem}.{quote(table, safe='')}.parquet")
            tables[table].write_parquet(Path(folder, names[-1]))
        for name in reversed(names):
            Path(folder, name).replace(path.with_name(name))
    return [path.with_name(name) for name in names]
