"""How many calls of a compartment may run. This is all that a compartment knows of `Bulkhead` or `Shed`."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from .queue import Queue, Ticket
from .service_time import ServiceTimes

NO_LIMIT = 1_000_000


class Limiter:
    """A fixed number, with one queue for each tier. `Shed` overrides the rest.

    The compartment's lock covers each method.
    A ticket stays with the limiter that it came with, also after the compartment has got another.
    """

    def __init__(self, most: int) -> None:
        self.most = most
        self._queues: defaultdict[int, Queue] = defaultdict(Queue)
        self._service_times = ServiceTimes(most)

    def arrived(self, ticket: Any, now: float) -> Queue:
        """Returns the queue in which the call is to wait, if it must. Sets its `service_times`."""
        ticket.service_times = self._service_times
        return self._queues[ticket.tier]

    def capacity(self, ticket: Any) -> int:
        """How many calls like this one may run now, if that is fewer than `most`."""
        return NO_LIMIT

    def has_room(self, ticket: Any) -> bool:
        """Asked only while fewer than `most` calls run."""
        return True

    def crowding(self, ticket: Any, now: float) -> tuple[int, ...]:
        """Among the heads of several queues, the one with the least goes first."""
        return ()

    def surplus(self, ticket: Any, now: float) -> Ticket | None:
        """A call in this one's queue that should be refused now."""
        return None

    def is_full(self, ticket: Any, now: float) -> bool:
        """Whether one more call like this waiting one would be `surplus`."""
        return False

    def admitted(self, ticket: Any, now: float) -> None:
        """The call has got its slot."""

    def answered(self, ticket: Any, now: float) -> None:
        """The call has given its first answer, or has run out of time."""

    def is_served(self, ticket: Any, running: int) -> bool:
        """Whether an open stream takes something that waiting calls lack, so that its tenant pays."""
        return True

    def left(self, ticket: Any, now: float) -> None:
        """The call has returned its slot."""

    def retire(self) -> None:
        """The compartment has got another limiter, so this one is to hold no call back."""

    def snapshot(self, running: int, now: float) -> dict[str, Any]:
        return {"limit": self.most}
