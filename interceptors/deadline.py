"""The deadline of the work in hand. Guarded servers set it; guarded channels obey it."""

from __future__ import annotations

import contextvars
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from . import _checks as checks
from . import _headers, _wire
from ._scope import CURRENT, EMPTY, current, entered

__all__ = ["Exceeded", "after", "bind", "check", "detached", "extract", "inject", "remaining"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_H = TypeVar("_H", bound=_headers.Writable)

_READERS = {trust: _headers.Reader("deadline.extract", trust_priority=trust) for trust in (False, True)}


class Exceeded(TimeoutError):
    """The deadline has passed. Leaving a guarded handler, this is DEADLINE_EXCEEDED."""


def remaining() -> float | None:
    """Seconds left, never below 0, or None with no deadline."""
    at = current().at
    return None if at is None else max(0.0, at - time.monotonic())


def check() -> None:
    """Raises `Exceeded` if the deadline has passed."""
    at = current().at
    if at is not None and (late := time.monotonic() - at) >= 0:
        raise Exceeded(f"the deadline passed {late * 1000:.0f} ms ago")


@contextmanager
def after(timeout: checks.Duration) -> Iterator[None]:
    """Gives the block at most `timeout` seconds. An earlier deadline stays in force.

    The block is not interrupted: the deadline applies to guarded calls and to `check`.
    """
    at = time.monotonic() + checks.seconds("deadline.after: timeout", timeout, zero=True)
    with entered(current().until(at, "local")):
        yield


@contextmanager
def detached(timeout: checks.Duration | None = None) -> Iterator[None]:
    """Frees the block from the request's deadline and cancellation. The priority stays."""
    limit = checks.optional_seconds("deadline.detached: timeout", timeout, zero=True)
    at = None if limit is None else time.monotonic() + limit
    with entered(current().changed(lambda outer: outer.replace(at=at, source="local", inbound=None))):
        yield


def bind(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Makes `function` run under the present deadline, priority and trace, on any thread.

    Unlike a task, it keeps them after the handler has ended.
    """
    context = contextvars.copy_context()
    context.run(CURRENT.set, current().pinned())

    @functools.wraps(function)
    def bound(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return context.copy().run(function, *args, **kwargs)

    return bound


def inject(headers: _H) -> _H:
    """Writes the deadline and the priority, if there are any, into `headers`, and returns that.

    `headers` is a mapping, or a list of pairs such as Kafka's. Earlier entries of ours are replaced.
    """
    scope = current()
    # Work that has no deadline may pass on the headers it came with, and must not pass on theirs.
    stale = () if scope is EMPTY else (_headers.TIMEOUT, _wire.DEADLINE, _headers.SERVER_DEADLINE)
    values: dict[str, str | None] = dict.fromkeys(stale)
    if scope.at is not None:
        left = scope.at - time.monotonic()
        values[_headers.TIMEOUT] = _headers.format_timeout(left)
        values[_wire.DEADLINE] = _wire.format_time(time.time() + left)
    if scope.priority is not None:
        values[_wire.PRIORITY] = (
            None if scope.priority is _wire.UNTRUSTED else _wire.PRIORITIES[scope.priority]
        )
    if scope.request is not None:
        values[_wire.RANK] = scope.request.stamp(None, time.monotonic())
    _headers.write(headers, values)
    return headers


@contextmanager
def extract(headers: _headers.Readable | None, *, trust_priority: bool = False) -> Iterator[None]:
    """Gives the block the deadline and the priority in `headers`. An earlier deadline stays in force.

    Time spent in a queue counts. The block runs even if none is left: call `check` to drop such work.
    A raised priority counts only with `trust_priority`.
    """
    scope, _ = _READERS[checks.flag("deadline.extract: trust_priority", trust_priority)].read(headers)
    with entered(scope):
        yield
