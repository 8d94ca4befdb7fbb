"""Logging that cannot flood: one line for each topic every ten seconds, with a count of those left out."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

LOGGER = logging.getLogger("interceptors")

_QUIET_FOR = 10.0
_MOST_TOPICS = 4096
_topics: dict[Hashable, tuple[float, int]] = {}

_P = ParamSpec("_P")
_T = TypeVar("_T")


def due(topic: Hashable, level: int) -> bool:
    """Whether `sparingly` would write a line now, and not only count one."""
    return LOGGER.isEnabledFor(level) and time.monotonic() >= _topics.get(topic, (0.0, 0))[0]


def sparingly(topic: Hashable, level: int, message: str, *values: object, trace: bool = False) -> None:
    """A topic outlives its owner, so it names one by a token such as `object()`: an `id` is used again."""
    if not LOGGER.isEnabledFor(level):
        return
    now = time.monotonic()
    quiet_until, left_out = _topics.get(topic, (now, 0))
    if now < quiet_until:
        _topics[topic] = quiet_until, left_out + 1
        return
    if len(_topics) >= _MOST_TOPICS:
        _topics.clear()
    _topics[topic] = now + _QUIET_FOR, 0
    more = f" (and {left_out} more like it since the last report)" if left_out else ""
    try:  # noqa: SIM105
        LOGGER.log(level, message + more, *values, exc_info=trace)
    except Exception:  # a broken log handler, which leaves nowhere to report it
        pass


def fault(name: str) -> None:
    """Logs the exception that is being handled, which the call is to survive."""
    sparingly(name, logging.ERROR, "%s failed; the call goes on without it", name, trace=True)


def harmless(function: Callable[_P, _T]) -> Callable[_P, _T | None]:
    """Makes a fault in `function` a log line and a result of None."""

    @functools.wraps(function)
    def guarded(*arguments: _P.args, **named: _P.kwargs) -> _T | None:
        try:
            return function(*arguments, **named)
        except Exception:
            fault(function.__qualname__)
            return None

    return guarded
