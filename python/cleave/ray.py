"""Runs a training function on a Ray cluster. It needs the extra `ray`."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from cleave._core import Error
from cleave._launcher import roles
from cleave.cluster import Cluster, check_memory_limit

try:
    import ray
except ModuleNotFoundError as error:
    error.add_note("cleave.ray needs Ray: pip install 'cleave[ray]'")
    raise

from cleave._launcher.ray_job import RayJob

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
    copies: int = 1,
) -> list[_Result]:
    """Calls `function(*args)` in each trainer, and returns the results by rank.

    Trainers and pservers (1, or none with `colocate`) are the actors of one placement group, with
    that `strategy`. Each has a bundle of its role's resources, by default `{"CPU": 1}`. The error
    of a job that fails names the process that failed first. If the driver is interrupted, the
    trainers get SIGTERM and time for a last checkpoint.

    A trainer's actor that dies while it trains on a dataset is replaced, and so is a pserver's with
    `copies=2`. That needs 2 pservers, which is then the default, and a folder that they all see: a
    Trainer's `checkpoint_dir`, or CLEAVE_VIEWS. A rank whose replacement came too late gives None,
    but for rank 0 that is an error.
    """
    if colocate and (pservers is not None or memory_limit is not None or spill):
        raise Error(
            "colocate puts a pserver in each trainer: give no pservers, memory_limit or spill"
        )
    if copies not in (1, 2):
        raise Error(f"copies must be 1 or 2, not {copies!r}")
    if copies > 1 and (colocate or pservers == 1):
        raise Error("copies=2 needs two pservers or more, which are not colocated")
    pservers = copies if pservers is None else pservers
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
    variables = roles.own_variables(*roles.SETTINGS, *roles.TLS_SETTINGS, "TRACE", "VIEWS")
    variables["CLEAVE_TOKEN"] = Cluster().token or secrets.token_hex(16)
    try:
        group = ray.util.placement_group(list(bundles.values()), strategy)
    except ValueError as error:
        raise Error(f"Ray refuses the placement group: {error}") from None
    try:
        memory = roles.Memory(memory_limit, spill)
        return RayJob(group, bundles, pservers, copies, memory, variables, [function, *args]).run()
    finally:
        ray.util.remove_placement_group(group)
