"""ASGI middleware that gives each HTTP request a deadline. It needs no extra."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from . import _checks as checks
from . import _headers, deadline
from ._refusals import Failure
from ._scope import CURRENT, EMPTY, entered

__all__ = ["DeadlineMiddleware"]


class _Request:
    answered = False  # its response has begun, or the app has ended


_REQUEST: ContextVar[_Request | None] = ContextVar("interceptors.asgi", default=None)


class DeadlineMiddleware:
    """A request gets the earlier of `timeout` and, with `inherit`, the deadline in its headers.

    The answer is 504 if that has passed on arrival, or if a timeout leaves the app before its response
    begins. The app is not interrupted: the deadline applies to guarded calls and to `deadline.check`.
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
        self._timeout = checks.optional_seconds("DeadlineMiddleware.timeout", timeout)
        self._inherit = checks.flag("DeadlineMiddleware.inherit", inherit)
        self._skew = checks.seconds("DeadlineMiddleware.max_clock_skew", max_clock_skew, zero=True)
        self._trust_priority = checks.flag("DeadlineMiddleware.trust_priority", trust_priority)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        # After a large body, uvicorn on asyncio starts a connection's next request in the last one's context.
        earlier, request = _REQUEST.get(), _Request()
        token = _REQUEST.set(request)
        try:
            with entered(EMPTY if earlier is not None and earlier.answered else CURRENT.get()):
                await self._serve(request, scope, receive, send)
        finally:
            request.answered = True
            with contextlib.suppress(ValueError):  # an abandoned coroutine is closed in another context
                _REQUEST.reset(token)

    async def _serve(self, request: _Request, scope: Any, receive: Any, send: Any) -> None:
        async def noting_send(message: Any) -> None:
            request.answered = request.answered or message["type"] == "http.response.start"
            await send(message)

        headers = scope["headers"] if self._inherit else None
        inherited = _headers.inherit(headers, max_clock_skew=self._skew, trust_priority=self._trust_priority)
        own = contextlib.nullcontext() if self._timeout is None else deadline.after(self._timeout)
        try:
            with entered(inherited), own:
                deadline.check()
                await self.app(scope, receive, noting_send)
        except Exception as error:
            if request.answered or not _is_timeout(error):
                raise
            body = b"The deadline of this request has passed.\n"
            fields = [(b"content-type", b"text/plain"), (b"content-length", b"%d" % len(body))]
            await noting_send({"type": "http.response.start", "status": 504, "headers": fields})
            await send({"type": "http.response.body", "body": body})


def _is_timeout(error: Exception) -> bool:
    if isinstance(error, ExceptionGroup):
        return all(map(_is_timeout, error.exceptions))
    failure = Failure.of(error, None)
    return failure.code == "DEADLINE_EXCEEDED" if failure else isinstance(error, deadline.Exceeded)
