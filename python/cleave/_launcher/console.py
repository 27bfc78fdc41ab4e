"""Where the launcher's and its processes' lines go."""

import sys
import threading


class Console:
    """Each call of `stdout`, `stderr` and `farewell` holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    def stdout(self, name: str, line: str) -> None:
        print(f"[{name}] {line}", end="", flush=True)

    def stderr(self, name: str, line: str) -> None:
        print(f"[{name}] {line}", end="", file=sys.stderr, flush=True)

    def farewell(self, name: str, line: str) -> None:
        """For the stderr of a process that ends as planned, by a drain or a resize."""
        self.stderr(name, line)

    def restarting(self) -> None:
        """Called between attempts, when no process is running."""

    def say(self, text: str) -> None:
        """In the launcher's own name."""
        with self.lock:
            self.stderr("launcher", text + "\n")
