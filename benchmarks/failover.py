"""Measures what a job loses when its processes die, freeze or move, and what its copies cost."""

import argparse
import contextlib
import itertools
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tabulate import tabulate

import cleave
from contestants import workload as w

HERE = Path(__file__).resolve().parent
TRAINERS = PSERVERS = 2
PLACES = 6
WARM_BYTES = 2 << 30
PATIENCE_SECONDS = 120

Figures = Iterator[tuple[str, float]]


def wait_until(condition: Callable[[], object], every: float = 0.05) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"the job has not gone on in {PATIENCE_SECONDS} s")
        time.sleep(every)


def environment(**variables: object) -> dict[str, str]:
    ours = [name for name in os.environ if name.startswith("CLEAVE_") and name != "CLEAVE_TOKEN"]
    inherited = {name: value for name, value in os.environ.items() if name not in ours}
    return inherited | {f"CLEAVE_{name.upper()}": str(value) for name, value in variables.items()}


class Job:
    """Two pservers and two sync trainers, which train on a full table until told to stop."""

    def __init__(self, stack: contextlib.ExitStack, rows: int, **variables: object) -> None:
        self._stack, self._rows = stack, rows
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._variables = variables | {"views": self._folder} if variables else {}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        self._log = self._folder / "steps"
        self._log.touch()
        self.pservers = [self.start_pserver(index) for index in range(PSERVERS)]
        self.trainers = [self.start_trainer(rank) for rank in range(TRAINERS)]
        self.train_for(2)

    def start(self, *arguments: object, **variables: object) -> subprocess.Popen[str]:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment(**variables)
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def start_pserver(self, index: int) -> subprocess.Popen[str]:
        place = ["--index", index, "--pservers", PSERVERS, "--rendezvous", self.address]
        return self.start("-m", "cleave", "pserver", *place)

    def start_trainer(self, rank: int) -> subprocess.Popen[str]:
        place = {"rendezvous": self.address, "trainers": TRAINERS, "rank": rank}
        script = HERE / "contestants/cleave_failover.py"
        return self.start(script, self._folder, self._rows, **place, **self._variables)

    def steps(self) -> np.ndarray:
        """When trainer 0 ended each step, and the step's number."""
        if self.trainers[0].poll():
            raise SystemExit("the job has failed")
        raw = self._log.read_bytes()
        return np.frombuffer(raw, count=len(raw) // 16 * 2).reshape(-1, 2)

    def train_for(self, seconds: float) -> None:
        """From when the steps go on."""
        before = len(self.steps())
        wait_until(lambda: len(self.steps()) > before + 5)
        time.sleep(seconds)

    def longest_step(self, start: float, end: float = float("inf")) -> float:
        times = self.steps()[:, 0]
        return float(np.diff(times)[(times[1:] > start) & (times[:-1] < end)].max())

    def finish(self) -> dict[str, float]:
        """Trainer 0's figures, and the steps that were taken twice or lack their samples."""
        (self._folder / "stop").touch()
        output, _ = self.trainers[0].communicate(timeout=PATIENCE_SECONDS)
        numbers = self.steps()[:, 1]
        figures = json.loads(output)
        repeated = len(numbers) - len(np.unique(numbers))
        return figures | {"lost": repeated + abs(figures["missing"])}


@contextlib.contextmanager
def running(rows: int, **variables: object) -> Iterator[Job]:
    with contextlib.ExitStack() as stack:
        yield Job(stack, rows, **variables)


def pause(job: Job, fault: str, strike: Callable[[], object]) -> Figures:
    start = time.monotonic()
    strike()
    job.train_for(3)
    longest = job.longest_step(start)
    figures = job.finish()
    if figures["failovers"] != 1:
        raise SystemExit(f"{fault} has led to {figures['failovers']} failovers")
    yield f"The pause after {fault}, s", longest
    yield "  steps lost", figures["lost"]


def kill(args: argparse.Namespace) -> Figures:
    with running(args.rows, copies=2) as job:
        yield "The longest step with no fault, s", job.longest_step(time.monotonic() - 1.5)
        yield from pause(job, "kill -9 of pserver 0", job.pservers[0].kill)


def freeze(args: argparse.Namespace) -> Figures:
    with running(args.rows, copies=2) as job:
        yield from pause(
            job, "a freeze of pserver 0", lambda: job.pservers[0].send_signal(signal.SIGSTOP)
        )


def overload(args: argparse.Namespace) -> Figures:
    with running(args.rows, copies=2) as job:
        start = time.monotonic()
        loops = [job.start("-c", "while True: pass") for _ in range(4 * (os.cpu_count() or 1))]
        job.train_for(args.seconds)
        for loop in loops:
            loop.kill()
        longest = job.longest_step(start)
        yield (
            f"False alarms in {args.seconds:g} s beside {len(loops)} busy loops",
            job.finish()["failovers"],
        )
        yield "  the longest step, s", longest


def trainer(args: argparse.Namespace) -> Figures:
    with running(args.rows) as job:
        yield from pause(job, "kill -9 of a trainer", job.trainers[1].kill)
    with running(args.rows) as job:

        def replace() -> None:
            job.trainers[1].kill()
            job.trainers[1].wait()
            new = job.start_trainer(1)
            assert new.stdout is not None
            new.stdout.readline()  # at its first step

        yield from pause(job, "kill -9 of a trainer that is replaced at once", replace)


def grow(args: argparse.Namespace) -> Figures:
    for copies in (1, 2):
        with running(args.rows, copies=copies, max_pservers=PLACES) as job:
            yield from grown(job, f"from 2 to 3 pservers with copies={copies}")


def holders(status: str) -> set[tuple[str, str]]:
    """Each place with each process that has a copy of it."""
    places = re.findall(r"pserver (\d+) is at (\S+), with (?:a backup at ([^\s;]+))?", status)
    return {(place, address) for place, *both in places for address in both if address}


def grown(job: Job, change: str) -> Figures:
    def view() -> str:
        return cleave.status(job.address).rpartition("\nview ")[2]

    before = holders(view())
    start = time.monotonic()
    job.start_pserver(1)
    latest, changed_at = "", start

    def has_settled() -> bool:
        nonlocal latest, changed_at
        if (now := view()) != latest or "being copied" in now or "has 3 pserver" not in now:
            latest, changed_at = now, time.monotonic()
        return time.monotonic() > changed_at + 2

    wait_until(has_settled, every=0.2)
    yield f"The longest step {change}, ms", 1000 * job.longest_step(start)
    yield "  its time, s", changed_at - start
    # The places have equal shares of the rows.
    yield "  rows that moved, % of all copies", 100 * len(holders(latest) - before) / len(before)
    yield "  steps lost", job.finish()["lost"]


def samples_a_second(data: Path, workload: str, **variables: object) -> float:
    launch = ["launch", "--trainers", str(TRAINERS), "--pservers", str(PSERVERS), "--"]
    script = [HERE / "contestants/cleave_train.py", data, workload, "--mode", "sync"]
    # A virtual machine is slow to touch memory that has long been free. Without this, the smaller
    # job of a pair would alone run in what the other has just freed.
    np.ones(WARM_BYTES, np.uint8)
    with tempfile.TemporaryDirectory() as views:
        run = subprocess.run(
            [sys.executable, "-m", "cleave", *launch, sys.executable, *script],
            env=environment(**variables, **{"views": views} if variables else {}),
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
    if run.returncode != 0:
        raise SystemExit(run.stderr)
    results = [json.loads(text) for text in re.findall(r"result (\{.*?\})", run.stdout)]

    def column(key: str) -> list[float]:
        return [result[key] for result in results if key in result]

    return sum(column("samples")) / (max(column("end")) - min(column("start")))


def speed_over_plain(args: argparse.Namespace, setting: str, **variables: object) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch)
        w.write_arrays(data, args.steps)
        for workload in w.HIDDEN:
            ratios = [
                samples_a_second(data, workload, **variables) / samples_a_second(data, workload)
                for _ in range(args.rounds)
            ]
            yield f"Speed with {setting} over without: {workload}", statistics.median(ratios)
            yield "  the lowest pair", min(ratios)
            yield "  the highest pair", max(ratios)


def copies(args: argparse.Namespace) -> Figures:
    return speed_over_plain(args, "copies=2", copies=2)


def places(args: argparse.Namespace) -> Figures:
    return speed_over_plain(args, f"max_pservers={PLACES}", max_pservers=PLACES)


PARTS = {part.__name__: part for part in (kill, freeze, overload, copies, grow, places, trainer)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--seconds", type=float, default=60, help="of the overload")
    parser.add_argument("--rounds", type=int, default=12, help="pairs of runs, for each speed")
    parser.add_argument("--steps", type=int, default=w.TIMED_STEPS, help="of each of those runs")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    figures = []
    for name, value in itertools.chain.from_iterable(PARTS[p](args) for p in args.parts or PARTS):
        print(f"{name}: {value:.3g}", file=sys.stderr)
        figures.append((name, value))
    print(tabulate(figures, ["Measure", "Value"], "github", floatfmt=".3g"))


if __name__ == "__main__":
    main()
