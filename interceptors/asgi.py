"""ASGI middleware that gives each HTTP request a deadline. It needs no extra."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from . import _checks as checks
from . import deadline
from ._http.serving import Answer, Settings, answer_to
from ._scope import CURRENT, EMPTY, entered

__all__ = ["DeadlineMiddleware", "handle_error"]


class _Request:
    answered = False  # its response has begun, or the app has ended


_REQUEST: ContextVar[_Request | None] = ContextVar("interceptors.asgi", default=None)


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

        try:
            with entered(self._settings.scope(scope["headers"])):
                deadline.check()
                await self.app(scope, receive, noting_send)
        except Exception as error:
            if request.answered or (answer := answer_to(error, scope.get("method"))) is None:
                raise
            await _respond(answer, scope, receive, noting_send)


async def handle_error(request: Any, error: Exception) -> Any:
    """An exception handler for Starlette and FastAPI. It answers as the middleware does, or raises."""
    if (answer := answer_to(error, request.scope.get("method"))) is None or request.scope["type"] != "http":
        raise error
    return functools.partial(_respond, answer)


async def _respond(answer: Answer, scope: Any, receive: Any, send: Any) -> None:
    headers = [(name.encode(), value.encode()) for name, value in answer.headers]
    await send({"type": "http.response.start", "status": answer.status.value, "headers": headers})
    await send({"type": "http.response.body", "body": answer.body})
