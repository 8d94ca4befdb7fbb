"""A load generator for rates at which a grpcio client would take a whole core from the server.

It writes the HTTP/2 frames of empty unary calls itself, and resets each at its deadline as grpcio does. It
decodes no header, so it tells an answer from an error only by whether a message came.
"""

from __future__ import annotations

import asyncio
import struct
import time
from collections.abc import Sequence
from typing import Any

from .servers import WORK
from .stats import DEADLINE, Call

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING = 0, 1, 3, 4, 6
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_EMPTY_MESSAGE, _CANCEL = bytes(5), (8).to_bytes(4)
MOST_CALLS = 65_535 // len(_EMPTY_MESSAGE)  # a connection's first flow-control window is never renewed


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def _header(name: str, value: str) -> bytes:
    return b"\0%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())


_FIELDS = {":method": "POST", ":scheme": "http", ":path": WORK, ":authority": "localhost", "te": "trailers"}
_REQUEST = b"".join(_header(*field) for field in {**_FIELDS, "content-type": "application/grpc"}.items())


class _Connection:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self.began = time.monotonic()
        self.calls: list[Call] = []
        self._open: dict[
            int, tuple[float, float]
        ] = {}  # by stream: when it was planned, and how late it went
        self._answered: set[int] = set()

    def call(self, stream: int, planned: float) -> None:
        late = time.monotonic() - self.began - planned
        self._open[stream] = planned, late
        headers = _REQUEST + _header("grpc-timeout", f"{max(1, int((DEADLINE - late) * 1e6))}u")
        message = _frame(_DATA, _END_STREAM, stream, _EMPTY_MESSAGE)
        self.writer.write(_frame(_HEADERS, _END_HEADERS, stream, headers) + message)
        asyncio.get_running_loop().call_later(DEADLINE - late, self._expire, stream)

    def _expire(self, stream: int) -> None:
        if stream in self._open:
            self.writer.write(_frame(_RESET, 0, stream, _CANCEL))
            self._end(stream, "DEADLINE_EXCEEDED")

    def _end(self, stream: int, code: str) -> None:
        planned, late = self._open.pop(stream)
        took = time.monotonic() - self.began - planned
        self.calls.append(Call(planned, late, took, "LATE" if code == "OK" and took > DEADLINE else code))

    async def read(self, reader: asyncio.StreamReader) -> None:
        while True:
            head = await reader.readexactly(9)
            kind, flags, stream = struct.unpack(">BBI", head[3:])
            payload = await reader.readexactly(int.from_bytes(head[:3]))
            if kind in (_SETTINGS, _PING) and not flags & _ACK:
                self.writer.write(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
            elif kind == _DATA:
                self._answered.add(stream)
            elif stream in self._open and (kind == _RESET or (kind == _HEADERS and flags & _END_STREAM)):
                self._end(stream, "OK" if stream in self._answered else "FAILED")


async def send(port: int, planned: Sequence[float]) -> dict[str, Any]:
    """Like `load.send` for one plain flow. It returns when the last call's deadline has passed."""
    if len(planned) > MOST_CALLS:
        raise ValueError(f"A flood has at most {MOST_CALLS} calls, not {len(planned)}")
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(_PREFACE + _frame(_SETTINGS, 0, 0))
    connection = _Connection(writer)
    reading = asyncio.create_task(connection.read(reader))
    try:
        for number, at in enumerate(planned):
            await asyncio.sleep(connection.began + at - time.monotonic())
            connection.call(2 * number + 1, at)
        if (await asyncio.wait([reading], timeout=DEADLINE + 0.01))[0]:
            reading.result()  # the server closed the connection
    finally:
        reading.cancel()
        writer.close()
    return {"began": connection.began, "calls": {"work": connection.calls}}
