"""Has work that a handler gives to a ThreadPoolExecutor inherit from its call, while the handler runs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._scope import CURRENT, Scope, entered


def _without_deadline(scope: Scope) -> Scope:
    return scope.replace(at=None, source="none", inbound=None)


def _run(scope: Scope, job: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    with entered(scope):
        return job(*arguments, **named)


def apply(*, deadlines: bool) -> None:
    """Only the scope is passed on: the program's other context variables stay as they are."""
    original: Any = ThreadPoolExecutor.submit

    @functools.wraps(original)
    def submit(self: ThreadPoolExecutor, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = CURRENT.get()
        if scope.owner is not None and not scope.owner.finished and not _pickles_jobs(self):
            fn = functools.partial(_run, scope if deadlines else scope.changed(_without_deadline), fn)
        return original(self, fn, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign,assignment]


def _pickles_jobs(pool: ThreadPoolExecutor) -> bool:
    module = sys.modules.get("concurrent.futures.interpreter")  # from Python 3.14
    return isinstance(pool, getattr(module, "InterpreterPoolExecutor", ()))
