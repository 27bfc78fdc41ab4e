"""Starts and watches the actors of `cleave.ray`, and replaces those that die."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from cleave._core import Error, warn
from cleave._launcher import roles
from cleave._launcher.ray_actor import ROLL_SECONDS, Actor, Place, Register
from cleave._launcher.replacement import FAREWELLS, Allowance, is_replaceable, report_unfinished
from cleave._membership import describe_failure
from cleave.cluster import Cluster

_strategies = ray.util.scheduling_strategies


@dataclass(eq=False)
class _Member:
    """One actor. A replacement is another member, with the same name and bundle."""

    name: str
    bundle: int
    actor: Any
    is_replacement: bool
    first_line: int  # of the register, that can be about it
    call: Any = None  # the one that it is in, until that ends
    place: Place | None = None  # of a trainer
    address: str | None = None  # of a pserver
    result: Any = None
    has_returned: bool = False
    error: Any = None  # one of Ray's

    @property
    def killed(self) -> bool:
        return self.error is not None and not isinstance(self.error, ray.exceptions.RayTaskError)

    def describe_end(self) -> str:
        words = "its actor died" if self.killed else describe_failure(self.error.cause)
        return f"{self.name} failed: {words or ''}"


class RayJob:
    """`bundles` has the resources of the pservers, and then of the trainers, by their names."""

    def __init__(
        self,
        group: Any,
        bundles: Mapping[str, Mapping[str, float]],
        pservers: int,
        copies: int,
        memory: roles.Memory,
        variables: dict[str, str],
        work: Sequence[Any],  # the function and its arguments
    ) -> None:
        self._group = group
        self._bundles = list(bundles.items())
        self._pservers = pservers
        self._copies = copies
        self._memory = memory
        self._variables = variables
        self._work = work
        self._settings = Cluster()
        self._allowance = Allowance()
        self._everyone: list[_Member] = []
        self._current: dict[int, _Member] = {}  # by bundle
        self._arriving: set[_Member] = set()  # replacements that Ray has yet to place
        self._failed: list[_Member] = []
        self._survived: list[_Member] = []  # ends that are the job's only if the others then fail
        self._has_finished = False
        here = _on_node(ray.get_runtime_context().get_node_id(), soft=True)
        self._register = ray.remote(Register).options(num_cpus=0, scheduling_strategy=here).remote()

    def run(self) -> list[Any]:
        self._await(self._group.ready(), f"room for {len(self._bundles)} actors")
        members = [self._make_actor(bundle) for bundle in range(len(self._bundles))]
        for member in members[: self._pservers or 1]:
            member.address = self._await(member.actor.reserve_address.remote(), "the first actors")
        for member in self._trainers():
            member.place = self._await(member.actor.place.remote(), "the trainers")
        # What an actor says to a register that is still starting would die with that actor.
        self._await(self._register.read.remote(), "the job's register")
        for member in members:
            self._begin(member, members[0])
        _survive_sigterm()
        try:
            self._watch()
        except (KeyboardInterrupt, SystemExit):  # Ray turns SIGTERM into the second
            self._stop()
            raise
        if self._failed or all(trainer.error for trainer in self._trainers()):
            blamed = self._failed + self._survived
            words = self._read_words()
            followers = {each.name for each in blamed if "follows" in words[each]}
            first = roles.first_cause(blamed, followers)
            raise Error(first.describe_end()) from first.error
        report_unfinished({each.name for each in self._trainers() if not each.has_returned})
        return [trainer.result for trainer in self._trainers()]

    def _trainers(self) -> list[_Member]:
        return list(self._current.values())[self._pservers :]

    def _read_words(self) -> dict[_Member, set[str]]:
        lines = ray.get(self._register.read.remote())
        return {
            member: {verb for verb, name in lines[member.first_line :] if name == member.name}
            for member in self._everyone
        }

    def _make_actor(self, bundle: int) -> _Member:
        name, resources = self._bundles[bundle]
        rest = dict(resources)
        actor = ray.remote(Actor).options(
            num_cpus=rest.pop("CPU", 0),
            num_gpus=rest.pop("GPU", 0),
            memory=rest.pop("memory", None),
            resources=rest,
            scheduling_strategy=_strategies.PlacementGroupSchedulingStrategy(self._group, bundle),
        )
        is_replacement = bundle in self._current
        first_line = len(ray.get(self._register.read.remote())) if is_replacement else 0
        member = _Member(
            name, bundle, actor.remote(name, self._register), is_replacement, first_line
        )
        self._everyone.append(member)
        self._current[bundle] = member
        return member

    def _begin(self, member: _Member, rendezvous: _Member) -> None:
        assert rendezvous.address is not None
        trainers = self._trainers()
        variables = {
            "CLEAVE_THREADS": str(max(int(self._bundles[member.bundle][1].get("CPU", 0)), 1))
        }
        variables |= self._variables
        variables |= roles.trainer_variables(
            rendezvous.address, len(trainers), self._pservers, self._copies
        )
        if member.place is not None:
            rank = trainers.index(member)
            nodes = [each.place.node for each in trainers[:rank] if each.place]
            variables["CLEAVE_RANK"] = str(rank)
            variables["CLEAVE_LOCAL_RANK"] = str(nodes.count(member.place.node))
            member.call = member.actor.train.remote(variables, *self._work)
            return
        options = {
            "listen": None if member is rendezvous else member.address,
            # With index 0, a replacement would take itself for the rendezvous.
            "index": 0 if member is rendezvous else max(member.bundle, 1),
            "pservers": self._pservers,
            "rendezvous": rendezvous.address,
            "memory_limit": self._memory.limit,
            "spill": self._memory.spill,
        }
        member.call = member.actor.serve.remote(variables, options)

    def _watch(self) -> None:
        """Until the trainers have succeeded, or one actor has failed, and a little longer."""
        deadline: float | None = None
        while calls := {each.call: each for each in self._current.values() if each.call}:
            timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
            ended = ray.wait(list(calls), timeout=timeout)[0]
            if not ended:
                return
            self._take_end(calls[ended[0]])
            if deadline is None and (self._failed or not self._is_training()):
                deadline = time.monotonic() + roles.SETTLE_SECONDS

    def _is_training(self) -> bool:
        return any(trainer.call for trainer in self._trainers())

    def _take_end(self, member: _Member) -> None:
        call, member.call = member.call, None
        is_pserver = member.bundle < self._pservers
        was_arriving = member in self._arriving
        self._arriving.discard(member)
        try:
            outcome = ray.get(call)
        except ray.exceptions.RayError as error:
            member.error = error
            self._take_failure(member, is_pserver)
            return
        if was_arriving:
            member.address, member.place = (outcome, None) if is_pserver else (None, outcome)
            if pservers := self._serving():
                self._begin(member, pservers[0])
        elif not is_pserver:
            member.result, member.has_returned = outcome, True
        elif self._copies > 1 or not self._serving():
            self._finish()

    def _serving(self) -> list[_Member]:
        """The oldest first."""
        pservers = [each for each in self._everyone if each.bundle < self._pservers]
        return [each for each in pservers if each.call and each not in self._arriving]

    def _take_failure(self, member: _Member, is_pserver: bool) -> None:
        if not (member.killed or self._failed):
            time.sleep(4 * ROLL_SECONDS)  # a pserver may have more to say of it
        words = self._read_words()
        if is_pserver:
            is_lost = "follows" not in words[member]
            goes_on = is_lost and self._copies > 1 and bool(self._has_finished or self._serving())
            is_lost &= member.killed or "drained" in words[member]
        else:
            is_lost = member.killed or not FAREWELLS.isdisjoint(words[member])
            said = set().union(*(words[each] for each in words if each.name == member.name))
            can_return = bool(self._pservers) and is_replaceable(said) and not self._has_finished
            is_lost &= can_return
            goes_on = is_lost or (member.is_replacement and "trained" not in words[member])
        (self._survived if goes_on else self._failed).append(member)
        is_needed = not (self._failed or self._has_finished)
        if is_lost and is_needed and self._allowance.take(member.name):
            warn(f"{member.describe_end()}; another actor takes its place")
            ray.kill(member.actor)  # one that only raised still has the bundle
            heir = self._make_actor(member.bundle)
            heir.call = (heir.actor.reserve_address if is_pserver else heir.actor.place).remote()
            self._arriving.add(heir)

    def _finish(self) -> None:
        """Gives up the replacements that have come too late."""
        self._has_finished = True
        words = self._read_words()
        for member in self._current.values():
            if member.is_replacement and "replaceable" not in words[member]:
                member.call = None

    def _stop(self) -> None:
        """Ray would kill the actors with their group, and has no call that signals one."""
        training = {each.call: each.place for each in self._trainers() if each.call and each.place}
        running = ray.wait(list(training), num_returns=len(training), timeout=0)[1]
        places = [training[call] for call in running]
        for node in {place.node for place in places}:
            there = ray.remote(_terminate).options(
                num_cpus=0, max_retries=0, scheduling_strategy=_on_node(node, soft=False)
            )
            there.remote([place.process for place in places if place.node == node])
        deadline = time.monotonic() + roles.GRACE_SECONDS
        while running and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(KeyboardInterrupt, SystemExit):  # the same signal again
                running = ray.wait(running, timeout=left)[1]

    def _await(self, reference: Any, what: str) -> Any:
        settings = self._settings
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


def _on_node(node: str, *, soft: bool) -> Any:
    return _strategies.NodeAffinitySchedulingStrategy(node, soft=soft)


def _survive_sigterm() -> None:
    """Ray puts a crash handler in front of Python's, which aborts the process 3 s later."""
    handler = signal.getsignal(signal.SIGTERM)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _terminate(processes: Sequence[int]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGTERM)
