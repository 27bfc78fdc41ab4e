"""Runs a training function on a Ray cluster. It needs the extra `ray`."""

import contextlib
import os
import secrets
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from cleave._core import Error, warn
from cleave._launcher import roles
from cleave._membership import describe_failure, leave_jobs
from cleave.cluster import Cluster, check_memory_limit, serve

try:
    import ray
except ModuleNotFoundError as error:
    error.add_note("cleave.ray needs Ray: pip install 'cleave[ray]'")
    raise

__all__ = ["run"]

_Result = TypeVar("_Result")


def run(
    function: Callable[..., _Result],
    *args: Any,
    trainers: int = 1,
    pservers: int | None = None,
    colocate: bool = False,
    trainer_resources: Mapping[str, float] | None = None,
    pserver_resources: Mapping[str, float] | None = None,
    strategy: str = "SPREAD",
    memory_limit: int | None = None,
    spill: str | None = None,
) -> list[_Result]:
    """Calls `function(*args)` in each trainer, and returns the results by rank.

    Trainers and pservers (1, or none with `colocate`) are the actors of one placement group, with
    that `strategy`. Each has a bundle of its role's resources, by default `{"CPU": 1}`. The error
    of a job that fails names the process that failed first. If the driver is interrupted, the
    trainers get SIGTERM and time for a last checkpoint.
    """
    if colocate and (pservers is not None or memory_limit is not None or spill):
        raise Error(
            "colocate puts a pserver in each trainer: give no pservers, memory_limit or spill"
        )
    pservers = 1 if pservers is None else pservers
    for name, count in (("trainers", trainers), ("pservers", pservers)):
        if not isinstance(count, int) or count < 1:
            raise Error(f"{name} must be a whole number from 1, not {count!r}")
    if not callable(function):
        raise Error(f"expected a function for the trainers to call, got {type(function).__name__}")
    for resources in (trainer_resources, pserver_resources):
        if not isinstance(resources, Mapping | None):
            raise Error(f"resources must be a dict such as {{'CPU': 4}}, not {resources!r}")
    check_memory_limit(memory_limit)
    pservers = 0 if colocate else pservers
    bundles = {f"pserver {i}": dict(pserver_resources or {"CPU": 1}) for i in range(pservers)}
    bundles |= {f"trainer {i}": dict(trainer_resources or {"CPU": 1}) for i in range(trainers)}
    settings = Cluster()
    try:
        group = ray.util.placement_group(list(bundles.values()), strategy)
    except ValueError as error:
        raise Error(f"Ray refuses the placement group: {error}") from None
    try:
        _await(group.ready(), f"room for {len(bundles)} actors", settings)
        actors = [_start(group, place, *entry) for place, entry in enumerate(bundles.items())]
        rendezvous = _await(actors[0].reserve_address.remote(), "the first actor", settings)
        variables = roles.trainer_variables(rendezvous, trainers, pservers, 1)
        variables |= roles.own_variables(*roles.SETTINGS, *roles.TLS_SETTINGS, "TRACE")
        variables["CLEAVE_TOKEN"] = settings.token or secrets.token_hex(16)
        places = [
            _await(each.place.remote(), "the trainers", settings) for each in actors[pservers:]
        ]
        serving = [
            actor.serve.remote(
                _threads(bundles["pserver 0"]) | variables,
                index,
                pservers,
                roles.Memory(memory_limit, spill),
            )
            for index, actor in enumerate(actors[:pservers])
        ]
        training = [
            actor.train.remote(_threads(bundles["trainer 0"]) | variables | ranks, function, *args)
            for ranks, actor in zip(_ranks(places), actors[pservers:], strict=True)
        ]
        _survive_sigterm()
        try:
            _watch(dict(zip(serving + training, bundles, strict=True)), training)
        except (KeyboardInterrupt, SystemExit):  # Ray turns SIGTERM into the second
            _stop(places, training)
            raise
        return list(ray.get(training))
    finally:
        ray.util.remove_placement_group(group)


def _threads(bundle: Mapping[str, float]) -> dict[str, str]:
    return {"CLEAVE_THREADS": str(max(int(bundle.get("CPU", 0)), 1))}


class _Place(NamedTuple):
    node: str
    process: int


def _ranks(trainers: Sequence[_Place]) -> Iterator[dict[str, str]]:
    earlier: Counter[str] = Counter()
    for rank, place in enumerate(trainers):
        yield {"CLEAVE_RANK": str(rank), "CLEAVE_LOCAL_RANK": str(earlier[place.node])}
        earlier[place.node] += 1


