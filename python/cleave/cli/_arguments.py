"""Argument types and options that several commands share."""

import argparse
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cleave import Error, _storage

MEMORY = ("memory_limit", "spill")


class WrongCall(Exception):
    """The arguments do not fit together."""


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the options that the user gave."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def spell(setting: object) -> str:
    if isinstance(setting, dict):
        return ",".join(f"{name}={value}" for name, value in setting.items())
    if isinstance(setting, list):
        return ",".join(map(str, setting))
    return "unset" if setting is None else str(setting)


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"expected a whole number from {least} to {most}, got {text!r}"
            )
        return int(text)

    return parse


def number_between(low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low < float(text) < high:
            limit = "" if high == math.inf else f" and below {high}"
            raise argparse.ArgumentTypeError(f"expected a number above {low}{limit}, got {text!r}")
        return float(text)

    return number


def byte_count(text: str) -> int:
    """Reads 1000000, 512M, 1.5GiB or 2gb. Every unit is a power of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.lower())
    count = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if not 0 < count < 2**63:
        raise argparse.ArgumentTypeError(f"expected a size such as 512M or 16G, got {text!r}")
    return count


def address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) >= 2**16:
        raise argparse.ArgumentTypeError(f"expected host:port, as in 127.0.0.1:7001, got {text!r}")
    return text


def add_mode(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--mode",
        choices=["sync", "async"],
        default="sync",
        help="sync merges all trainers' gradients at each step; async applies each on arrival "
        "(default: sync)",
    )
    parser.add_argument(
        "--max-lead",
        type=whole_number(0),
        metavar="STEPS",
        help="in async mode, how far a trainer may run ahead of the slowest",
    )


def add_processes(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--trainers", type=whole_number(1), metavar="N", help="trainer processes (default: 1)"
    )
    placement = parser.add_mutually_exclusive_group()
    placement.add_argument(
        "--pservers",
        type=whole_number(1),
        metavar="N",
        help="pserver processes (default: 1, or 2 with --copies 2)",
    )
    placement.add_argument(
        "--colocate", action="store_true", help="put a pserver inside each trainer process instead"
    )
    parser.add_argument(
        "--copies",
        type=int,
        choices=[1, 2],
        help="with 2, each pserver has a backup that takes over with no lost step (default: 1)",
    )
    parser.add_argument(
        "--max-pservers",
        type=whole_number(1, 1024),
        metavar="N",
        help="cut the values into N places, so that `cleave resize` can spread them over up to N",
    )
    parser.add_argument(
        "--restarts",
        type=whole_number(0),
        default=0,
        metavar="N",
        help="after a failure, start all processes again, at most this often (default: 0)",
    )
    add_memory(parser)


def copy_count(args: argparse.Namespace) -> int:
    text = str(args.copies or os.environ.get("CLEAVE_COPIES") or 1)
    if text not in ("1", "2"):
        raise WrongCall(f"CLEAVE_COPIES must be 1 or 2, not {text!r}")
    return int(text)


def pserver_count(args: argparse.Namespace) -> int:
    """Of the processes that `add_processes` asks for."""
    for option in given(args, MEMORY) if args.colocate else ():
        flag = option.replace("_", "-")
        raise WrongCall(f"--{flag} is for separate pservers, and cannot go with --colocate")
    copies = copy_count(args)
    asked = "--copies 2" if args.copies else "CLEAVE_COPIES=2"
    if copies > 1 and args.colocate:
        raise WrongCall(f"{asked} is for separate pservers, and cannot go with --colocate")
    if copies > 1 and args.pservers == 1:
        raise WrongCall(f"{asked} keeps each copy in another process: give --pservers 2 or more")
    if args.max_pservers and args.colocate:
        raise WrongCall("--max-pservers is for separate pservers, and cannot go with --colocate")
    count = 0 if args.colocate else args.pservers or copies
    if args.max_pservers and args.max_pservers < count:
        raise WrongCall(f"--max-pservers {args.max_pservers} is fewer than the {count} pservers")
    return count


def stored_path(text: str) -> Path:
    """On a file system, or in an object store."""
    try:
        return _storage.path_of(text)
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _folder(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected a folder, got an empty path")
    return os.path.abspath(text)  # noqa: PTH100


def add_memory(parser: argparse._ActionsContainer, holder: str = "a pserver") -> None:
    parser.add_argument(
        "--memory-limit",
        type=byte_count,
        metavar="SIZE",
        help=f"the most that the tables of {holder} may take, such as 16G",
    )
    parser.add_argument(
        "--spill",
        type=_folder,
        metavar="DIR",
        help="keep the rows beyond --memory-limit on this local disk, instead of stopping "
        "(the limit is then by default half of the free memory)",
    )


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_folder", type=stored_path, metavar="RUN", help="the --out of cleave train"
    )
