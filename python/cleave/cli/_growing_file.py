"""Appends to a file, or to an object, which a store can only write anew."""

import contextlib
import threading
from pathlib import Path

from cleave import _core

_LEAST_SECONDS = 5.0
_BYTES_PER_SECOND = 100_000  # so that a long run's large file is written less often


class GrowingFile:
    """An object is written every few seconds, on a thread of its own, and by `close`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._added: list[bytes] = []
        self._closing = threading.Event()
        self._writer: threading.Thread | None = None
        self._content: bytes | None = None
        self._is_stale = False

    def append(self, content: bytes) -> None:
        if not _core.is_remote(self._path):
            with self._path.open("ab") as file:
                file.write(content)
            return
        self._added.append(content)
        if self._writer is None:
            self._writer = threading.Thread(target=self._keep_writing, daemon=True)
            self._writer.start()

    def close(self) -> None:
        """Afterwards the file may be replaced, and appended to again."""
        if self._writer is None:
            return
        self._closing.set()
        self._writer.join()
        self._closing.clear()
        self._writer = None
        self._write()
        self._content = None

    def _keep_writing(self) -> None:
        while not self._closing.wait(
            max(_LEAST_SECONDS, len(self._content or b"") / _BYTES_PER_SECOND)
        ):
            with contextlib.suppress(_core.Error):  # the next write has these bytes too
                self._write()

    def _write(self) -> None:
        if self._content is None:
            self._content = self._path.read_bytes() if self._path.is_file() else b""
        if count := len(self._added):
            self._content += b"".join(self._added[:count])
            del self._added[:count]
            self._is_stale = True
        if self._is_stale:
            _core.replace_file(self._path, self._content)
            self._is_stale = False
