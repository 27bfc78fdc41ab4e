"""The time and memory that a pserver takes to save and load a large table."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import workload as w
from cleave_costs import trainer_and_pserver
from pserver_process import peak_bytes

ROWS = 10_000_000
BYTES = ROWS * (8 + 2 * 4 * w.DIM)  # ids, rows and Adagrad's slots
PATTERN = np.random.default_rng(0).random((10_000, w.DIM), dtype=np.float32)


def seconds(call, *arguments):
    start = time.monotonic()
    call(*arguments)
    return time.monotonic() - start


def present_bytes(pid):
    """Also makes that the peak."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_bytes(pid)


def check_rows(trainer):
    if trainer.row_count("table") != ROWS:
        raise SystemExit(f"the table has {trainer.row_count('table')} rows, not {ROWS}")
    ids = np.arange(0, ROWS, 1009)
    np.testing.assert_array_equal(trainer.read("table", ids=ids), PATTERN[ids % len(PATTERN)])


@contextlib.contextmanager
def full_table(args):
    with trainer_and_pserver(args) as (trainer, pid):
        for first in range(0, ROWS, len(PATTERN)):
            trainer.write("table", PATTERN, ids=np.arange(first, first + len(PATTERN)))
        yield trainer, pid
        check_rows(trainer)


def write(args, folder):
    """The peer: as many bytes, from one small buffer, to one file."""
    piece = memoryview(os.urandom(1 << 20))

    def write_and_sync():
        with (folder / "plain").open("wb") as file:
            for done in range(0, BYTES, len(piece)):
                file.write(piece[: BYTES - done])
            file.flush()
            os.fsync(file.fileno())

    return seconds(write_and_sync)


def save(args, folder):
    with full_table(args) as (trainer, _):
        return seconds(trainer.save, folder)


@contextlib.contextmanager
def restarted(args, folder):
    """A new job, and the memory of the pserver that saved. Its files are not cached."""
    with full_table(args) as (trainer, pid):
        held = present_bytes(pid)
        trainer.save(folder)
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with trainer_and_pserver(args) as (trainer, pid):
        yield trainer, pid, held
        check_rows(trainer)


def load(args, folder):
    with restarted(args, folder) as (trainer, _, _):
        return seconds(trainer.load, folder)


def save_memory(args, folder):
    with full_table(args) as (trainer, pid):
        held = present_bytes(pid)
        trainer.save(folder)
        return peak_bytes(pid) / held


def load_memory(args, folder):
    with restarted(args, folder) as (trainer, pid, held):
        trainer.load(folder)
        return peak_bytes(pid) / held


if __name__ == "__main__":
    costs = {cost.__name__: cost for cost in (write, save, load, save_memory, load_memory)}
    parser = w.argument_parser(__doc__)
    parser.add_argument("cost", choices=costs)
    parser.set_defaults(mode="sync")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        w.report(value=costs[arguments.cost](arguments, Path(scratch)))
