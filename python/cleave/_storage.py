"""Paths that may be in an object store. The compiled core makes every request."""

import errno
import io
import os
from collections.abc import Generator
from pathlib import Path, PosixPath
from typing import Any, Self

from cleave import _core


class ObjectFile(io.RawIOBase):
    """Reads one version of an object."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        file = _core.File.open_if_there(path)
        if file is None:
            raise FileNotFoundError(errno.ENOENT, "there is no such object", os.fspath(path))
        self._file = file
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        target = offset + (0, self._offset, self._file.size)[whence]
        if target < 0:
            raise OSError(errno.EINVAL, "a file has nothing before its start")
        self._offset = target
        return target

    def read(self, size: int | None = -1, /) -> bytes:
        content = self._file.read(
            self._offset, self._file.size if size is None or size < 0 else size
        )
        self._offset += len(content)
        return content


class ObjectPath(PosixPath):
    """s3://bucket/key, with the methods that the commands use. It is written through `drafting`."""

    def __str__(self) -> str:
        return "s3://" + "/".join(self.parts[1:])

    def resolve(self, strict: bool = False) -> Self:
        return type(self)(_core.absolute_path(self)) if len(self.parts) > 1 else self

    def absolute(self) -> Self:
        return self

    def exists(self, **_: Any) -> bool:
        return _core.kind_of(self) != _core.PathKind.MISSING

    def is_file(self, **_: Any) -> bool:
        return _core.kind_of(self) == _core.PathKind.FILE

    def is_dir(self, **_: Any) -> bool:
        return _core.kind_of(self) == _core.PathKind.FOLDER

    def iterdir(self) -> Generator[Self, None, None]:
        yield from map(type(self), _core.list_folder(self))

    def mkdir(self, *_: Any, **__: Any) -> None:
        """A folder is only the start of some keys."""

    def unlink(self, missing_ok: bool = False) -> None:
        _core.remove_path(self)

    def open(
        self,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> Any:
        if mode not in ("r", "rb"):
            raise _core.Error(f"{self} is in an object store, and can be opened only to read")
        content = io.BytesIO(ObjectFile(self).read())
        return content if mode == "rb" else io.TextIOWrapper(content, encoding, errors, newline)


def as_path(path: str | os.PathLike[str]) -> Path:
    return ObjectPath(path) if _core.is_remote(path) else Path(path)


def path_of(given: str | os.PathLike[str]) -> Path:
    """For what a user gave. A URL of another kind would be taken for a relative path."""
    if "://" in os.fspath(given):
        _core.absolute_path(given)
    return as_path(given)
