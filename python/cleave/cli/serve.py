"""Answer requests for a run's predictions over HTTP and gRPC, and follow its saves."""

import argparse
import contextlib
import os
import resource
import sys
import time
from typing import Any

from cleave import _core
from cleave.cli._arguments import (
    WrongCall,
    add_memory,
    add_run,
    address,
    byte_count,
    given,
    number_between,
    whole_number,
)
from cleave.cli._run_folder import RunFolder, has_save
from cleave.cli._serving import interrupted_once
from cleave.cluster import Cluster

_DEAD_SECONDS = 5
_OPTIONS = (
    *("listen", "name", "threads", "refresh_seconds"),
    *("max_bytes", "max_rows", "max_requests", "max_connections", "timeout_seconds"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual = _core.ModelServerOptions()
    add_run(parser)
    parser.add_argument(
        "--listen",
        type=address,
        metavar="HOST:PORT",
        help="port 0 picks a free one; the address is printed on stdout. Beyond loopback, set "
        f"CLEAVE_SERVE_TOKEN (default: {usual.listen})",
    )
    parser.add_argument(
        "--name", help="the model's, in the Open Inference Protocol (default: the folder's)"
    )
    parser.add_argument(
        "--threads",
        type=whole_number(1, 1024),
        metavar="N",
        help="requests that are computed at once (default: one for each core)",
    )
    parser.add_argument(
        "--wait", action="store_true", help="wait for a run that does not exist yet"
    )
    following = parser.add_mutually_exclusive_group()
    following.add_argument(
        "--refresh-seconds",
        type=number_between(0, 1e6),
        metavar="S",
        help=f"how often to look for a new save (default: {usual.refresh_seconds})",
    )
    following.add_argument(
        "--no-refresh",
        action="store_const",
        const=0.0,
        dest="refresh_seconds",
        help="keep to the save that is the newest now",
    )
    parser.add_argument("--int8", action="store_true", help="hold the tables' rows in 8 bits")
    parser.add_argument(
        "--pservers",
        nargs="+",
        type=address,
        metavar="HOST:PORT",
        help="processes of cleave pserver that hold the tables, for this server alone",
    )
    add_memory(parser, "this process")
    limits = parser.add_argument_group("limits, past which a request is refused")
    limits.add_argument(
        "--max-bytes",
        type=byte_count,
        metavar="SIZE",
        help=f"of a request (default: {usual.max_bytes >> 20}M)",
    )
    for name, meaning in (
        ("rows", "of a request"),
        ("requests", "that wait or are computed"),
        ("connections", "that are open"),
    ):
        limits.add_argument(
            f"--max-{name}",
            type=whole_number(1),
            metavar="N",
            help=f"{meaning} (default: {getattr(usual, f'max_{name}')})",
        )
    limits.add_argument(
        "--timeout-seconds",
        type=number_between(0, 1e6),
        metavar="S",
        help=f"to send a request, or to take its answer (default: {usual.timeout_seconds:g})",
    )


def run(args: argparse.Namespace) -> None:
    options = _core.ModelServerOptions()
    for name, value in given(args, _OPTIONS).items():
        setattr(options, name, value)
    # Requests wait for a dead pserver until it is given up.
    patience: dict[str, Any] = (
        {} if "CLEAVE_DEAD_SECONDS" in os.environ else {"dead_seconds": _DEAD_SECONDS}
    )
    cluster = Cluster(args.pservers, **patience).compiled() if args.pservers else None
    options.memory = _core.PredictorMemory(args.memory_limit, args.spill, args.int8, cluster)
    _allow_all_open_files()
    # To be stopped is how a server ends, so that is no failure.
    with (
        contextlib.ExitStack() as stack,
        contextlib.suppress(KeyboardInterrupt),
        interrupted_once(),
    ):
        folder = RunFolder(args.run_folder)
        if args.wait or folder.job.is_file():
            _wait_for_a_save(folder)
        RunFolder.trained(folder.path)
        if folder.log_columns():
            raise WrongCall(
                f"{folder.path} finds a user's next items, which cleave recommend prints"
            )
        server = _core.ModelServer(folder.path, options)
        stack.callback(server.stop)
        print(server.address, flush=True)
        while True:
            time.sleep(0.2)  # a signal that reaches another thread does not end the sleep


def _allow_all_open_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _wait_for_a_save(folder: RunFolder) -> None:
    if not has_save(folder.checkpoint):
        print(f"waiting for the first save of {folder.path}", file=sys.stderr)
    while not has_save(folder.checkpoint):
        time.sleep(0.05)
