"""Ends the reading of a requests body at the deadline. A read timeout alone starts anew with each byte.

Each read of the socket gets the time that is left, below every way of reading. No timer holds the response,
and nothing here makes a cycle, so a response that is dropped closes its socket at once.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import requests
import urllib3
from urllib3.exceptions import ReadTimeoutError

from .. import deadline
from .._private.urllib3 import source
from . import calling


class BodyExceeded(requests.ReadTimeout, requests.ConnectionError, deadline.Exceeded, ReadTimeoutError):
    """For a body's timeout, requests raises its `ConnectionError`, and `response.raw` urllib3's error."""

    pool: Any = None
    url = None


def bound(response: Any, at: float) -> None:
    raw = response.raw
    if (found := source(raw)) is None:
        return
    original, sock = found
    raw.deadline_reader = _Reader(original.fp, getattr(sock, "socket", sock), at)  # TLS may wrap the socket
    original.fp = io.BufferedReader(raw.deadline_reader)
    raw.__class__ = mixed(_Raw, raw.__class__)
    response.__class__ = mixed(_Response, response.__class__)


@functools.cache
def mixed(mixin: Any, kind: Any) -> Any:
    return kind if issubclass(kind, mixin) else type(kind.__name__, (mixin, kind), {})


class _Reader(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, sock: Any, at: float) -> None:
        self._file, self._socket, self._at = file, sock, at
        self._own_timeout = sock.gettimeout()
        self.cut = False

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def readinto(self, buffer: Any) -> int:
        try:
            if monotonic() >= self._at:
                raise TimeoutError
            self._socket.settimeout(calling.capped(self._own_timeout, self._at))
            data = self._file.read1(len(buffer))
        except TimeoutError:
            self.cut = calling.is_due(self._at)
            raise
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        super().close()
        self._file.close()


class _Raw(urllib3.HTTPResponse):
    """Names the deadline's error. Every later read fails too, where urllib3 would report the body's end."""

    deadline_reader: _Reader

    @contextmanager
    def _whole(self) -> Iterator[None]:
        try:
            yield
        except urllib3.exceptions.HTTPError:
            if not self.deadline_reader.cut:
                raise
        if self.deadline_reader.cut:
            raise BodyExceeded("the deadline passed while the body was read")

    def read(self, *arguments: Any, **named: Any) -> bytes:
        with self._whole():
            return super().read(*arguments, **named)

    def read1(self, *arguments: Any, **named: Any) -> bytes:
        with self._whole():
            return super().read1(*arguments, **named)

    def read_chunked(self, *arguments: Any, **named: Any) -> Any:
        with self._whole():
            yield from super().read_chunked(*arguments, **named)

    def stream(self, *arguments: Any, **named: Any) -> Any:
        with self._whole():
            yield from super().stream(*arguments, **named)


class _Response(requests.Response):
    def iter_content(self, *arguments: Any, **named: Any) -> Any:
        return _unwrapping(super().iter_content(*arguments, **named))

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self).__bases__[1],), self.__getstate__()


def _unwrapping(chunks: Iterator[Any]) -> Iterator[Any]:
    """requests puts urllib3's timeout inside a plain `ConnectionError`."""
    try:
        yield from chunks
    except requests.ConnectionError as error:
        if isinstance(error.__context__, BodyExceeded):
            raise error.__context__ from None
        raise
