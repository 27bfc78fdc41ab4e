"""Cleave's text is UTF-8, whatever the locale."""

import codecs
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
