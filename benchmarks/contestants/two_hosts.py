"""A model of the zoo in sync mode, with a trainer and a pserver in each of two network namespaces.

The namespaces are joined to each other and to nothing else, and each has half of the cores.
"""

import contextlib
import os
import secrets
import subprocess
import sys
from pathlib import Path

ADDRESSES = ("10.0.0.1", "10.0.0.2")


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


def main() -> None:
    names = [f"cleave-benchmark-{secrets.token_hex(4)}" for _ in ADDRESSES]
    cores = sorted(os.sched_getaffinity(0))
    half = max(len(cores) // 2, 1)
    variables = {
        "CLEAVE_RENDEZVOUS": f"{ADDRESSES[0]}:7001",
        "CLEAVE_TRAINERS": "2",
        "CLEAVE_COLOCATE": "1",
        "CLEAVE_TOKEN": secrets.token_hex(16),
    }
    script = [sys.executable, str(Path(__file__).with_name("cleave_zoo.py")), *sys.argv[1:]]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip(
            "-n",
            names[0],
            "link",
            "add",
            "wire",
            "type",
            "veth",
            "peer",
            "name",
            "wire",
            "netns",
            names[1],
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        trainers = []
        for rank, (name, own) in enumerate(zip(names, (cores[:half], cores[-half:]), strict=True)):
            host = ["ip", "netns", "exec", name, "taskset", "-c", ",".join(map(str, own))]
            environment = os.environ | variables | {"CLEAVE_RANK": str(rank)}
            trainers.append(
                stack.enter_context(subprocess.Popen([*host, *script], env=environment))
            )
        sys.exit(any([trainer.wait() for trainer in trainers]))  # noqa: C419


if __name__ == "__main__":
    main()
