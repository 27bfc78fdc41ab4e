"""What `cleave train` does differently for a stream."""

import argparse
import signal
import time
from types import FrameType
from typing import Any, Self

import cleave
from cleave._preemption import REPEAT_SECONDS
from cleave.cli._arguments import WrongCall, given, whole_number
from cleave.data._sources import is_topic
from cleave.trainer import WINDOW


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "streams", "A stream is trained on until Ctrl-C, SIGTERM or --max-steps."
    ).add_argument
    add(
        "--follow",
        action="store_true",
        default=None,
        help="train on the files of --data as they appear and grow; a topic is always followed",
    )
    add(
        "--window",
        type=whole_number(1),
        metavar="SAMPLES",
        help=f"the metrics are over about so many of the latest (default: {WINDOW})",
    )


def check(args: argparse.Namespace) -> None:
    """Also sets `follow` for a topic."""
    if any(map(is_topic, args.data)):
        args.follow = True
    if not args.follow:
        if args.window:
            raise WrongCall("--window is for a stream: add --follow")
        return
    for option in given(args, ["epochs", "patience", "test_fraction"]):
        raise WrongCall(
            f"--{option.replace('_', '-')} is not for a stream, whose samples are each scored and "
            "then learnt once"
        )
    if args.is_log:
        raise WrongCall(
            "a log of users, items and times is sorted as a whole, so it cannot be a stream. To "
            "rank by a label, give --label and leave out --user, --item and --time"
        )


class SignalStop:
    """Within this, a signal ends the stream's training as `stop` does, and so is no failure."""

    def __init__(self) -> None:
        self.trainer: cleave.Trainer | None = None
        self._stopped_at: float | None = None
        self._earlier: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self._earlier[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.trainer is None:
            raise cleave.Error(f"stopped by {signal.Signals(number).name} before training began")
        if self._stopped_at is None:
            self._stopped_at = time.monotonic()
            self.trainer.stop()
        elif number == signal.SIGINT and time.monotonic() > self._stopped_at + REPEAT_SECONDS:
            raise KeyboardInterrupt
