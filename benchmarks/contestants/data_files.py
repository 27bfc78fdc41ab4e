"""The same click logs in each format that benchmarks/files.py reads, written when first needed."""

import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import cleave

NUMERIC, CATEGORICAL = 13, 26
COLUMNS = [
    "label",
    *(f"I{i + 1}" for i in range(NUMERIC)),
    *(f"C{i + 1}" for i in range(CATEGORICAL)),
]
WIDE_ROWS = 2000


class DataFiles:
    def __init__(self, folder: Path, rows: int) -> None:
        self.folder, self.rows = folder, rows
        folder.mkdir(parents=True, exist_ok=True)
        held = pyarrow.parquet.read_metadata(self.path("logs.parquet")).num_rows
        if held != rows:
            sys.exit(f"the files in {folder} have {held:,} rows, not {rows:,}: name another folder")

    def path(self, name: str) -> Path:
        writers = {
            "logs.parquet": self._write_parquet,
            "logs.csv": lambda path: self._write_csv(path, "none"),
            "quoted.csv": lambda path: self._write_csv(path, "needed"),
            "logs.csv.gz": self._write_gzip,
            "logs.jsonl": self._write_json_lines,
            "logs.vw": self._write_vw,
            "wide-100.csv": lambda path: _write_wide(path, 100),
            "wide-1000.csv": lambda path: _write_wide(path, 1000),
        }
        path = self.folder / name
        if not path.exists():
            print(f"writing {path}", file=sys.stderr)
            # So that an interrupted run leaves no short file for the next.
            with tempfile.TemporaryDirectory(dir=self.folder) as drafts:
                writers[name](Path(drafts, name))
                Path(drafts, name).rename(path)
        return path

    def _table(self) -> pa.Table:
        return pyarrow.parquet.read_table(self.path("logs.parquet"))

    def _write_parquet(self, path: Path) -> None:
        text = path.with_suffix(".tsv")
        cleave.write_click_logs(text, rows=self.rows, seed=5)
        table = pyarrow.csv.read_csv(
            text,
            pyarrow.csv.ReadOptions(column_names=COLUMNS),
            pyarrow.csv.ParseOptions(delimiter="\t"),
        )
        pyarrow.parquet.write_table(table, path, row_group_size=100_000)

    def _write_csv(self, path: Path, quoting: str) -> None:
        pyarrow.csv.write_csv(self._table(), path, pyarrow.csv.WriteOptions(quoting_style=quoting))

    def _write_gzip(self, path: Path) -> None:
        with self.path("logs.csv").open("rb") as text, gzip.open(path, "wb", 1) as out:
            shutil.copyfileobj(text, out)

    def _write_json_lines(self, path: Path) -> None:
        with path.open("w") as out:
            for batch in self._table().to_batches(10_000):
                out.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())

    def _write_vw(self, path: Path) -> None:
        """Vowpal Wabbit is given its numbers ready scaled, and labels of -1 and 1."""
        with self.path("logs.csv").open() as lines, path.open("w") as out:
            next(lines)
            for line in lines:
                label, *cells = line.rstrip("\n").split(",")
                numbers = enumerate(cells[:NUMERIC])
                scaled = (f"{i}:{min(float(cell), 100) / 100:g}" for i, cell in numbers if cell)
                ids = filter(None, cells[NUMERIC:])
                print(" ".join([str(2 * int(label) - 1), "|i", *scaled, "|c", *ids]), file=out)


def _write_wide(path: Path, columns: int) -> None:
    """Numeric and categorical columns take turns."""
    with path.open("w") as out:
        print("label", *(f"f{i}" for i in range(columns)), sep=",", file=out)
        for number, row in enumerate(
            np.random.default_rng(0).integers(50, size=(WIDE_ROWS, columns))
        ):
            cells = (f"v{x}" if i % 2 else f"{x}.5" for i, x in enumerate(row.tolist()))
            print(",".join([str(number % 2), *cells]), file=out)
