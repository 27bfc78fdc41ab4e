"""Serve one job's parameters, until its trainers have left."""

import argparse
import sys

from cleave.cli._arguments import WrongCall, add_memory, address, stored_path, whole_number
from cleave.cli._serving import serve_until_stopped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        type=address,
        metavar="HOST:PORT",
        help="port 0 picks a free one; the address is printed on stdout "
        "(default: what suits --rendezvous, or else 127.0.0.1:0)",
    )
    parser.add_argument(
        "--storage",
        type=stored_path,
        metavar="DIR",
        help="read and write checkpoints only in this folder",
    )
    add_memory(parser)
    parser.add_argument(
        "--threads",
        type=whole_number(1, 1024),
        metavar="N",
        help="(default: its share of the cores)",
    )
    parser.add_argument(
        "--drained-status",
        type=whole_number(0, 255),
        default=0,
        metavar="N",
        help="the exit status once SIGTERM or a resize has drained it (default: 0)",
    )
    group = parser.add_argument_group("for trainers that are given CLEAVE_RENDEZVOUS")
    group.add_argument(
        "--index", type=whole_number(0), metavar="I", help="this pserver's (default: 0)"
    )
    group.add_argument(
        "--pservers", type=whole_number(1), default=1, metavar="N", help="in all (default: 1)"
    )
    group.add_argument(
        "--rendezvous", type=address, metavar="HOST:PORT", help="the address of pserver 0"
    )
    group.add_argument(
        "--spare",
        action="store_true",
        help="join a running job, unless --index is below --pservers",
    )


def run(args: argparse.Namespace) -> None:
    if args.spare and args.rendezvous is None:
        raise WrongCall("--spare needs --rendezvous, the address of one of the job's pservers")
    if args.index is None:
        args.index = args.pservers if args.spare else 0
    if args.index >= args.pservers and not args.spare:
        raise WrongCall(f"--index {args.index} needs --pservers of {args.index + 1} or more")
    if args.index > 0 and args.rendezvous is None:
        raise WrongCall(f"--index {args.index} needs --rendezvous, the address of pserver 0")
    is_drained = serve_until_stopped(
        listen=args.listen,
        index=args.index,
        pservers=args.pservers,
        rendezvous=args.rendezvous,
        storage=args.storage,
        memory_limit=args.memory_limit,
        spill=args.spill,
        threads=args.threads,
        spare=args.spare,
        on_listening=lambda where: print(where, flush=True),
    )
    if is_drained:
        sys.exit(args.drained_status)
