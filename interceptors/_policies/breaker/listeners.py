"""Calls a user's pybreaker listeners safely."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ... import _log as log


class Shielded:
    """A user's listener, kept from aborting a change of state or failing a call."""

    def __init__(self, listener: object, notifications: deque[Callable[[], None]]) -> None:
        self._listener = listener
        self._log_owner = object()
        self._notifications = notifications

    def __eq__(self, other: object) -> bool:
        return self._listener == other

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._listener, name)
        if name not in ("before_call", "failure", "success", "state_change"):
            return found

        def shielded(*arguments: object) -> None:
            try:
                found(*arguments)
            except Exception:
                log.sparingly(
                    (self._log_owner, name), logging.ERROR, "A breaker listener's %s failed", name, trace=True
                )

        if name == "state_change":  # pybreaker calls it under the lock, half way through the change
            return lambda *arguments: self._notifications.append(partial(shielded, *arguments))
        return shielded
