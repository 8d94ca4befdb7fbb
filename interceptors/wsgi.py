"""WSGI middleware that gives each HTTP request a deadline. It needs no extra."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from . import _checks as checks
from . import _headers, deadline
from ._http.serving import Answer, Settings, answer_to
from ._scope import CURRENT

__all__ = ["DeadlineMiddleware", "DjangoErrors", "handle_error"]

_T = TypeVar("_T")

_HEADERS = {name: f"HTTP_{name.upper().replace('-', '_')}" for name in _headers.READ}
_METHOD: ContextVar[str | None] = ContextVar("interceptors.wsgi", default=None)


class DeadlineMiddleware:
    """A request gets the earlier of `timeout` and, with `inherit`, the deadline in its headers.

    It answers 504 and 503 as `interceptors.asgi.DeadlineMiddleware` does. Flask and Django catch a view's
    errors first, so they also need `handle_error` or `DjangoErrors`.
    """

    def __init__(
        self,
        app: WSGIApplication,
        timeout: checks.Duration | None = None,
        *,
        inherit: bool = True,
        max_clock_skew: checks.Duration = 60.0,
        trust_priority: bool = False,
    ) -> None:
        self.app = app
        self._settings = Settings(timeout, inherit, max_clock_skew, trust_priority)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        exchange = _Exchange(self._settings, environ, start_response)
        try:
            exchange.run(deadline.check)
            with _noting_files(environ) as is_file:
                body = exchange.run(self.app, environ, exchange.start_response)
        except BaseException as error:
            return exchange.answer(error)
        # These bodies run no more app code. Left unwrapped, they let a server set a length or use sendfile.
        if type(body) in (list, tuple) or is_file(body):
            exchange.finished = True
            exchange.begin()
            return body
        return _Body(exchange, body)


@contextmanager
def _noting_files(environ: WSGIEnvironment) -> Iterator[Callable[[object], bool]]:
    """Yields a test of whether a body came from the server's `wsgi.file_wrapper`.

    That need not be a class. uWSGI's is a function that returns the file, and later knows it by identity.
    """
    wrap = environ.get("wsgi.file_wrapper")
    if wrap is None or isinstance(wrap, type):
        yield lambda body: wrap is not None and isinstance(body, wrap)
        return
    files = []

    def noting(*arguments: Any, **named: Any) -> Any:
        files.append(file := wrap(*arguments, **named))
        return file

    environ["wsgi.file_wrapper"] = noting
    try:
        yield lambda body: any(body is file for file in files)
    finally:
        environ["wsgi.file_wrapper"] = wrap


class _Exchange:
    """One request. Its status is held back until its body begins, so that an error can still replace it."""

    def __init__(self, settings: Settings, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        self.finished = False  # the response has ended
        headers = {name: environ[key] for name, key in _HEADERS.items() if key in environ}
        self._scope, self._added = settings.read(headers, self)
        self._method = environ.get("REQUEST_METHOD")
        self._start_response = start_response
        self._held: tuple[Any, ...] | None = None
        self._write: Callable[[bytes], object] | None = None
        self._begun = False

    def run(self, step: Callable[..., _T], *arguments: Any) -> _T:
        """Between the steps of a streamed body the thread is the server's, and must not keep the deadline."""
        outer, method = CURRENT.set(self._scope), _METHOD.set(self._method)
        try:
            return step(*arguments)
        finally:
            self._scope = CURRENT.get()  # a generator may be inside a block of its own
            CURRENT.reset(outer)
            _METHOD.reset(method)

    def start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], object]:
        if self._begun:
            return self._start_response(status, headers, exc_info)
        self._held = status, [*headers, *self._added] if self._added else headers
        return self._write_now

    def _write_now(self, data: bytes) -> object:
        self.begin()
        assert self._write is not None
        return self._write(data)

    def begin(self) -> None:
        if not self._begun and self._held is not None:
            self._begun = True
            self._write = self._start_response(*self._held)

    def answer(self, error: BaseException) -> Iterable[bytes]:
        self.finished = True
        if self._begun or (answer := answer_to(error, self._method)) is None:
            raise error
        self._begun = True
        return _respond(answer._replace(headers=answer.headers + self._added), {}, self._start_response)


class _Body:
    def __init__(self, exchange: _Exchange, body: Iterable[bytes]) -> None:
        self._exchange = exchange
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        exchange = self._exchange
        try:
            chunks = exchange.run(iter, self._body)
            while (chunk := exchange.run(next, chunks, None)) is not None:
                exchange.begin()
                yield chunk
        except Exception as error:
            yield from exchange.answer(error)
        finally:
            exchange.finished = True
        exchange.begin()

    def close(self) -> None:
        self._exchange.finished = True
        if hasattr(self._body, "close"):
            self._exchange.run(self._body.close)


def _respond(answer: Answer, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    start_response(f"{answer.status.value} {answer.status.phrase}", answer.headers)
    return [answer.body]


def handle_error(error: Exception) -> Any:
    """For Flask's `register_error_handler(Exception, ...)`. Other errors go on as they would without it."""
    if callable(error):  # one of Werkzeug's HTTP errors, which are responses
        return error
    if (answer := answer_to(error, _METHOD.get())) is None:
        raise error
    return functools.partial(_respond, answer)


class DjangoErrors:
    """For Django's `MIDDLEWARE`. It answers a view's timeout, outage or refusal as the middleware does."""

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self._get_response = get_response
        self._response = importlib.import_module("django.http").HttpResponse

    def __call__(self, request: Any) -> Any:
        return self._get_response(request)

    def process_exception(self, request: Any, exception: Exception) -> Any:
        # Django's own errors, such as Http404, are the view's chosen answer, whatever they were raised from.
        chosen = any(kind.__module__.startswith("django.") for kind in type(exception).__mro__)
        if chosen or (answer := answer_to(exception, request.method)) is None:
            return None
        return self._response(answer.body, status=answer.status.value, headers=dict(answer.headers))
