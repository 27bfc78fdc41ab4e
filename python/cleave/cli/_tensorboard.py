"""Writes scalars as TensorBoard events.

The libraries that do this import PyTorch or TensorFlow where those are installed, which takes
longer than many a run.
"""

import struct
import time
from collections.abc import Mapping
from pathlib import Path

from cleave.cli._growing_file import GrowingFile


class EventFile:
    """Replaces what the folder's earlier files say of `first_step` and later."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        number = len(list(folder.iterdir()))
        self._file = GrowingFile(folder / f"events.out.tfevents.{int(time.time())}.{number:04}")
        self._add(0, _field(3, b"brain.Event:2"))
        self._add(first_step, _field(7, b"\x08\x01"))  # SessionLog.START

    def add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = (
            _field(1, _field(1, tag.encode()) + b"\x15" + struct.pack("<f", value))
            for tag, value in scalars.items()
        )
        self._add(step, _field(5, b"".join(values)))

    def close(self) -> None:
        self._file.close()

    def _add(self, step: int, content: bytes) -> None:
        """Appends a tensorflow.Event message as a TFRecord."""
        event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + content
        length = struct.pack("<Q", len(event))
        self._file.append(length + _masked_crc32c(length) + event + _masked_crc32c(event))


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _masked_crc32c(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF)
