"""Times reading and whole commands, beside pyarrow, Vowpal Wabbit and an earlier Cleave."""

import argparse
import compileall
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pyarrow.csv
import pyarrow.dataset  # which read_table would load while it is timed
import pyarrow.json
import pyarrow.parquet
from tabulate import tabulate

import cleave
from cleave.cli._arguments import whole_number
from contestants.data_files import DataFiles

BATCH_SIZE = 1024
TRAINERS = 16
PYARROW_READERS = {
    ".csv": pyarrow.csv.read_csv,
    ".gz": pyarrow.csv.read_csv,
    ".jsonl": pyarrow.json.read_json,
    ".parquet": pyarrow.parquet.read_table,
}
# A child's peak memory starts at its parent's, so a small process in between measures it, in KiB.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def timed(call: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    call()
    return clock() - start


def output_of(*words: object, python: Sequence[str] = (sys.executable,)) -> str:
    command = [*python, "-m", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def expect_rows(what: str, got: int, expected: float, slack: float = 0) -> None:
    if abs(got - expected) > slack * expected:
        sys.exit(f"{what} gave {got:,} rows, not {expected:,.0f}")


def read(path: Path, rows: int, trainers: int = 1) -> float:
    schema = cleave.Schema.infer(path, label="label")

    def work() -> None:
        data = schema.dataset(path, batch_size=BATCH_SIZE, shuffle=True)
        got = sum(len(feed["label"]) for feed in data.batches(0, trainers))
        expect_rows(
            f"reading {path}", got, rows / trainers, slack=BATCH_SIZE * (trainers - 1) / rows
        )

    return timed(work)


def read_share(path: Path, rows: int) -> float:
    return read(path, rows, TRAINERS)


def read_with_pyarrow(path: Path, rows: int) -> float:
    reader = PYARROW_READERS[path.suffix]
    return timed(lambda: expect_rows(f"pyarrow on {path}", reader(path).num_rows, rows))


def first_in_a_process(function: Callable[[Path, int], float]) -> Callable[[Path, int], float]:
    """As a user's script reads a file: once, into memory that it has yet to get from the system."""

    def run(path: Path, rows: int) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, path, rows).result()

    return run


def train(path: Path, rows: int) -> float:
    def work() -> None:
        result = output_of("cleave", "train", "--data", path, "--model", "logistic", "--json")
        expect_rows(f"training on {path}", json.loads(result)["samples"], rows)

    return timed(work)


def train_with_vw(path: Path, _rows: int) -> float:
    options = ("-b", 24, "--loss_function", "logistic", "--quiet")
    return timed(lambda: output_of("vowpalwabbit", "-d", path, *options))


def infer(path: Path, _rows: int) -> float:
    return timed(lambda: cleave.Schema.infer(path, label="label"), time.process_time)


class Installation:
    """The `cleave` of some Python. It predicts and exports with a run that it trained itself."""

    def __init__(self) -> None:
        self.python = sys.executable
        self._runs: dict[Path, tempfile.TemporaryDirectory[str]] = {}

    def _run_of(self, path: Path) -> Path:
        if path not in self._runs:
            self._runs[path] = folder = tempfile.TemporaryDirectory()
            output_of("cleave", "train", "--data", path, "--out", folder.name, python=[self.python])
        return Path(self._runs[path].name)

    def _export(self, path: Path, *wrapper: str) -> str:
        run = self._run_of(path)
        return output_of("cleave", "export", run, run / "m.onnx", python=[*wrapper, self.python])

    def predict(self, path: Path, rows: int) -> float:
        words = ("cleave", "predict", self._run_of(path), "--data", path)

        def work() -> None:
            lines = output_of(*words, python=[self.python]).count("\n")
            expect_rows(f"predicting {path}", lines, rows)

        return timed(work)

    def export(self, path: Path, _rows: int) -> float:
        self._run_of(path)
        return timed(lambda: self._export(path))

    def export_peak_megabytes(self, path: Path, _rows: int) -> float:
        return int(self._export(path, sys.executable, "-c", PRINT_PEAK).split()[-1]) * 1024 / 1e6

    def export_file_megabytes(self, path: Path, _rows: int) -> float:
        return sum(Path(name).stat().st_size for name in self._export(path).splitlines()) / 1e6


OURS, BASELINE = Installation(), Installation()

# A function that gives a figure, as a rule seconds, and the name of its file.
Run = tuple[Callable[[Path, int], float], str]


@dataclass(frozen=True)
class Ratio:
    """The figure of `over` divided by that of `under`."""

    title: str
    over: Run
    under: Run
    least: float | None = None
    most: float | None = None

    @property
    def target(self) -> str:
        if self.least is not None:
            return f"at least {self.least:g}"
        return "none" if self.most is None else f"at most {self.most:g}"

    def is_met(self, value: float) -> bool:
        return (self.least is None or value >= self.least) and (
            self.most is None or value <= self.most
        )