def _stop(trainers: Sequence[_Place], training: list[Any]) -> None:
    """Ray would kill the actors with their group, and has no call that signals one."""
    on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    running = ray.wait(training, num_returns=len(training), timeout=0)[1]
    for node in {place.node for place in trainers}:
        processes = [
            place.process
            for place, call in zip(trainers, training, strict=True)
            if place.node == node and call in running
        ]
        there = ray.remote(_terminate).options(
            num_cpus=0, max_retries=0, scheduling_strategy=on_node(node, soft=False)
        )
        there.remote(processes)
    deadline = time.monotonic() + roles.GRACE_SECONDS
    while running and (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(KeyboardInterrupt, SystemExit):  # the same signal again
            running = ray.wait(running, timeout=left)[1]


def _survive_sigterm() -> None:
    """Ray puts a crash handler in front of Python's, which aborts the process 3 s later."""
    handler = signal.getsignal(signal.SIGTERM)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _terminate(processes: Sequence[int]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGTERM)


class _Actor:
    def __init__(self, name: str) -> None:
        self._name = name
        self._reservation = contextlib.ExitStack()

    def __repr__(self) -> str:
        """Ray puts this in front of the actor's output."""
        return self._name

    def place(self) -> _Place:
        return _Place(ray.get_runtime_context().get_node_id(), os.getpid())

    def reserve_address(self) -> str:
        host = ray.util.get_node_ip_address()
        return self._reservation.enter_context(roles.reserved_address(host))

    @contextlib.contextmanager
    def _taking_part(self, variables: dict[str, str]) -> Iterator[None]:
        with self._reservation, roles.Roll() as roll:
            os.environ.update(variables | roll.variables)
            try:
                yield
            except Exception as error:
                vars(error)["cleave_followers"] = roll.who("follows")  # it travels with the error
                raise
            finally:
                del os.environ["CLEAVE_ROLL"]

    def serve(
        self, variables: dict[str, str], index: int, count: int, memory: roles.Memory
    ) -> None:
        _survive_sigterm()
        rendezvous = variables["CLEAVE_RENDEZVOUS"]
        with self._taking_part(variables):
            serve(
                index=index,
                pservers=count,
                rendezvous=rendezvous,
                memory_limit=memory.limit,
                spill=memory.spill,
            )

    def train(self, variables: dict[str, str], function: Callable[..., Any], *args: Any) -> Any:
        # Ray's own handler would end the call at once, and a Trainer leaves a handler alone.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            with self._taking_part(variables):
                return function(*args)
        except SystemExit as exit:  # which Ray would take for the actor's death
            if exit.code:
                raise Error(f"it called sys.exit({exit.code!r})") from exit
            return None
        finally:
            leave_jobs(sys.exception())


def _start(group: Any, place: int, name: str, bundle: dict[str, float]) -> Any:
    rest = dict(bundle)
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, place)
    actor = ray.remote(_Actor).options(
        num_cpus=rest.pop("CPU", 0),
        num_gpus=rest.pop("GPU", 0),
        memory=rest.pop("memory", None),
        resources=rest,
        scheduling_strategy=strategy,
    )
    return actor.remote(name)


def _await(reference: Any, what: str, settings: Cluster) -> Any:
    start, pause = time.monotonic(), min(settings.stall_seconds, settings.timeout_seconds)
    while not ray.wait([reference], timeout=pause)[0]:
        waited = time.monotonic() - start
        state = f"{waited:.0f} s for {what}; Ray has {ray.available_resources()} free"
        if waited >= settings.timeout_seconds:
            raise Error(f"the driver gave up after {state}")
        warn(f"the driver has waited {state}")
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        raise Error(f"Ray could not give {what}: {error}") from error


@dataclass(frozen=True)
class _Failure:
    name: str
    killed: bool
    last_words: str
    error: Exception


def _watch(names: dict[Any, str], training: list[Any]) -> None:
    """Until the trainers have succeeded, or one actor has failed, and a little longer."""
    running, failures = list(names), []
    followers: set[str] = set()
    deadline: float | None = None
    while running:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        ended, running = ray.wait(running, timeout=timeout)
        if not ended:
            break
        try:
            ray.get(ended[0])
        except ray.exceptions.RayTaskError as error:
            followers |= getattr(error.cause, "cleave_followers", set())
            words = describe_failure(error.cause) or ""
            failures.append(_Failure(names[ended[0]], False, words, error))
        except ray.exceptions.RayError as error:
            failures.append(_Failure(names[ended[0]], True, "its actor died", error))
        if deadline is None and (failures or set(running).isdisjoint(training)):
            deadline = time.monotonic() + roles.SETTLE_SECONDS
    if failures:
        first = roles.first_cause(failures, followers)
        raise Error(f"{first.name} failed: {first.last_words}") from first.error
