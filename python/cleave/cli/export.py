"""Write a run's model as ONNX."""

import argparse
import json
from pathlib import Path

import cleave
from cleave.cli._arguments import WrongCall, add_json, add_run, byte_count, given
from cleave.cli._run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("path", type=Path, metavar="FILE", help="such as model.onnx")
    parser.add_argument(
        "--max-table-bytes",
        type=byte_count,
        metavar="SIZE",
        help="tables beyond this size in all go beside the model, as Parquet (default: 1G)",
    )
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    folder = RunFolder.trained(args.run_folder)
    if folder.owns(args.path):
        raise WrongCall(f"{args.path} is part of the run; choose another, such as model.onnx")
    metadata = {"cleave.schema": folder.read_schema().to_json()}
    options = given(args, ["max_table_bytes"])
    written = cleave.export_onnx(folder.checkpoint, args.path, metadata=metadata, **options)
    files = [str(path) for path in written]
    print(json.dumps({"files": files}) if args.json else "\n".join(files))
