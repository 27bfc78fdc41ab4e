"""Where a job's processes are, and how to be or to ask one of its pservers."""

import dataclasses
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, SupportsIndex

from cleave import _core
from cleave._arguments import ArgumentError

Path = str | os.PathLike[str]


def _setting(name: str, *, secret: bool = False) -> Any:
    """A field whose default comes from the environment."""
    return field(
        default_factory=lambda: _read(_core.Cluster.settings_from_environment(), name),
        repr=not secret,
    )


def _read(cluster: _core.Cluster, name: str) -> Any:
    value = getattr(cluster, name)
    # An empty C++ path arrives as ".".
    return None if value == "" or (isinstance(value, os.PathLike) and str(value) == ".") else value


@dataclass(frozen=True)
class Cluster:
    """A job's addresses, as `host:port`, and this process's place. With none, it runs alone.

    The token, the time limits, the certificates, `encrypt` and `metrics`, where pservers serve
    Prometheus, default to their `CLEAVE_` variables. Connections have TLS beyond loopback; with
    `encrypt=True` they all have, and with `encrypt=False` none needs it. Processes of one host
    that need no TLS use shared memory, unless `shared_memory` is False.

    With `copies=2`, each pserver has a backup that takes over when it dies. `max_pservers` cuts
    the values into so many places, which move among the pservers as those come and go. With either,
    the job's views are kept in the folder `views`, by default a Trainer's `checkpoint_dir`.
    """

    pservers: Sequence[str] = ()
    trainers: int = 1
    rank: int = 0
    rendezvous: str | None = None
    colocate: bool = False
    token: str | None = _setting("token", secret=True)
    stall_seconds: float = _setting("stall_seconds")
    dead_seconds: float = _setting("dead_seconds")
    timeout_seconds: float = _setting("timeout_seconds")
    tls_cert: Path | None = _setting("tls_cert")  # noqa: RUF009
    tls_key: Path | None = _setting("tls_key")  # noqa: RUF009
    tls_ca: Path | None = _setting("tls_ca")  # noqa: RUF009
    metrics: str | None = _setting("metrics")
    encrypt: bool | None = _setting("encrypt")
    shared_memory: bool = _setting("shared_memory")
    copies: int = 1
    max_pservers: int | None = None
    views: Path | None = None

    def __post_init__(self) -> None:
        listed = self.pservers.split(",") if isinstance(self.pservers, str) else self.pservers
        if not isinstance(listed, Sequence | None):
            raise ArgumentError(f"Cluster: pservers must be a list of addresses, not {listed!r}")
        object.__setattr__(self, "pservers", tuple(listed or ()))
        self.compiled().check()

    @classmethod
    def from_environment(cls) -> Self:
        """What the `CLEAVE_` variables say, or else those of MPI, srun or torchrun."""
        found = _core.Cluster.from_environment()
        return cls(**{each.name: _read(found, each.name) for each in dataclasses.fields(cls)})

    @property
    def is_local(self) -> bool:
        return not self.pservers and not self.rendezvous

    def compiled(self) -> _core.Cluster:
        """The same as the C++ side takes it."""
        cluster = _core.Cluster()
        for each in dataclasses.fields(self):
            value = getattr(self, each.name)
            try:
                if value is not None:
                    setattr(cluster, each.name, value)
            except TypeError:
                kind = type(value).__name__
                raise ArgumentError(f"Cluster: {each.name} cannot be this {kind}") from None
        return cluster


def or_default(cluster: Cluster | None, default: Callable[[], Cluster] = Cluster) -> Cluster:
    """Checks the `cluster` argument of a call."""
    if not isinstance(cluster, Cluster | None):
        raise ArgumentError(f"cluster must be a cleave.Cluster, not a {type(cluster).__name__}")
    return cluster or default()


def check_memory_limit(limit: object) -> None:
    if limit is not None and not (isinstance(limit, SupportsIndex) and operator.index(limit) > 0):
        raise ArgumentError(f"memory_limit must be a whole number of bytes, not {limit!r}")


def serve(
    listen: str | None = None,
    *,
    index: int = 0,
    pservers: int = 1,
    rendezvous: str | None = None,
    storage: Path | None = None,
    memory_limit: int | None = None,
    spill: Path | None = None,
    threads: int | None = None,
    on_listening: Callable[[str], object] | None = None,
    cluster: Cluster | None = None,
    spare: bool = False,
) -> bool:
    """Is a pserver until the job's trainers have left, or raises the job's first error.

    It returns True if it was drained, and the job goes on without it.

    Where the trainers are given only a rendezvous, which is pserver 0's address, each pserver
    needs its `index`, the number of `pservers` and the `rendezvous`, from which it can tell where
    to `listen`. Otherwise that is by default a free port on loopback.
    Checkpoints can only be in `storage`. Steps stop once the tables take `memory_limit` bytes,
    unless the rows beyond that can go to a `spill` folder. `threads` is by default its share of the
    cores. With `spare`, the `index` can be `pservers` or more, and it then joins a running job.
    """

    def tell(address: str) -> None:
        if on_listening is not None:
            on_listening(address)

    check_memory_limit(memory_limit)
    settings = or_default(cluster).compiled()
    place = (listen or "", index, pservers, rendezvous or "")
    return _core.serve(settings, *place, storage, memory_limit, tell, threads, spill, spare)


def status(address: str, cluster: Cluster | None = None) -> str:
    """What a running pserver is doing: who waits for whom, its tables, and each trainer's step."""
    return _core.status(address, or_default(cluster).compiled())


def resize(
    address: str,
    *,
    pservers: int | None = None,
    trainers: int | None = None,
    cluster: Cluster | None = None,
) -> str:
    """Has a running job go on with so many processes, and says what it will do.

    The job drains those that it has too many of. `cleave launch` and `cleave train` start those
    that are missing.
    """
    return _core.resize(address, pservers, trainers, or_default(cluster).compiled())
