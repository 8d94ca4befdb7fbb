"""How to ask for the rest of a response stream that was cut."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import _checks as checks


@dataclass(frozen=True, init=False)
class Resume:
    """Continues a response stream after UNAVAILABLE, an idle timeout or a drain.

    `function(request, last_response)` gives the request for the rest, or None to let the stream fail.
    `last_response` is the last that the caller was given, or None, and `request` the one that it answered.
    """

    function: Callable[[Any, Any], Any]

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function) or not _takes_two(function):
            allowed = "a plain function of the request and the last response"
            raise checks.wrong("Resume.function", function, allowed)
        checks.freeze(self, function=function)


def _takes_two(function: Callable[..., Any]) -> bool:
    """It is first called when a replica dies, which is too late to learn of this."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # a builtin that has no signature
        pass
    return True
