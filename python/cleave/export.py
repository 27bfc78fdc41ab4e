"""Writes a trained model in a form that other runtimes serve."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from cleave import _storage
from cleave._core import Checkpoint, Error, Variable


def export_onnx(
    checkpoint: Checkpoint | str | os.PathLike[str],
    path: str | os.PathLike[str],
    fetch: Iterable[str | Variable] | str | Variable = "prediction",
    *,
    max_table_bytes: int = 1 << 30,
    metadata: Mapping[str, str] | None = None,
) -> list[Path]:
    """Writes an ONNX model that gives what `Trainer.predict` gives for `fetch`.

    A list per sample becomes the two arrays NAME.values and NAME.offsets. Tables go into the model,
    smallest first, while they fit `max_table_bytes` together. Each of the others is written beside
    it as Parquet, along with a model that says which of their rows a batch needs.

    Returns the files that were written, the model first.
    """
    # This loads NumPy and Protocol Buffers, which training from files does not need.
    from cleave._onnx.files import write_files

    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint)
    wanted = [fetch] if isinstance(fetch, str | Variable) else fetch
    names = list(dict.fromkeys(x.name if isinstance(x, Variable) else x for x in wanted))
    if not names:
        raise Error("export_onnx: fetch must name at least one variable")
    try:
        return write_files(
            checkpoint, _storage.path_of(path), names, max_table_bytes, metadata or {}
        )
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None
