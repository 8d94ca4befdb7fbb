"""httpx transports that obey the deadline, and pass it on to the hosts that you name."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, TypeVar

from . import _checks as checks
from . import deadline
from ._http import calling, connecting

try:
    import httpx

    from ._http import http2, httpx_connect
    from ._private.httpx import wrap_backend, wrap_transports
except ImportError as error:
    raise ImportError("interceptors.httpx needs the http extra: pip install httpx") from error

__all__ = ["AsyncDeadlineTransport", "DeadlineTransport", "obey_deadline"]


# A timeout that the deadline caused is both httpx's own error and a `deadline.Exceeded`.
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
        return calling.capped(self._own.get(phase), self._at)


@contextmanager
def _marking_exceeded(at: float) -> Iterator[None]:
    """Makes a timeout that the deadline caused a `deadline.Exceeded` as well."""
    try:
        yield
    except httpx.TimeoutException as error:
        if not calling.is_due(at) or isinstance(error, deadline.Exceeded):
            raise
        raise _EXCEEDED.get(type(error), _ReadExceeded)("the deadline passed") from error


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A read timeout starts anew with each chunk, so it alone would let a slow body run for ever."""

    def __init__(self, stream: Any, at: float) -> None:
        self._stream, self._at = stream, at

    def __iter__(self) -> Iterator[bytes]:
        with _marking_exceeded(self._at):
            for chunk in self._stream:
                if monotonic() >= self._at:
                    self.close()  # as after httpx's own timeout, the connection is not held
                    raise _ReadExceeded("the deadline passed while the body was read")
                yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _marking_exceeded(self._at):
            async for chunk in self._stream:
                if monotonic() >= self._at:
                    await self.aclose()
                    raise _ReadExceeded("the deadline passed while the body was read")
                yield chunk

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()


def _adapt(transport: object) -> None:
    """Applies to httpx's own transport, also inside the transports that wrap it."""
    http2.keep_apart(transport)
    is_async = isinstance(transport, httpx.AsyncBaseTransport)
    wrap_backend(transport, lambda backend: httpx_connect.bounded(backend, is_async=is_async))
    for inner in getattr(transport, "__dict__", {}).values():
        if isinstance(inner, httpx.BaseTransport | httpx.AsyncBaseTransport):
            _adapt(inner)


def _prepare(
    rules: calling.Rules, request: httpx.Request
) -> tuple[httpx.Request, float | None, calling.Peer | None]:
    """Works on a copy: a redirect is built from the original, and may lead to any host."""
    url = request.url
    at, peer = rules.ends_at(_ConnectExceeded), rules.named(url.scheme, url.host, url.port)
    if at is None and peer is None:
        return request, None, None
    extensions = dict(request.extensions)
    copy = httpx.Request(
        request.method, url, headers=request.headers, stream=request.stream, extensions=extensions
    )
    if isinstance(copy.stream, httpx.ByteStream):  # as httpx does, so that `content` is there
        copy.read()
    if at is not None:
        copy.extensions["timeout"] = _Timeouts(request.extensions.get("timeout", {}), at)
        copy.extensions[http2.ALONE] = True
    if peer is not None:
        peer.write(copy.headers, at)
    return copy, at, peer


def _received(response: httpx.Response, at: float, peer: calling.Peer | None) -> httpx.Response:
    if peer is not None:
        peer.read(response.headers)
    response.stream = _Body(response.stream, at)
    return response


class DeadlineTransport(httpx.BaseTransport):
    """Caps every request's timeouts by the time left less `margin`. Only `hosts` are sent the headers."""

    def __init__(
        self,
        transport: httpx.BaseTransport | None = None,
        *,
        hosts: Iterable[str] = (),
        margin: checks.Duration = 0.005,
    ) -> None:
        self._rules = calling.Rules(type(self).__name__, hosts, margin)
        given = checks.optional("DeadlineTransport.transport", transport, httpx.BaseTransport)
        self._transport = given or httpx.HTTPTransport()
        _adapt(self._transport)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request, at, peer = _prepare(self._rules, request)
        token = connecting.ENDS_AT.set(at)
        try:
            if at is None:
                return self._transport.handle_request(request)
            with _marking_exceeded(at):
                return _received(self._transport.handle_request(request), at, peer)
        finally:
            connecting.ENDS_AT.reset(token)

    def close(self) -> None:
        self._transport.close()


class AsyncDeadlineTransport(httpx.AsyncBaseTransport):
    """`DeadlineTransport` for an `httpx.AsyncClient`."""

    def __init__(
        self,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        hosts: Iterable[str] = (),
        margin: checks.Duration = 0.005,
    ) -> None:
        self._rules = calling.Rules(type(self).__name__, hosts, margin)
        given = checks.optional("AsyncDeadlineTransport.transport", transport, httpx.AsyncBaseTransport)
        self._transport = given or httpx.AsyncHTTPTransport()
        _adapt(self._transport)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request, at, peer = _prepare(self._rules, request)
        token = connecting.ENDS_AT.set(at)
        try:
            if at is None:
                return await self._transport.handle_async_request(request)
            with _marking_exceeded(at):
                return _received(await self._transport.handle_async_request(request), at, peer)
        finally:
            connecting.ENDS_AT.reset(token)

    async def aclose(self) -> None:
        await self._transport.aclose()


_Client = TypeVar("_Client", httpx.Client, httpx.AsyncClient)


def obey_deadline(client: _Client, *, hosts: Iterable[str] = (), margin: checks.Duration = 0.005) -> _Client:
    """Wraps every transport of `client`, a proxy's and a mounted one too, and returns the client."""
    if not isinstance(client, httpx.Client | httpx.AsyncClient):
        raise checks.wrong("obey_deadline: client", client, "an httpx.Client or an httpx.AsyncClient")
    kind: Any = DeadlineTransport if isinstance(client, httpx.Client) else AsyncDeadlineTransport
    rules = calling.Rules("obey_deadline", hosts, margin)

    def wrapped(transport: Any) -> Any:
        ours = kind(transport._transport if isinstance(transport, kind) else transport)
        ours._rules = rules
        return ours

    wrap_transports(client, wrapped)
    return client
