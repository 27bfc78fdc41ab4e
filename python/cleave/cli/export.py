"""Write a run's model as ONNX."""

import argparse
import contextlib
import json
import signal
from collections.abc import Iterator

import cleave
from cleave.cli._arguments import WrongCall, add_json, add_run, byte_count, given, stored_path
from cleave.cli._data import Names
from cleave.cli._run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("path", type=stored_path, metavar="FILE", help="such as model.onnx")
    parser.add_argument(
        "--fetch",
        nargs="+",
        action=Names,
        metavar="NAME",
        help="the outputs, such as query or item (default: prediction, or for events query)",
    )
    parser.add_argument(
        "--max-table-bytes",
        type=byte_count,
        metavar="SIZE",
        help="tables beyond this size in all go beside the model, as Parquet (default: 1G)",
    )
    add_json(parser)


@contextlib.contextmanager
def _stopping_as_by_ctrl_c() -> Iterator[None]:
    """So that a stopped export removes its drafts. A signal that is ignored stays so."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def run(args: argparse.Namespace) -> None:
    folder = RunFolder.trained(args.run_folder)
    if folder.owns(args.path):
        raise WrongCall(f"{args.path} is part of the run; choose another, such as model.onnx")
    metadata = {"cleave.schema": folder.read_schema().to_json()}
    options = given(args, ["max_table_bytes"])
    fetch = args.fetch or ["query" if folder.log_columns() else "prediction"]
    with _stopping_as_by_ctrl_c():
        written = cleave.export_onnx(
            folder.checkpoint, args.path, fetch, metadata=metadata, **options
        )
    files = [str(path) for path in written]
    print(json.dumps({"files": files}) if args.json else "\n".join(files))
