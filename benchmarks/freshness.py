"""Times the way from an event's line in a followed file to a served score that reflects it.

Each probe is an event with a new id. It has arrived once that id scores otherwise than an id that
no event has.
"""

import argparse
import itertools
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import cleave
from contestants import servers

COLUMNS = [f"c{i}" for i in range(25)]
HEADER = ",".join(["click", *COLUMNS]) + "\n"
TICK = 0.02
RANDOM = np.random.default_rng(0)


def lines_of(ids: np.ndarray) -> str:
    clicks = RANDOM.integers(2, size=(len(ids), 1))
    return "".join(",".join(map(str, row)) + "\n" for row in np.hstack([clicks, ids]).tolist())


def wait_until_trained(run: Path, samples: int, trainer: subprocess.Popen[str]) -> None:
    saves = run / "checkpoint"
    while not (saves / "manifest.json").exists() or cleave.Checkpoint(saves).samples < samples:
        if trainer.poll() is not None:
            raise SystemExit("the trainer has ended")
        time.sleep(0.2)


def reflected(url: str, probes: list[int]) -> list[int]:
    rows = [{"c0": probe} for probe in [-1, *probes]]
    unknown, *scores = servers.post(url, {"rows": rows})[1]["predictions"]
    return [probe for probe, score in zip(probes, scores, strict=True) if score != unknown]


def delays(url: str, log: Path, values: int, args: argparse.Namespace) -> list[float]:
    sent: dict[int, float] = {}
    found: list[float] = []
    start = time.monotonic()
    with log.open("w") as file:
        file.write(HEADER)
        for tick in itertools.count():
            if tick * TICK < args.seconds:
                ids = RANDOM.integers(values, size=(max(int(args.rate * TICK), 1), len(COLUMNS)))
                ids[0, 0] = values + tick
                file.write(lines_of(ids))
                file.flush()
                sent[values + tick] = time.monotonic()
            elif not sent:
                break
            elif tick * TICK > args.seconds + 60:
                raise SystemExit(f"{len(sent)} events were never served")
            found += [time.monotonic() - sent.pop(probe) for probe in reflected(url, list(sent))]
            time.sleep(max(start + (tick + 1) * TICK - time.monotonic(), 0))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the table")
    parser.add_argument("--rate", type=int, default=2000, help="events a second, with uniform ids")
    parser.add_argument("--seconds", type=float, default=120)
    args = parser.parse_args()
    values = args.rows // len(COLUMNS)
    with tempfile.TemporaryDirectory() as folder:
        logs, run = Path(folder, "logs"), Path(folder, "run")
        logs.mkdir()
        every_id = np.repeat(np.arange(values)[:, None], len(COLUMNS), axis=1)
        (logs / "first.csv").write_text(HEADER + lines_of(every_id))
        training = [*servers.CLEAVE, "train", "--data", logs, "--follow", "--out", run]
        training += ["--model", "deepfm", "--label", "click", "--categorical", ",".join(COLUMNS)]
        with servers.running(training, stderr=subprocess.DEVNULL) as trainer:
            wait_until_trained(run, values, trainer)
            checkpoint = cleave.Checkpoint(run / "checkpoint")
            tables = [name for name in checkpoint.names if checkpoint.program[name].kind == "table"]
            rows = max(map(checkpoint.row_count, tables))
            del checkpoint
            with servers.cleave_server(run) as server:
                seconds = delays(server.url + "/predict", logs / "live.csv", values, args)
    median, tail, most = np.percentile(seconds, [50, 99, 100])
    print(f"{len(seconds):,} probes at {rows:,} rows, in {args.rate:,} events a second")
    print(f"Median {median:.2f} s, 99th percentile {tail:.2f} s (target 2), longest {most:.2f} s")


if __name__ == "__main__":
    main()
