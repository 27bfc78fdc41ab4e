"""Runs a job on this host, and starts all its processes again after a failure."""

import contextlib
import dataclasses
from collections.abc import Iterable

import cleave
from cleave._core import Error
from cleave._launcher import roles
from cleave._launcher.attempt import Attempt, Failure, Losses
from cleave._launcher.console import Console
from cleave._launcher.crew import Lineup

_MOST_FALLBACKS = 3  # to one and the same checkpoint


def launch(
    lineup: Lineup,
    *,
    restarts: int = 0,
    keep_going: bool = False,
    console: Console | None = None,
    ends_by_signal: bool = False,
) -> Losses:
    """Returns once the job has succeeded.

    With `keep_going`, once the restarts are used up, a trainer that is killed and cannot be
    replaced does not end the others. With `ends_by_signal`, a signal is no failure if every trainer
    then succeeds.
    """
    console = console or Console()
    fallbacks = _Fallbacks()
    restart = 0
    with roles.reserved_address() as address:
        while True:
            attempt = Attempt(lineup, console, keep_going and restart == restarts)
            failure = attempt.run(address, ends_by_signal)
            if failure is None:
                return attempt.losses
            if failure.pservers:
                lineup = dataclasses.replace(lineup, pservers=failure.pservers)
                console.say(f"the job resumes with {failure.pservers} pservers")
            else:
                if not (remedy := fallbacks.take(failure)):
                    if restart == restarts:
                        if failure.lost_copies and not failure.checkpoints:
                            console.say("both copies of a pserver are lost, with no checkpoint_dir")
                        raise Error(failure.cause)
                    restart += 1
                    remedy = f"restart {restart} of {restarts}"
                console.say(failure.cause)
                console.say(remedy)
            console.restarting()


class _Fallbacks:
    """The restarts that a job with copies makes by itself, for as long as they get it further."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._count = 0

    def take(self, failure: Failure) -> str | None:
        """What the job does now, if it may."""
        if not (failure.came_early or (failure.lost_copies and failure.checkpoints)):
            return None
        steps = _saved_steps(failure.checkpoints) if failure.lost_copies else self._steps
        self._count = self._count + 1 if steps == self._steps else 1
        self._steps = steps
        if self._count > _MOST_FALLBACKS:
            return None
        if not failure.lost_copies:
            return "training had not begun, so the job starts again"
        goal = f"its checkpoint of step {steps[-1]}" if steps else "its start, having saved nothing"
        return f"both copies of a pserver are lost, so the job falls back to {goal}"


def _saved_steps(folders: Iterable[str]) -> list[int]:
    steps = []
    for folder in folders:
        with contextlib.suppress(Error):
            steps.append(cleave.Checkpoint(folder).step)
    return steps
