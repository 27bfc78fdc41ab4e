"""Cleave's pservers as processes whose CPU time and memory can be read."""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path


@contextlib.contextmanager
def started(count=1, options=()):
    """Gives their addresses and their process ids."""
    command = [sys.executable, "-m", "cleave", "pserver", *options]
    with contextlib.ExitStack() as stack:
        pservers = []
        for _ in range(count):
            pserver = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            pservers.append(stack.enter_context(pserver))
            stack.callback(pserver.kill)
        yield [each.stdout.readline().strip() for each in pservers], [each.pid for each in pservers]


def cpu_seconds(pid):
    return time.clock_gettime((~pid << 3) | 2)  # the clock that clock_getcpuclockid(3) names


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
