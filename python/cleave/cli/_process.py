"""Settings for a process that runs one command and then ends. Its text is always UTF-8."""

import atexit
import codecs
import gc
import io
import os
import sys


def _is_ascii(encoding: str) -> bool:
    return codecs.lookup(encoding).name == "ascii"


def restart_if_ascii() -> None:
    """In an ASCII locale, only Python's UTF-8 mode can spell the other arguments and paths."""
    if _is_ascii(sys.getfilesystemencoding()) and os.environ.get("PYTHONUTF8") != "1":
        os.environ["PYTHONUTF8"] = "1"  # for the job's other processes too
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def write_utf8() -> None:
    """Results hold cells of the data, and so are UTF-8 as it is. Messages follow the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    if isinstance(sys.stderr, io.TextIOWrapper) and _is_ascii(sys.stderr.encoding):
        sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace")


def trim_start_and_exit(*, runs_user_code: bool) -> None:
    """Spares the process work that is a noticeable part of a short job."""
    # What is loaded by now lives to the end, so the collector need never look at it.
    gc.freeze()
    atexit.register(gc.freeze)
    # NumPy's threads would spin for a while once it is loaded, and no command gives them work.
    if not runs_user_code:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
