"""Measures serving, with the DeepFM of `cleave train` on generated click logs.

rows: `predict_rows` on one raw row, over `predict` on its arrays.
requests: `cleave serve` on raw cells, beside MLServer and onnxruntime on their ready arrays.
soak: a server under load, with refreshes, bad requests and a trainer that is killed.
"""

import argparse
import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

import cleave
from cleave.cli._arguments import whole_number
from compare import install
from contestants import servers

COUNTS, CATEGORIES = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]
ASKED_ROWS, CONNECTIONS = 2000, 8
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
BAD_REQUESTS = (
    *({"rows": [{"I1": "many"}]}, {"rows": [{"C1": [1, 2]}]}, {"rows": [{"c99": 1}]}),
    *({"rows": [{}] * 10_001}, b'{"rows": [', b"[" * 5000 + b"]" * 5000, b"\xff" * 100_000),
)

Row = dict[str, Any]


def raw_rows(logs: Path) -> list[Row]:
    """As a client would have them, with None for a missing cell."""
    rows = []
    with logs.open() as lines:
        for line in itertools.islice(lines, ASKED_ROWS):
            cells = line.rstrip("\n").split("\t")[1:]
            values = [int(cell) if cell else None for cell in cells[: len(COUNTS)]]
            values += [cell or None for cell in cells[len(COUNTS) :]]
            rows.append(dict(zip(COUNTS + CATEGORIES, values, strict=True)))
    return rows


def training(logs: Path, run: Path) -> list[str]:
    return [*servers.CLEAVE, "train", "--model", "deepfm", "--data", str(logs), "--out", str(run)]


@functools.cache
def trained(logs: Path) -> Path:
    subprocess.run(training(logs, run := logs.with_name("run")), check=True, **QUIET)
    return run


