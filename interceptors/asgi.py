"""ASGI middleware that gives each HTTP request a deadline. It needs no extra."""

from __future__ import annotations

import functools
import math
from collections.abc import Awaitable, Callable
from typing import Any

from . import _checks as checks
from . import deadline
from ._http.serving import Answer, Settings, answer_to
from ._scope import EMPTY, entered

__all__ = ["DeadlineMiddleware", "handle_error"]


# The messages that can be a response's last, each with the field by which it says that it is not.
_MORE = {
    "http.response.body": "more_body",
    "http.response.zerocopysend": "more_body",
    "http.response.pathsend": None,
}
_NO_BODY = (204, 304)


class DeadlineMiddleware:
    """A request gets the earlier of `timeout` and, with `inherit`, the deadline in its headers.

    The answer is 504 if that has passed on arrival, or if a timeout leaves the app before its response
    begins, and 503 if a gRPC outage or refusal does so on an idempotent HTTP method. The app is not
    interrupted: the deadline applies to guarded calls and to `deadline.check`.
    """

    def __init__(
        self,
        app: Callable[[Any, Any, Any], Awaitable[None]],
        timeout: checks.Duration | None = None,
        *,
        inherit: bool = True,
        max_clock_skew: checks.Duration = 60.0,
        trust_priority: bool = False,
    ) -> None:
        self.app = app
        self._settings = Settings(timeout, inherit, max_clock_skew, trust_priority)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        exchange = _Exchange(self._settings, scope["headers"], receive, send)
        try:
            with entered(exchange.scope):
                deadline.check()
                await self.app(scope, exchange.receive, exchange.send)
        except Exception as error:
            if exchange.begun or (answer := answer_to(error, scope.get("method"))) is None:
                raise
            await _respond(answer, scope, receive, exchange.send)
        finally:
            exchange.finished = True


class _Exchange:
    """One request, which is finished when its response ends. The app may go on, with background tasks.

    The server is called with an empty scope, since uvicorn can start a connection's next request in the
    context of whoever last called it.
    """

    def __init__(self, settings: Settings, headers: Any, receive: Any, send: Any) -> None:
        self.scope, self._added = settings.read(headers, self)
        self._receive, self._send = receive, send
        self.begun = self.finished = self._disconnected = False
        self._unsent = math.inf  # bytes of the stated length

    async def receive(self) -> Any:
        with entered(EMPTY):
            message = await self._receive()
        if message["type"] == "http.disconnect":  # a handler that has yet to answer keeps its deadline
            self._disconnected = True
            self.finished |= self.begun
        return message

    async def send(self, message: Any) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            self.begun = True
            headers = [*message.get("headers", ()), *_encoded(self._added)]
            message = {**message, "headers": headers}
            self.finished |= message["status"] in _NO_BODY
            for name, value in headers:
                if name == b"content-length" and value.isdigit():
                    self._unsent = float(value)
        # Starlette's BaseHTTPMiddleware says that the body is over only after background tasks have begun.
        self._unsent -= len(message.get("body") or b"")
        self.finished |= self._unsent <= 0
        self.finished |= self._disconnected or (kind in _MORE and not message.get(_MORE[kind]))
        try:
            with entered(EMPTY):
                await self._send(message)
        except OSError:  # how a server may tell of a disconnect
            self.finished = True
            raise


async def handle_error(request: Any, error: Exception) -> Any:
    """An exception handler for Starlette and FastAPI. It answers as the middleware does, or raises."""
    if (answer := answer_to(error, request.scope.get("method"))) is None or request.scope["type"] != "http":
        raise error
    return functools.partial(_respond, answer)


def _encoded(headers: list[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers]


async def _respond(answer: Answer, scope: Any, receive: Any, send: Any) -> None:
    headers = _encoded(answer.headers)
    await send({"type": "http.response.start", "status": answer.status.value, "headers": headers})
    await send({"type": "http.response.body", "body": answer.body})
