"""Watches a job's processes from their start to the job's end, and replaces those that die."""

import contextlib
import json
import queue
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from cleave._core import Error
from cleave._launcher import roles
from cleave._launcher.console import Console
from cleave._launcher.crew import Crew, Lineup
from cleave._launcher.process import Process
from cleave._launcher.replacement import FAREWELLS, Allowance, is_replaceable
from cleave._preemption import REPEAT_SECONDS
from cleave.cluster import Cluster

# How often the launcher looks for a trainer that waits for one that has gone.
_ROLL_SECONDS = 0.2
# The pservers that are left say the first. If none is, the trainers say the second.
_LOSS = re.compile(r"no other copy of its values|pserver \d+ \(\S+\) (is dead|no longer knows)")

# A process that has ended, or a signal that the launcher received.
_Events = queue.SimpleQueue[Process | signal.Signals]


@dataclass
class Losses:
    """The trainers that a job went on without."""

    trainers: set[int] = field(default_factory=set)  # the ranks that died
    for_good: set[int] = field(default_factory=set)  # those, or drained ones, that nobody replaced
    unfinished: set[str] = field(default_factory=set)  # by name, also if a resize sent them away


@dataclass(frozen=True)
class Failure:
    cause: str
    checkpoints: Sequence[str] = ()  # the folders from which the job would resume
    lost_copies: bool = False  # both of one pserver
    came_early: bool = False  # a process was killed before the job's copies could protect it
    pservers: int | None = None  # with which a resize has stopped it, to have it resume


