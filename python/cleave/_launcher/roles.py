"""How each launcher tells a process its role, and finds the one that failed first."""

import contextlib
import itertools
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, Self, TypeVar

# After a failure, the other processes have this long to end by themselves and say why.
SETTLE_SECONDS = 3
# Where Cleave chooses the time from SIGTERM to SIGKILL, which a last checkpoint may need.
GRACE_SECONDS = 60

SETTINGS = (
    "STALL_SECONDS",
    "DEAD_SECONDS",
    "TIMEOUT_SECONDS",
    "STORE_SECONDS",
    "METRICS",
    "ENCRYPT",
    "SHARED_MEMORY",
    "THREADS",
)
TLS_SETTINGS = ("TLS_CERT", "TLS_KEY", "TLS_CA")


def own_variables(*settings: str) -> dict[str, str]:
    """Those that this process has, for processes that do not inherit its environment."""
    names = [f"CLEAVE_{setting}" for setting in settings]
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def trainer_variables(rendezvous: str, trainers: int, pservers: int, copies: int) -> dict[str, str]:
    """All that a trainer needs but `CLEAVE_RANK`. With no pservers, each trainer holds one."""
    return {
        "CLEAVE_RENDEZVOUS": rendezvous,
        "CLEAVE_TRAINERS": str(trainers),
        "CLEAVE_COLOCATE": str(int(pservers == 0)),
        "CLEAVE_COPIES": str(copies),
    }


def views_folder() -> contextlib.AbstractContextManager[str]:
    """For a job whose pservers are all on this host."""
    return tempfile.TemporaryDirectory(prefix="cleave-views-", ignore_cleanup_errors=True)


class Memory(NamedTuple):
    """What each pserver's tables may take, and where the rows beyond that go."""

    limit: int | None = None
    spill: str | None = None


def pserver_arguments(
    rendezvous: str, index: int | str, pservers: int, memory: Memory
) -> list[str]:
    """For the `cleave` command. The job waits for the indexes below `pservers`."""
    options: dict[str, object] = {"rendezvous": rendezvous, "index": index, "pservers": pservers}
    options |= {"memory-limit": memory.limit, "spill": memory.spill}
    given = [(f"--{name}", str(value)) for name, value in options.items() if value is not None]
    return ["pserver", "--spare", *itertools.chain(*given)]


@contextlib.contextmanager
def reserved_address(host: str = "127.0.0.1") -> Iterator[str]:
    """A free port. While it is bound but not listening, the system hands it to nobody else, yet a
    server that asks for it by number, with SO_REUSEADDR, gets it."""
    family, named = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.socket(family) as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((host, 0))
        yield f"{named}:{reservation.getsockname()[1]}"


class Roll:
    """A file of lines such as `joined trainer 1`. With no name, it cannot be left behind.

    They say that a process has `joined`, that its job has `views` or `copies`, that it is
    `replaceable`, that it `pushes` batches of its own, that it has `trained`, that it `follows`
    another's failure, or that it was `drained` or `expelled`. `saves` is followed by a checkpoint
    folder, as JSON, and `wants` by what a resize has asked for, such as `pservers 3`. So is
    `restarts`, if the job can get there only from its checkpoint. A pserver that has stopped the
    job says whether it has `saved` all its steps.
    """

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile()
        self.variables = {"CLEAVE_ROLL": f"/proc/{os.getpid()}/fd/{self._file.fileno()}"}
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def lines(self) -> list[tuple[str, str]]:
        """Each as its verb and the rest."""
        text = os.pread(self._file.fileno(), os.fstat(self._file.fileno()).st_size, 0).decode()
        return [line.partition(" ")[::2] for line in text.split("\n")[:-1]]

    def who(self, verb: str) -> set[str]:
        return {name for said, name in self.lines() if said == verb}

    def wanted(self, role: str, verb: str = "wants") -> int | None:
        """The number of `pservers` or `trainers` that the latest resize has asked for."""
        asked = [rest.split() for said, rest in self.lines() if said == verb]
        return next((int(count) for said, count in reversed(asked) if said == role), None)

    def words_of(self, name: str, first_line: int = 0) -> set[str]:
        return {verb for verb, who in self.lines()[first_line:] if who == name}


class _Failed(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def killed(self) -> bool: ...


_Process = TypeVar("_Process", bound=_Failed)


def first_cause(failed: Sequence[_Process], followers: set[str]) -> _Process:
    """The process that failed first is often not the first to exit: it tells the others before it
    prints its own traceback."""
    return min(failed, key=lambda process: (not process.killed, process.name in followers))
