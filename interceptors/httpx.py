"""httpx transports that obey the deadline, and pass it on to the hosts that you name."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from . import _checks as checks
from . import deadline
from ._scope import CURRENT

try:
    import httpx
except ImportError as error:
    raise ImportError("interceptors.httpx needs the http extra: install grpc-guards[http]") from error

__all__ = ["AsyncDeadlineTransport", "DeadlineTransport"]

_HOST = re.compile(r"(\*\.)?([\w-]+(?:\.[\w-]+)*|\[[0-9a-fA-F:.]+\])\.?(?::([0-9]{1,5}))?")
_SHORTEST = 0.001  # a timeout of 0 would make the socket non-blocking
_TIMER_SLACK = 0.002


# A timeout that the deadline caused is still httpx's, and leaves a guarded handler as DEADLINE_EXCEEDED.
class _ConnectExceeded(httpx.ConnectTimeout, deadline.Exceeded): ...


class _ReadExceeded(httpx.ReadTimeout, deadline.Exceeded): ...


class _WriteExceeded(httpx.WriteTimeout, deadline.Exceeded): ...


class _PoolExceeded(httpx.PoolTimeout, deadline.Exceeded): ...


_EXCEEDED: dict[type, type[httpx.TimeoutException]] = {
    httpx.ConnectTimeout: _ConnectExceeded,
    httpx.WriteTimeout: _WriteExceeded,
    httpx.PoolTimeout: _PoolExceeded,
}


class _Timeouts(dict[str, float | None]):
    """httpcore asks for each timeout as its phase begins, so that one is given what is left by then."""

    def __init__(self, own: dict[str, float | None], at: float) -> None:
        self._own, self._at = own, at
        super().__init__({phase: self.get(phase) for phase in ("pool", "connect", "write", "read")})

    def get(self, phase: str, default: Any = None, /) -> Any:
        left, own = max(_SHORTEST, self._at - monotonic()), self._own.get(phase)
        return left if own is None else min(own, left)


@contextmanager
def _blaming(at: float) -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException as error:
        if monotonic() < at - _TIMER_SLACK or isinstance(error, deadline.Exceeded):
            raise
        raise _EXCEEDED.get(type(error), _ReadExceeded)("the deadline passed") from error


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A read timeout starts anew with each chunk, so it alone would let a slow body run for ever."""

    def __init__(self, stream: Any, at: float) -> None:
        self._stream, self._at = stream, at

    def _in_time(self, chunk: bytes) -> bytes:
        if monotonic() >= self._at:
            raise _ReadExceeded("the deadline passed while the body was read")
        return chunk

    def __iter__(self) -> Iterator[bytes]:
        with _blaming(self._at):
            yield from map(self._in_time, self._stream)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _blaming(self._at):
            async for chunk in self._stream:
                yield self._in_time(chunk)

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()


class _Rules:
    def __init__(self, hosts: Iterable[str], margin: checks.Duration) -> None:
        name = type(self).__name__
        if isinstance(hosts, str | bytes) or not isinstance(hosts, Iterable):
            raise checks.wrong(f"{name}.hosts", hosts, 'a list such as ["stock.internal"]')
        self._hosts = [_parse_host(f"each of {name}.hosts", host) for host in hosts]
        self._margin = checks.seconds(f"{name}.margin", margin, zero=True)

    def _named(self, url: httpx.URL) -> bool:
        host, port = url.host.lower().removesuffix("."), url.port or (443 if url.scheme == "https" else 80)
        return any(
            (host.endswith(f".{name}") if below else host == name) and only in (None, port)
            for below, name, only in self._hosts
        )

    def _prepare(self, request: httpx.Request) -> tuple[httpx.Request, float | None]:
        """Works on a copy: a redirect is built from the original, and may lead to any host."""
        at, named = CURRENT.get().at, self._named(request.url)
        if at is None and not named:
            return request, None
        copy = httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=request.stream,
            extensions=dict(request.extensions),
        )
        if isinstance(copy.stream, httpx.ByteStream):  # as httpx does, so that `content` is there
            copy.read()
        if at is None:
            deadline.inject(copy.headers)  # the priority
            return copy, None
        at -= self._margin
        if (left := at - monotonic()) <= 0:
            raise _ConnectExceeded(f"not sent, as the deadline passed {-left * 1000:.0f} ms ago")
        copy.extensions["timeout"] = _Timeouts(request.extensions.get("timeout", {}), at)
        if named:
            with deadline.after(min(left, checks.LONGEST)):
                deadline.inject(copy.headers)
        return copy, at


def _parse_host(setting: str, host: object) -> tuple[bool, str, int | None]:
    if not isinstance(host, str) or not (match := _HOST.fullmatch(host.strip())):
        raise checks.wrong(setting, host, '"host", "host:port" or "*.domain"')
    return bool(match[1]), match[2].strip("[]").lower(), int(match[3]) if match[3] else None


class DeadlineTransport(_Rules, httpx.BaseTransport):
    """Caps every request's timeouts by the time left less `margin`. Only `hosts` are sent the headers."""

    def __init__(
        self,
        transport: httpx.BaseTransport | None = None,
        *,
        hosts: Iterable[str] = (),
        margin: checks.Duration = 0.005,
    ) -> None:
        super().__init__(hosts, margin)
        given = checks.optional("DeadlineTransport.transport", transport, httpx.BaseTransport)
        self._transport = given or httpx.HTTPTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request, at = self._prepare(request)
        if at is None:
            return self._transport.handle_request(request)
        with _blaming(at):
            response = self._transport.handle_request(request)
        response.stream = _Body(response.stream, at)
        return response

    def close(self) -> None:
        self._transport.close()


class AsyncDeadlineTransport(_Rules, httpx.AsyncBaseTransport):
    """`DeadlineTransport` for an `httpx.AsyncClient`."""

    def __init__(
        self,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        hosts: Iterable[str] = (),
        margin: checks.Duration = 0.005,
    ) -> None:
        super().__init__(hosts, margin)
        given = checks.optional("AsyncDeadlineTransport.transport", transport, httpx.AsyncBaseTransport)
        self._transport = given or httpx.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request, at = self._prepare(request)
        if at is None:
            return await self._transport.handle_async_request(request)
        with _blaming(at):
            response = await self._transport.handle_async_request(request)
        response.stream = _Body(response.stream, at)
        return response

    async def aclose(self) -> None:
        await self._transport.aclose()
