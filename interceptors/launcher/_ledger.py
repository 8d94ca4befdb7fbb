"""Keeps each worker's totals for as long as the launch lasts, so that they outlive the worker.

It is a sparse file in memory, which the launch's first process holds open. So no folder has to be writable or
cleaned up. Each worker's number has two places in it, which are written in turn: a writer may be killed half
way, and a reader must not wait for a frozen one.
"""

from __future__ import annotations

import contextlib
import os
import struct
import zlib
from collections.abc import Iterator

_PLACE = 8 << 20  # bytes
_HEADER = struct.Struct("<QII")  # the version, and the record's length and checksum
_LOWEST_DESCRIPTOR = 200  # clear of those that scripts and supervisors choose


def create() -> list[int] | None:
    """Returns its process, descriptor and inode, or None if the system allows no such file."""
    import ctypes
    import fcntl

    # Not os.memfd_create, which conda's Python and other portable builds lack.
    with (
        contextlib.suppress(OSError, AttributeError, ValueError),
        open(ctypes.CDLL(None).memfd_create(b"grpc-guards", 0), "rb") as file,
    ):
        descriptor = fcntl.fcntl(file, fcntl.F_DUPFD, _LOWEST_DESCRIPTOR)  # which an exec keeps
        return [os.getpid(), descriptor, os.fstat(descriptor).st_ino]
    return None


class Ledger:
    """Its methods raise OSError in a process that cannot reach the file."""

    def __init__(self, place: list[int] | None) -> None:
        self._place = place

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        """It is looked for each time, since a program may close descriptors, and reuse their numbers."""
        first, descriptor, inode = self._place or (0, 0, None)
        for path in (f"/proc/self/fd/{descriptor}", f"/proc/{first}/fd/{descriptor}"):
            try:
                if os.readlink(path).startswith("/memfd:grpc-guards") and os.stat(path).st_ino == inode:
                    break
            except OSError:
                continue
        else:
            raise OSError("it has no access to the file that the launch's first process holds")
        with open(path, "r+b", buffering=0) as file:
            yield file.fileno()

    def read(self, numbers: list[int]) -> dict[int, bytes]:
        """The records of those numbers that have one."""
        with self._opened() as file:
            return {number: record for number in numbers if (record := _latest(file, number)[1])}

    def write(self, number: int, record: bytes) -> bool:
        """Only the number's holder may. False if the record is too long, and the number then has none."""
        fits = _HEADER.size + len(record) <= _PLACE
        record = record if fits else b""
        with self._opened() as file:
            version = _latest(file, number)[0] + 1
            header = _HEADER.pack(version, len(record), _checksum(version, record))
            os.pwrite(file, header + record, (2 * number + version % 2) * _PLACE)
        return fits


def _checksum(version: int, record: bytes) -> int:
    return zlib.crc32(record, version & 0xFFFFFFFF)


def _latest(file: int, number: int) -> tuple[int, bytes]:
    whole = [(0, b"")]
    for start in (2 * number * _PLACE, (2 * number + 1) * _PLACE):
        version, length, checksum = _HEADER.unpack(
            os.pread(file, _HEADER.size, start).ljust(_HEADER.size, b"\0")
        )
        record = os.pread(file, min(length, _PLACE), start + _HEADER.size)
        if checksum == _checksum(version, record):
            whole.append((version, record))
    return max(whole)