def reading(what: str, name: str, least: float | None = None) -> Ratio:
    return Ratio(f"{what}: speed over pyarrow", (read_with_pyarrow, name), (read, name), least)


def training(what: str, name: str) -> Ratio:
    title = f"logistic regression from {what}: speed over Vowpal Wabbit"
    return Ratio(title, (train_with_vw, "logs.vw"), (train, name), least=3)


RATIOS = {
    "csv": reading("plain CSV", "logs.csv", 1.2),
    "quoted": reading("quoted CSV", "quoted.csv", 1.2),
    "parquet": Ratio(
        "Parquet, in a new process: speed over pyarrow",
        (first_in_a_process(read_with_pyarrow), "logs.parquet"),
        (first_in_a_process(read), "logs.parquet"),
        least=0.7,
    ),
    "parquet-again": reading("Parquet, read again", "logs.parquet", 0.7),
    "gzip": reading("gzip CSV", "logs.csv.gz"),
    "jsonl": reading("JSON lines", "logs.jsonl"),
    "train-csv": training("CSV", "logs.csv"),
    "train-parquet": training("Parquet", "logs.parquet"),
    "share": Ratio(
        f"a trainer's reading time among {TRAINERS} over alone",
        (read_share, "logs.csv"),
        (read, "logs.csv"),
        most=0.15,
    ),
    "wide": Ratio(
        "time to infer 1,000 columns over 100",
        (infer, "wide-1000.csv"),
        (infer, "wide-100.csv"),
        most=12,
    ),
    "export-memory": Ratio(
        "cleave export: peak memory over its file, in MB",
        (OURS.export_peak_megabytes, "logs.csv"),
        (OURS.export_file_megabytes, "logs.csv"),
        most=1.5,
    ),
}
BESIDE_BASELINE = {
    name: Ratio(
        f"cleave {name}: speed over the baseline",
        (getattr(BASELINE, name), "logs.csv"),
        (getattr(OURS, name), "logs.csv"),
        least=2.5,
    )
    for name in ("predict", "export")
}


def measure(runs: list[Run], files: DataFiles, rounds: int) -> dict[Run, list[float]]:
    """Each round has every run once. One more comes first, to fill the caches."""
    paths = {name: files.path(name) for _, name in runs}
    seconds: dict[Run, list[float]] = {run: [] for run in runs}
    for number in range(rounds + 1):
        print(f"round {number} of {rounds}" if number else "warming up", file=sys.stderr)
        for (function, name), values in seconds.items():
            values.append(function(paths[name], files.rows))
    return {run: values[1:] for run, values in seconds.items()}


def report(ratios: dict[str, Ratio], seconds: dict[Run, list[float]]) -> bool:
    """Prints the table, and says whether every target is met."""
    rows, all_met = [], True
    for name, ratio in ratios.items():
        over, under = (statistics.median(seconds[run]) for run in (ratio.over, ratio.under))
        each = [a / b for a, b in zip(seconds[ratio.over], seconds[ratio.under], strict=True)]
        met = ratio.is_met(over / under)
        all_met &= met
        figure = f"{over / under:.2f} ({min(each):.2f}-{max(each):.2f})"
        target = ratio.target + ("" if met else ": MISSED")
        rows.append([name, ratio.title, f"{over:.3f} / {under:.3f}", figure, target])
    headers = ["Row", "Measure", "Medians", "Ratio (range by round)", "Target"]
    print(tabulate(rows, headers, "github", disable_numparse=True))
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    known = RATIOS | BESIDE_BASELINE
    add("--only", nargs="+", choices=known, help="(default: all)")
    add("--baseline", metavar="PYTHON", help="one that has an earlier Cleave, to compare with")
    add("--rounds", type=whole_number(1), default=5, help="(default: 5)")
    add("--rows", type=whole_number(1), default=1_000_000, help="(default: a million)")
    add(
        "--folder",
        type=Path,
        default=Path(__file__).resolve().parents[1] / "build/files",
        metavar="DIR",
        help="keeps the data files for later runs (default: build/files)",
    )
    args = parser.parse_args()
    # pip has done this for the peers, but a checkout may have no bytecode.
    compileall.compile_dir(Path(cleave.__file__).parent, quiet=2)
    ratios = {name: known[name] for name in args.only or (known if args.baseline else RATIOS)}
    if args.baseline:
        BASELINE.python = args.baseline
    elif ratios.keys() & BESIDE_BASELINE.keys():
        parser.error(f"{' and '.join(BESIDE_BASELINE)} need --baseline")
    # Users do not have it, and it would slow down a baseline that prints a line at a time.
    os.environ.pop("PYTHONUNBUFFERED", None)
    runs = [run for ratio in ratios.values() for run in (ratio.over, ratio.under)]
    seconds = measure(runs, DataFiles(args.folder, args.rows), args.rounds)
    return 0 if report(ratios, seconds) else 1


if __name__ == "__main__":
    sys.exit(main())