def arrays_of(logs: Path, size: int) -> list[dict[str, np.ndarray]]:
    """The batches of a dataset, which has the same rows as `raw_rows`."""
    schema = cleave.Schema.from_json((trained(logs) / "schema.json").read_text())
    data = schema.dataset(logs, labelled=False, batch_size=size)
    return list(itertools.islice(data.batches(), ASKED_ROWS // size))


def in_batches(rows: list[Row], size: int) -> list[list[Row]]:
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def microseconds(call: Callable[[Any], object], arguments: Sequence[object]) -> float:
    start = time.perf_counter()
    for each in arguments:
        call(each)
    return (time.perf_counter() - start) / len(arguments) * 1e6


def measure_rows(logs: Path, args: argparse.Namespace) -> None:
    predictor, table = cleave.Predictor(trained(logs), "prediction"), []
    for size in (1, 100):
        rows, arrays = in_batches(raw_rows(logs), size), arrays_of(logs, size)
        calls = [(predictor.predict_rows, rows), (predictor.predict, arrays)]
        np.testing.assert_array_equal(*(call(given[0])["prediction"] for call, given in calls))
        times = [[microseconds(*each) for each in calls] for _ in range(5 * args.rounds)]
        raw, ready = np.median(times, axis=0)
        table.append([size, raw, ready, raw / ready])
    headers = ("Rows", "predict_rows, µs", "predict, µs", "Ratio")
    print(tabulate(table, headers, "github", floatfmt=".2f"))
    print("The target is 1.5 or less, for one row")


def tensors_of(feed: dict[str, np.ndarray]) -> dict[str, Any]:
    datatypes = {"ids": "INT64", "dense": "FP32"}
    # A float32 has fewer digits than the double that `tolist` would give.
    data = {
        "ids": feed["ids"].ravel().tolist(),
        "dense": [float(str(x)) for x in feed["dense"].flat],
    }
    inputs = [
        {"name": name, "datatype": datatype, "shape": feed[name].shape, "data": data[name]}
        for name, datatype in datatypes.items()
    ]
    return {"inputs": inputs}


def columns_of(rows: list[Row]) -> dict[str, Any]:
    inputs = [
        {"name": name, "datatype": datatype, "shape": [len(rows)], "data": [r[name] for r in rows]}
        for names, datatype in ((COUNTS, "FP64"), (CATEGORIES, "BYTES"))
        for name in names
    ]
    return {"inputs": inputs}


def scores_from(url: str, body: object) -> list[float]:
    reply = servers.post(url, body)[1]
    return reply.get("predictions") or reply["outputs"][0]["data"]


def measure_requests(logs: Path, args: argparse.Namespace) -> None:
    """Each server has the first core, and wrk the last."""
    run, export, table = trained(logs), logs.with_name("model.onnx"), []
    cleave.export_onnx(run / "checkpoint", export, ["prediction"])
    print("Against", install("mlserver", environment := args.environments / "mlserver"))
    with servers.cleave_server(run, 0) as ours, servers.mlserver(export, environment, 0) as theirs:
        for size in (1, 100):
            batches, arrays = in_batches(raw_rows(logs), size), arrays_of(logs, size)
            ways = {
                "MLServer, ready arrays": (theirs.url + servers.INFER, [*map(tensors_of, arrays)]),
                "Cleave, raw rows": (ours.url + "/predict", [{"rows": each} for each in batches]),
                "Cleave, raw columns": (ours.url + servers.INFER, [*map(columns_of, batches)]),
            }
            scores = [scores_from(url, bodies[0]) for url, bodies in ways.values()]
            np.testing.assert_allclose(scores[1:], [scores[0]] * 2, atol=1e-5)
            loads = [
                [
                    servers.load(url, bodies, logs.parent, args.seconds, CONNECTIONS, core=-1)
                    for url, bodies in ways.values()
                ]
                for _ in range(args.rounds)
            ]
            if any(each.failures for own in loads for each in own):
                sys.exit(f"requests failed: {loads}")
            rates = np.median([[e.requests / e.seconds for e in own] for own in loads], axis=0)
            tails = np.median([[each.p99_ms for each in own] for own in loads], axis=0)
            table += zip([size] * len(ways), ways, rates, rates / rates[0], tails, strict=True)
    headers = ("Rows", "Server", "Requests a second", "Ratio", "99th percentile, ms")
    print(tabulate(table, headers, "github", floatfmt=("", "", ",.0f", ".1f", ".2f")))
    print("The target is a ratio of 5, with a lower 99th percentile")


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


def soak(logs: Path, args: argparse.Namespace) -> None:
    run, rows = logs.with_name("soaked"), raw_rows(logs)
    bodies = [{"rows": each} for size in (1, 100) for each in in_batches(rows, size)[:200]]
    # Its tables have all their rows after the first epoch, so that memory can be flat.
    subprocess.run(training(logs, run), check=True, **QUIET)
    endless = [*training(logs, run), "--epochs", 10**6, "--checkpoint-seconds", 1, "--threads", 1]
    steps, memory, kills, bad, failures = [], [], 0, 0, 0
    with servers.cleave_server(run) as server, ThreadPoolExecutor(1) as pool:
        url = server.url + "/predict"
        loading = pool.submit(
            servers.load, url, bodies, logs.parent, args.soak_seconds, CONNECTIONS
        )
        while not loading.done():
            with servers.running(endless, **QUIET) as trainer:
                end = time.monotonic() + min(30, args.soak_seconds / 3)
                while time.monotonic() < end and not loading.done():
                    status, reply = servers.post(url, {"rows": rows[:3]})
                    failures += status != 200 or reply["step"] < max(steps[-1:], default=0)
                    steps += [reply["step"]] if status == 200 else []
                    for body in BAD_REQUESTS:
                        failures += servers.post(url, body)[0] // 100 != 4
                    bad += len(BAD_REQUESTS)
                    memory.append(resident_mib(server.pid))
                    time.sleep(0.2)
                if trainer.poll() is not None:
                    sys.exit("the trainer ended by itself")
            kills += 1
        load = loading.result()
    quarters = [statistics.median(each) for each in np.array_split(memory, 4)]
    print(f"{load.requests:,.0f} good requests and {bad:,} bad ones in {load.seconds:.0f} s")
    print(f"{len(set(steps))} steps were served, and the trainer was killed {kills} times")
    print(f"99th percentile: {load.p99_ms:.1f} ms. Failures: {load.failures + failures:.0f}")
    print(
        "MiB in each quarter:", *(f"{each:.0f}" for each in quarters), f"(most {max(memory):.0f})"
    )
    if load.failures or failures or len(set(steps)) < 2 or quarters[3] > 1.1 * quarters[1]:
        sys.exit("The target is missed: refreshes, no failure, and memory within a tenth")


def main() -> None:
    measures = {"rows": measure_rows, "requests": measure_requests, "soak": soak}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("measures", nargs="+", choices=measures)
    add("--samples", type=whole_number(ASKED_ROWS), default=100_000, help="to train on")
    add("--rounds", type=whole_number(1), default=3)
    add("--seconds", type=whole_number(1), default=5, help="of each round of requests")
    add("--soak-seconds", type=whole_number(6), default=600)
    add("--environments", type=Path, default=Path(__file__).parents[1] / "build/peers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cleave.write_click_logs(logs := Path(folder, "clicks.tsv"), rows=args.samples)
        for name in args.measures:
            measures[name](logs, args)


if __name__ == "__main__":
    main()
