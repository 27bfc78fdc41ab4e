"""Starts `cleave serve` and MLServer on loopback, and loads them with wrk."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

INFER = "/v2/models/m/infer"
CLEAVE = [sys.executable, "-m", "cleave"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

# It posts the lines of a file in turn.
WRK_SCRIPT = """
local requests, sent = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    table.insert(requests, wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body))
  end
end
function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
function done(summary, latency)
  local e = summary.errors
  print(summary.requests, summary.duration / 1e6, latency:percentile(99) / 1e3,
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


class Server(NamedTuple):
    url: str
    pid: int


class Load(NamedTuple):
    requests: float
    seconds: float
    p99_ms: float
    failures: float


def post(url: str, body: object) -> tuple[int, Any]:
    sent = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, sent, {"Content-Type": "application/json"})
    try:
        with DIRECT.open(request, timeout=30) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def on_core(core: int | None) -> list[str]:
    """The start of a command that runs on that one of this process's cores."""
    return [] if core is None else ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[core])]


@contextlib.contextmanager
def running(command: Sequence[object], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def cleave_server(run: Path, core: int | None = None) -> Iterator[Server]:
    command = [*on_core(core), *CLEAVE, "serve", run, "--listen", "127.0.0.1:0", "--name", "m"]
    with running(command, stdout=subprocess.PIPE) as process:
        if not (address := process.stdout.readline().strip()):
            sys.exit("cleave serve did not start")
        yield Server(f"http://{address}", process.pid)


@contextlib.contextmanager
def mlserver(model: Path, environment: Path, core: int) -> Iterator[Server]:
    """Without its access log, and in one process, which on one core is its quickest."""
    folder = model.with_name("m")
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("mlserver_onnx.py"), folder)
    with socket.socket() as a, socket.socket() as b, socket.socket() as c:
        ports = {}
        for name, each in zip(("http_port", "grpc_port", "metrics_port"), (a, b, c), strict=True):
            each.bind(("127.0.0.1", 0))
            ports[name] = each.getsockname()[1]
    settings = {"host": "127.0.0.1", "debug": False, "parallel_workers": 0, "gzip_enabled": False}
    (folder / "settings.json").write_text(json.dumps(settings | ports))
    runtime = {"name": "m", "implementation": "mlserver_onnx.OnnxModel"}
    (folder / "model-settings.json").write_text(
        json.dumps(runtime | {"parameters": {"uri": str(model)}})
    )
    url = f"http://127.0.0.1:{ports['http_port']}"
    command = [*on_core(core), environment.resolve() / "bin/mlserver", "start", folder]
    with (
        (folder / "log").open("w") as log,
        running(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        deadline = time.monotonic() + 120
        while not _answers(f"{url}/v2/models/m/ready"):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"MLServer did not start:\n{Path(log.name).read_text()}")
            time.sleep(0.2)
        yield Server(url, process.pid)


def _answers(url: str) -> bool:
    with contextlib.suppress(OSError), DIRECT.open(url, timeout=5):
        return True
    return False


def load(
    url: str,
    bodies: Sequence[object],
    folder: Path,
    seconds: int,
    connections: int,
    core: int | None = None,
) -> Load:
    if not shutil.which("wrk"):
        sys.exit("this needs wrk: apt-get install wrk")
    script, lines = folder / "post.lua", folder / "bodies.jsonl"
    script.write_text(WRK_SCRIPT)
    lines.write_text("".join(json.dumps(body, separators=(",", ":")) + "\n" for body in bodies))
    options = ["-t1", f"-c{connections}", f"-d{seconds}", "--timeout", "10", "-s", script]
    printed = subprocess.check_output(
        [*on_core(core), "wrk", *options, url, "--", lines], text=True
    )
    return Load(*map(float, printed.splitlines()[-1].split()))
