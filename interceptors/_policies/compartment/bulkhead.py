"""The settings of a fixed compartment."""

from __future__ import annotations

from dataclasses import dataclass

from ... import _checks as checks


@dataclass(frozen=True, init=False)
class Bulkhead:
    """At most `max_concurrent` calls run and `max_queue` (default: four times as many) wait.

    With `per`, a metadata key that names callers, none takes over `max_share` (default: half) of either.
    """

    max_concurrent: int
    max_queue: int
    max_wait: float | None
    per: str | None
    max_share: float | None

    def __init__(
        self,
        max_concurrent: int,
        max_queue: int | None = None,
        max_wait: checks.Duration | None = None,
        per: str | None = None,
        max_share: float | None = None,
    ) -> None:
        checks.whole("Bulkhead.max_concurrent", max_concurrent, 1, 1_000_000)
        if max_queue is None:
            max_queue = 4 * max_concurrent
        if per is not None:
            allowed = 'a metadata key such as "x-client-id", and not a peer'
            per = checks.metadata_key("Bulkhead.per", per, allowed)
            if per == "peer":
                raise checks.wrong("Bulkhead.per", per, allowed)
            share = 0.5 if max_share is None else max_share
            max_share = checks.number("Bulkhead.max_share", share, 0, 1, above=True)
        elif max_share is not None:
            raise checks.wrong("Bulkhead.max_share", max_share, "left out unless `per` names the callers")
        checks.freeze(
            self,
            max_concurrent=max_concurrent,
            max_queue=checks.whole("Bulkhead.max_queue", max_queue, 0),
            max_wait=checks.optional_seconds("Bulkhead.max_wait", max_wait),
            per=per,
            max_share=max_share,
        )
