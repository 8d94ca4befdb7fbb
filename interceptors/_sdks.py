"""What vendors' SDKs do with a failed call: they wrap its error, and some retry it for minutes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import grpc

_DEEPEST = 8
_GOOGLE_RETRY = "google.api_core.retry"


def layers(error: BaseException) -> Iterator[BaseException]:
    """The error, and each that it wraps, down to the first of gRPC's.

    A wrapper is raised `from` an error, or keeps it as an argument or an attribute. One that was merely
    raised while another was being handled may come from other work, such as a second way to pay.
    """
    for _ in range(_DEEPEST):
        yield error
        if isinstance(error, grpc.RpcError) or not isinstance(error, BaseException):
            return  # callers also ask about a future's `exception()`, which may be None
        held = (error.__cause__, *error.args, *vars(error).values())
        inner = next((each for each in held if isinstance(each, BaseException)), None)
        if inner is None:
            return
        error = inner


def first_of_group(error: BaseException) -> BaseException:
    """A task group lists its errors as they happened, so this is the one that `gather` would have raised."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def unwrapped(error: BaseException) -> BaseException:
    return list(layers(error))[-1]


def ending_retries(error: Any, exceeded: Any) -> BaseException:
    """Returns what to raise for a call that was not sent because its deadline passed or its caller left.

    Google's generated clients cannot see an inherited deadline, and some retry every status that could say it
    has passed. If such a loop is calling, it gets its own `RetryError`, which it would have ended with.
    """
    errors: Any = sys.modules.get("google.api_core.exceptions")
    frame: Any = sys._getframe() if errors is not None else None
    while frame is not None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module.startswith(_GOOGLE_RETRY) and code.co_name in ("retry_target", "retry_target_stream"):
            wrapped = errors.from_grpc_error(error)
            try:
                retried = frame.f_locals["predicate"](wrapped)
            except Exception:  # the loop is about to ask too, and to raise this
                break
            if retried:
                ending: BaseException = _retry_error(errors.RetryError, exceeded)(error.details(), wrapped)
                return ending
            break
        frame = frame.f_back
    same: BaseException = error
    return same


@functools.cache
def _retry_error(theirs: type, ours: type) -> type:
    return type("RetryError", (theirs, ours), {"__module__": __name__})
