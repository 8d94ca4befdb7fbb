"""The deadline of the work in hand. Guarded servers set it; guarded channels obey it."""

from __future__ import annotations

import contextvars
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from ._config import checks
from ._scope import CURRENT, Scope, entered

__all__ = ["Exceeded", "after", "bind", "check", "detached", "remaining"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Exceeded(TimeoutError):
    """The deadline has passed. Leaving a guarded handler, this is DEADLINE_EXCEEDED."""


def remaining() -> float | None:
    """Seconds left, never below 0, or None with no deadline."""
    at = CURRENT.get().at
    return None if at is None else max(0.0, at - time.monotonic())


def check() -> None:
    """Raises `Exceeded` if the deadline has passed."""
    at = CURRENT.get().at
    if at is not None and (late := time.monotonic() - at) >= 0:
        raise Exceeded(f"the deadline passed {late * 1000:.0f} ms ago")


@contextmanager
def after(timeout: checks.Duration) -> Iterator[None]:
    """Gives the block at most `timeout` seconds. An earlier deadline stays in force.

    The block is not interrupted: the deadline applies to guarded calls and to `check`.
    """
    at = time.monotonic() + checks.seconds("deadline.after: timeout", timeout, zero=True)
    outer = CURRENT.get()
    sooner = outer.at is None or at < outer.at
    with entered(Scope(at, "local", outer.priority, outer.inbound) if sooner else outer):
        yield


@contextmanager
def detached(timeout: checks.Duration | None = None) -> Iterator[None]:
    """Frees the block from the request's deadline and cancellation. The priority stays."""
    limit = checks.optional_seconds("deadline.detached: timeout", timeout, zero=True)
    at = None if limit is None else time.monotonic() + limit
    with entered(Scope(at, "local", CURRENT.get().priority, None)):
        yield


def bind(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Makes `function` run under the present deadline, priority and trace, on any thread."""
    context = contextvars.copy_context()

    @functools.wraps(function)
    def bound(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return context.copy().run(function, *args, **kwargs)

    return bound
