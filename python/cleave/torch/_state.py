"""What a `state_dict` holds of a table: its rows, or else a stamp that stands for them."""

import secrets
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from cleave._core import Error
from cleave.torch._tables import Table, Tables

ROWS, STAMP = "weight", "rows_stamp"
MOST_BYTES = 1 << 30  # of all the rows in one state_dict, since a worker must have room for them

_copies = WeakIdKeyDictionary()


def is_entry_of_table(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value in _copies


def entry_of(tables: Tables, table: Table, others: Mapping[str, Any]) -> tuple[str, torch.Tensor]:
    room = MOST_BYTES - sum(each.nbytes for each in others.values() if is_entry_of_table(each))
    # A change to a copy would be lost, and PyTorch refuses one to a tensor of inference mode.
    with torch.inference_mode():
        if tables.copies_rows and table.size is not None and table.size * table.dim * 4 <= room:
            key, value = ROWS, tables.read_all(table)
        else:
            tables.finish_step()
            key, value = STAMP, torch.tensor(_stamp_of(table), device="cpu")
    _copies[value] = None
    return key, value


def _stamp_of(table: Table) -> list[int]:
    if table.stamp is None:
        table.stamp = secrets.randbits(63)
    return [zlib.crc32(table.name.encode()), table.stamp]


def expect_rows(tables: Tables, table: Table, stamp: torch.Tensor | None) -> None:
    """For a state_dict without the rows. They can be restored before it is loaded, or after."""
    if tables.repeats_start_up():
        return
    tables.finish_step()
    own = _stamp_of(table)
    given = [own[0], None] if stamp is None else stamp.tolist()
    if given[0] != own[0]:
        raise Error(
            f"cannot load another table's rows into '{table.name}': a state_dict has no rows of a "
            "table that is unbounded or very large. Use cleave.torch.save and cleave.torch.load"
        )
    table.lacks_rows = given != own and table.trains and not table.is_restored