class Attempt:
    def __init__(self, lineup: Lineup, console: Console, keep_going: bool) -> None:
        self.losses = Losses()
        self._lineup = lineup
        self._console = console
        self._keep_going = keep_going
        self._events = _Events()
        self._allowance = Allowance()
        self._ended: set[Process] = set()
        self._failed: list[Process] = []
        # Their ends need not be the job's. If they are, the other processes will fail too.
        self._suspects: list[Process] = []
        self._replace_at: dict[Process, float] = {}
        self._dismissed: set[Process] = set()
        self._has_finished = False  # as the pservers have shown by ending well
        self._signals: list[signal.Signals] = []
        self._signalled_at = 0.0
        self._absence: str | None = None

    def run(self, address: str, ends_by_signal: bool) -> Failure | None:
        with _queued_signals(self._events), contextlib.ExitStack() as stack:
            self._crew = crew = Crew(stack, self._lineup, address, self._console, self._events.put)
            self._console.say(f"starting the job at {address}")
            crew.start()
            self._supervise()
            has_result = any(trainer.status == 0 for trainer in crew.trainers)
            succeeded = not self._failed and self._trainers_ended() and has_result
            self._absence = self._absence or self._find_lost_work()
            self.losses.unfinished = {each.name for each in crew.trainers if each.status != 0}
            followers = {each.name for each in crew.everyone if "follows" in crew.words_of(each)}
            checkpoints = [json.loads(path) for path in sorted(crew.roll.who("saves"))]
            had_copies, came_early = self._has_copies(), self._came_early()
            pservers = crew.roll.wanted("pservers", "restarts") if crew.roll.who("saved") else None
        if self._signals and not (ends_by_signal and succeeded):
            raise Error(f"stopped by {self._signals[0].name}")
        if not self._failed:
            return Failure(self._absence) if self._absence else None
        blamed = self._failed + self._suspects
        witnesses = [each for each in blamed if had_copies and _LOSS.search(each.last_words)]
        cause = roles.first_cause(witnesses or blamed, followers).describe_end()
        return Failure(cause, checkpoints, bool(witnesses), came_early, pservers)

    def _supervise(self) -> None:
        def is_over() -> bool:
            return self._trainers_ended() or not self._is_running()

        while not is_over():
            self._wait(is_over, _ROLL_SECONDS)
            if not self._failed and (absence := self._find_absence()):
                self._absence = absence
                return
            self._replace_those_due()
            self._follow_resizing()
        if self._signals:
            # Pservers are spared for now, so that the trainers can still save.
            self._crew.trainer_group.send(self._signals[0])
            self._wait(
                lambda: self._trainers_ended() or len(self._signals) > 1, Cluster().timeout_seconds
            )
            return
        if not self._failed and all(trainer.status for trainer in self._crew.trainers):
            self._failed = list(self._suspects or self._crew.trainers)  # none is left to go on
        self._wait(self._has_settled, roles.SETTLE_SECONDS)
        # Those that end from now on are not to blame.
        failed, suspects = list(self._failed), list(self._suspects)
        self._crew.trainer_group.send(signal.SIGTERM)
        self._wait(self._trainers_ended, roles.SETTLE_SECONDS)
        self._failed, self._suspects = failed, suspects

    def _is_running(self) -> bool:
        return not self._failed and not self._signals

    def _trainers_ended(self) -> bool:
        return self._ended.issuperset(self._crew.trainers)

    def _has_copies(self) -> bool:
        return bool(self._crew.roll.who("copies"))

    def _has_settled(self) -> bool:
        if self._signals or any(each.killed for each in self._failed):
            return True
        if not self._failed and self._has_finished:
            return True
        awaited = {*self._crew.trainers, *self._crew.pservers}
        if self._failed:  # a replacement may be waiting for a job that has gone
            awaited -= self._crew.replacements.intersection(self._crew.pservers)
        return self._ended.issuperset(awaited)

    def _find_absence(self) -> str | None:
        """A trainer that has exited without joining, while another has joined."""
        gone = [trainer for trainer in self._crew.trainers if trainer in self._ended]
        joined = self._crew.roll.who("joined") if gone else set()
        for trainer in gone:
            if joined and trainer.name not in joined:
                return f"{trainer.describe_end()}, before it had joined the job"
        return None

    def _find_lost_work(self) -> str | None:
        for rank in sorted(self.losses.for_good):
            if f"trainer {rank}" in self._crew.roll.who("pushes"):
                return (
                    f"the others have finished, but none could take over trainer {rank}'s batches"
                )
        return None

    def _came_early(self) -> bool:
        who = self._crew.roll.who
        may_have_trained = (
            who("replaceable") or who("pushes") or (who("copies") and not who("saves"))
        )
        killed = any(each.killed for each in self._failed)
        return self._lineup.copies > 1 and killed and not may_have_trained

    def _take_signal(self, number: signal.Signals) -> None:
        """Only a second Ctrl-C counts after the first signal: schedulers repeat theirs."""
        now = time.monotonic()
        if not self._signals:
            self._signalled_at = now
        elif number != signal.SIGINT or now < self._signalled_at + REPEAT_SECONDS:
            return
        self._signals.append(number)

    def _wait(self, done: Callable[[], bool], seconds: float | None = None) -> None:
        start = time.monotonic()
        while not done():
            left = None if seconds is None else max(0, start + seconds - time.monotonic())
            try:
                event = self._events.get(timeout=left)
            except queue.Empty:
                return
            if isinstance(event, signal.Signals):
                self._take_signal(event)
                continue
            self._ended.add(event)
            if event in self._crew.pservers:
                self._take_pservers_end(event)
                if self._signals and self._ended.issuperset(self._crew.pservers):
                    self._finish()
            elif event not in self._dismissed:
                self._take_trainers_end(event)

    def _take_pservers_end(self, pserver: Process) -> None:
        words = self._crew.words_of(pserver)
        if pserver.status == 0 and "drained" not in words:
            if self._crew.roll.who("views") or self._ended.issuperset(self._crew.pservers):
                self._finish()
        elif pserver.status == 0:
            if not self._is_surplus("pservers", self._crew.pservers, pserver):
                self._replace(pserver)
        elif not self._has_copies() or "follows" in words:
            self._failed.append(pserver)
        elif pserver.killed:
            self._replace(pserver)
        else:
            self._suspects.append(pserver)
            self._replace_at[pserver] = time.monotonic() + roles.SETTLE_SECONDS

    def _take_trainers_end(self, trainer: Process) -> None:
        if trainer.status == 0:
            return
        words = self._crew.words_of(trainer)
        is_lost = self._is_running() and (trainer.killed or not FAREWELLS.isdisjoint(words))
        others_left = len(self.losses.for_good) + 1 < len(self._crew.trainers)
        if is_lost and self._is_surplus("trainers", self._crew.trainers, trainer):
            return
        if is_lost and not self._has_finished and self._is_replaceable(trainer):
            self._note_death(trainer)
            if not self._replace(trainer):
                self._lose(trainer)
        elif is_lost and self._keep_going and others_left:
            self._lose(trainer)
            self._console.say(f"{trainer.describe_end()}; the others go on without it")
        elif trainer in self._crew.replacements and "trained" not in words:  # it may be too late
            self._lose(trainer)
            self._suspects.append(trainer)
            if self._is_running() and "follows" not in words:
                self._console.say(f"the new {trainer.describe_end()}; it is not replaced again")
        else:
            self._failed.append(trainer)

    def _note_death(self, trainer: Process) -> None:
        if "drained" not in self._crew.words_of(trainer) and not self._is_newcomer(trainer):
            self.losses.trainers.add(self._crew.trainers.index(trainer))

    def _lose(self, trainer: Process) -> None:
        self._note_death(trainer)
        self.losses.for_good.add(self._crew.trainers.index(trainer))

    def _is_replaceable(self, trainer: Process) -> bool:
        return bool(self._crew.pservers) and is_replaceable(self._crew.roll.words_of(trainer.name))

    def _is_newcomer(self, trainer: Process) -> bool:
        """A replacement that has not come as far as `train`."""
        is_training = "replaceable" in self._crew.words_of(trainer)
        return trainer in self._crew.replacements and not is_training

    def _replace(self, process: Process) -> bool:
        is_needless = self._has_finished or (
            process in self._crew.pservers and self._trainers_ended()
        )
        if is_needless or not self._is_running():
            return False
        is_drained = "drained" in self._crew.words_of(process)
        fate = f"{process.name} was drained" if is_drained else process.describe_end()
        if not self._allowance.take(process.name):
            self._console.say(f"{fate}; it has ended too often to be replaced again")
            return False
        self._console.say(f"{fate}; another process takes its place")
        self._crew.replace(process)
        return True

    def _is_surplus(self, role: str, team: list[Process], ended: Process) -> bool:
        """Whether a resize has sent it away."""
        wanted = self._crew.roll.wanted(role)
        if wanted is None or "drained" not in self._crew.words_of(ended):
            return False
        if len(set(team) - self._ended) < wanted:
            return False
        self._dismissed.add(ended)
        self._console.say(f"{ended.name} has left, since the job is to have {wanted} {role}")
        return True

    def _follow_resizing(self) -> None:
        crew = self._crew
        for role, team in (("pservers", crew.pservers), ("trainers", crew.trainers)):
            wanted = crew.roll.wanted(role) or 0
            if self._has_finished or not self._is_running():
                return
            if len(set(team) - self._dismissed) >= wanted:
                continue
            self._console.say(f"the job is to have {wanted} {role}, so one more starts")
            if idle := [process for process in team if process in self._dismissed]:
                crew.replace(idle[0])
            else:
                crew.add_pserver()

    def _replace_those_due(self) -> None:
        for pserver, due in list(self._replace_at.items()):
            if due <= time.monotonic():
                del self._replace_at[pserver]
                if self._replace(pserver):
                    self._suspects.remove(pserver)

    def _finish(self) -> None:
        """Ends the trainers without which the job has finished, since they might never exit."""
        self._has_finished = True
        for trainer in set(self._crew.trainers) - self._ended - self._dismissed:
            if self._is_newcomer(trainer):
                trainer.kill()
                self._console.say(f"the job has ended before the new {trainer.name} could join it")
            elif trainer.kill_if_suspended():
                self._console.say(
                    f"{trainer.name} is still suspended after the job's end, and is killed"
                )
            else:
                continue
            if self._is_replaceable(trainer):
                self._dismissed.add(trainer)
                self._lose(trainer)


@contextlib.contextmanager
def _queued_signals(events: _Events) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:  # nohup
                continue
            previous = signal.signal(number, lambda number, _: events.put(signal.Signals(number)))
            stack.callback(signal.signal, number, previous)
        yield
