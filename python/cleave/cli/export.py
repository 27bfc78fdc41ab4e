"""Write a run's model as ONNX."""

import argparse
import json
from pathlib import Path

import cleave
from cleave.cli._arguments import add_json, add_run
from cleave.cli._run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("path", type=Path, metavar="FILE", help="such as model.onnx")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    folder = RunFolder.trained(args.run_folder)
    metadata = {"cleave.schema": folder.read_schema().to_json()}
    written = cleave.export_onnx(folder.checkpoint, args.path, ["prediction"], metadata=metadata)
    files = [str(path) for path in written]
    print(json.dumps({"files": files}) if args.json else "\n".join(files))
