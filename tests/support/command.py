"""Runs the `cleave` command as users do, and checks that it leaves no process behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLEAVE = [sys.executable, "-m", "cleave"]


def wait_until(condition, seconds=60):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition.__qualname__} stayed false for {seconds} s"
        time.sleep(0.005)
    return value


class Command:
    """Starts `cleave ARGUMENT...` in a session of its own, which its descendants share."""

    def __init__(self, *arguments, env=None, cwd=None, prefix=(), program=CLEAVE):
        self._folder = tempfile.TemporaryDirectory()
        self._logs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        with self._logs[0].open("w") as stdout, self._logs[1].open("w") as stderr:
            self.process = subprocess.Popen(
                [*prefix, *program, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | (env or {}),
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    @property
    def stdout(self):
        return self._logs[0].read_text()

    @property
    def stderr(self):
        return self._logs[1].read_text()

    @property
    def json(self):
        return json.loads(self.stdout)

    def pids(self):
        """Of the session's live processes."""
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getsid(int(path.name)) == self.process.pid:
                    state = (path / "stat").read_text().rpartition(")")[2].split()[0]
                    found += [int(path.name)] * (state != "Z")
        return found

    def roles(self):
        """The launched processes that are running, such as {"trainer 0": pid}."""
        found = {}
        for pid in self.pids():
            with contextlib.suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                if "pserver" in words:
                    found[f"pserver {words[words.index('--index') + 1]}"] = pid
                for variable in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    if variable.startswith(b"CLEAVE_RANK="):
                        found[f"trainer {int(variable.partition(b'=')[2])}"] = pid
        return found

    def running_until(self, condition):
        def reached():
            value = condition()
            assert value or self.process.poll() is None, f"it ended too early:\n{self.stderr}"
            return value

        return wait_until(reached)

    def finish(self, status=0, seconds=100):
        try:
            ended_with = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            ended_with = "no end"
        assert ended_with == status, self.stderr
        wait_until(lambda: not self.pids(), seconds=5)
        return self


def cleave_command(*arguments, status=0, **options):
    with Command(*arguments, **options) as command:
        return command.finish(status)
