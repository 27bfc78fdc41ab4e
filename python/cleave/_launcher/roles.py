"""How each launcher tells a process its role, and finds the one that failed first."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

# After a failure, the other processes have this long to end by themselves and say why.
SETTLE_SECONDS = 3
# Where Cleave chooses the time from SIGTERM to SIGKILL, which a last checkpoint may need.
GRACE_SECONDS = 60

SETTINGS = ("STALL_SECONDS", "DEAD_SECONDS", "TIMEOUT_SECONDS", "METRICS", "ENCRYPT")
TLS_SETTINGS = ("TLS_CERT", "TLS_KEY", "TLS_CA")


def own_variables(*settings: str) -> dict[str, str]:
    """Those that this process has, for processes that do not inherit its environment."""
    names = [f"CLEAVE_{setting}" for setting in settings]
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def trainer_variables(rendezvous: str, trainers: int, pservers: int) -> dict[str, str]:
    """All that a trainer needs but `CLEAVE_RANK`. With no pservers, each trainer holds one."""
    return {
        "CLEAVE_RENDEZVOUS": rendezvous,
        "CLEAVE_TRAINERS": str(trainers),
        "CLEAVE_COLOCATE": str(int(pservers == 0)),
    }


def pserver_arguments(
    rendezvous: str, index: int | str, pservers: int, memory_limit: int | None
) -> list[str]:
    """For the `cleave` command."""
    place = ["--rendezvous", rendezvous, "--index", str(index), "--pservers", str(pservers)]
    return ["pserver", *place, *(["--memory-limit", str(memory_limit)] if memory_limit else [])]


@contextlib.contextmanager
def reserved_address(host: str = "127.0.0.1") -> Iterator[str]:
    """A free port. While it is bound but not listening, the system hands it to nobody else, yet a
    server that asks for it by number, with SO_REUSEADDR, gets it."""
    family, named = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.socket(family) as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((host, 0))
        yield f"{named}:{reservation.getsockname()[1]}"


class _Failed(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def killed(self) -> bool: ...
    @property
    def last_words(self) -> str: ...


_Process = TypeVar("_Process", bound=_Failed)


def first_cause(failed: Sequence[_Process]) -> _Process:
    """The process that failed first is often not the first to exit: it tells the others, who quote
    its name, before it prints its own traceback."""

    def is_consequence(process: _Process) -> bool:
        named = set(re.findall(r"\b(?:trainer|pserver) \d+", process.last_words))
        return any(other.name in named for other in failed if other is not process)

    return min(failed, key=lambda process: (not process.killed, is_consequence(process)))
