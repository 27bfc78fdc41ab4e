"""The options with which `cleave launch` prints manifests instead of starting processes."""

import argparse
import json
import re
from collections.abc import Sequence

import cleave
from cleave._launcher.kubernetes import KubernetesJob
from cleave._launcher.roles import Memory
from cleave.cli._arguments import WrongCall, byte_count, copy_count, given, pserver_count

_OPTIONS = (
    *("image", "volume_path", "volume_claim", "volume_size", "store", "store_secret"),
    *("trainer_resources", "pserver_resources"),
)
_REQUEST = re.compile(r"\w[\w./-]*=\d*\.?\d+(?:[mkMGTPE]|[KMGTPE]i)?", re.ASCII)


def _requests(text: str) -> dict[str, str]:
    if not all(map(_REQUEST.fullmatch, text.split(","))):
        raise argparse.ArgumentTypeError(
            f"expected a list such as cpu=4,memory=16Gi,nvidia.com/gpu=1, got {text!r}"
        )
    return dict(each.split("=") for each in text.split(","))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Kubernetes")
    add = group.add_argument
    add("--kubernetes", metavar="NAME", help="start nothing, and print a job of this name")
    add("--image", help="with Cleave and the command's files in it")
    add("--volume-path", metavar="DIR", help="where pods see the volume (default: /checkpoints)")
    for role, memory in (("trainer", "2Gi"), ("pserver", "2Gi plus --memory-limit")):
        told = f"what each {role}'s pod asks for (default: cpu=1,memory={memory})"
        add(f"--{role}-resources", type=_requests, metavar="NAME=AMOUNT,...", help=told)
    add("--store-secret", metavar="NAME", help="a Secret that exists, with the AWS_ variables")
    add = group.add_mutually_exclusive_group().add_argument
    add("--volume-claim", metavar="NAME", help="a ReadWriteMany claim that exists")
    add("--volume-size", type=byte_count, metavar="SIZE", help="or of a new one (default: 10G)")
    add("--store", metavar="s3://BUCKET/DIR", help="or save only there, with no volume")


def is_asked_for(args: argparse.Namespace) -> bool:
    if args.kubernetes is None and (stray := given(args, _OPTIONS)):
        raise WrongCall(f"--{min(stray).replace('_', '-')} needs --kubernetes")
    return args.kubernetes is not None


def print_manifests(args: argparse.Namespace, command: Sequence[str]) -> None:
    if not args.image:
        raise WrongCall("--kubernetes needs --image")
    if args.store and args.volume_path:
        raise WrongCall("with --store there is no volume, so there is no --volume-path")
    if args.trace:
        raise WrongCall("--trace cannot go with --kubernetes")
    try:
        job = KubernetesJob(
            args.kubernetes,
            command=command,
            trainers=args.trainers or 1,
            pservers=pserver_count(args),
            copies=copy_count(args),
            **given(args, (*_OPTIONS, "restarts", "keep_going", "max_pservers")),
            memory=Memory(args.memory_limit, args.spill),
        )
    except cleave.Error as error:
        raise WrongCall(str(error)) from None
    # In YAML, readers differ on whether a plain y or 1e3 is text.
    print(json.dumps({"apiVersion": "v1", "kind": "List", "items": job.manifests()}, indent=2))
