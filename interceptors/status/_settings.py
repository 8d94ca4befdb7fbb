"""A method's settings as plain data, for the checks of a chain."""

from __future__ import annotations

from typing import Any

from .._config import protos
from .._config.table import Table
from .._policies.retry import safe_codes


def of_method(table: Table, method: str, target: str | None) -> dict[str, Any]:
    """The settings in effect that must agree with those of other hops."""
    resolved = table.resolve(method, target)
    values, keys = resolved.values, resolved.keys
    timeouts = {
        field: {"seconds": values[field], "key": keys.get(field)}
        for field in ("timeout", "first_message_timeout")
        if values[field] is not None
    }
    settings = {"timeouts": timeouts, "priority": values["priority"]}
    if "trust_priority" in values:
        return settings | {"trust_priority": values["trust_priority"]}
    retry = values["retry"]
    if retry is not None and retry.attempt_timeout is not None:
        timeouts["attempt_timeout"] = {"seconds": retry.attempt_timeout, "key": keys.get("retry")}
    return settings | {
        "inherit": values["inherit"],
        "max_attempts": 1 if retry is None else retry.max_attempts,
        "retry_codes": [] if retry is None else sorted(safe_codes(retry, protos.declared_idempotent(method))),
    }
