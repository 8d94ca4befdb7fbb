"""Replaces another library's function with one that looks like it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` is given the original, and then its arguments."""
    original = getattr(owner, name)

    def plain(*arguments: Any, **named: Any) -> Any:
        return replacement(original, *arguments, **named)

    async def coroutine(*arguments: Any, **named: Any) -> Any:
        return await replacement(original, *arguments, **named)

    replaced = functools.wraps(original)(coroutine if inspect.iscoroutinefunction(original) else plain)
    # Guards take a function with `__wrapped__` for a sign of OpenTelemetry's instrumentation.
    vars(replaced)["__signature__"] = inspect.signature(original)
    if not hasattr(original, "__wrapped__"):
        del replaced.__wrapped__
    setattr(owner, name, replaced)
