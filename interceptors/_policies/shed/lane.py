"""One method's calls under `Shed`: how many count as running, and when one that waits is refused.

A waiting call is refused only when it can no longer make its deadline, or when its queue stands.
"""

from __future__ import annotations

import math
from typing import cast

from ..compartment.queue import ANSWER_TIME, Queue, Ticket
from .backlog import Backlog
from .history import History
from .limit import Limit
from .ticket import ShedTicket

LONGEST_DEADLINE = 60.0  # a longer one is as good as none
_PATIENCE = 2.0  # or ten baseline latencies: it stands in for the deadline of calls that have none
_STANDING_QUEUE = 16  # and one for each slot, so that chance does not empty it and leave a slot idle


class Lane:
    def __init__(self, method: str, streams: bool, threads: int | None) -> None:
        self.method = method
        self.streams = streams
        self.threads = threads  # of the executor that runs its handler, if one does
        self.queue = Queue()
        self.history = History()
        self.limit: Limit | None = None
        self.slots = 0  # the limit as a whole number, or 0 with none
        self.running = 0  # those that count against it
        self.silent: dict[ShedTicket, None] = {}  # those that may stop counting, oldest first
        self.admitted = 0
        self.priority = 0  # of the last call that was admitted
        self.deadline = 0.0  # the usual one, in seconds
        self.interpreter_seconds = 0.0  # for which a call usually holds the interpreter
        self.needed_at = 0.0  # when the limit last made a call wait
        self.answered_at = -math.inf
        self._judged_at = -math.inf
        self._backlog = Backlog()
        self._stood: dict[int, tuple[float, int]] = {}  # for a priority: since when, and its size then

    def arrived(self, ticket: ShedTicket, now: float) -> None:
        deadline = max(ticket.timeout, 0.001)
        if deadline > LONGEST_DEADLINE:
            deadline = max(_PATIENCE, 10 * (self.limit or self.history).baseline)
        # A geometric mean, which neither a few very short deadlines nor a few very long ones can swing.
        self.deadline = self.deadline * (deadline / self.deadline) ** 0.1 if self.deadline else deadline
        self._backlog.arrived(now, self.running + self.queue.size)

    def due(self, now: float) -> bool:
        """Judging the evidence costs some microseconds, and it changes little from one call to the next."""
        if due := now - self._judged_at >= self.history.latency / 32:
            self._judged_at = now
        return due

    def work(self) -> float:
        """How many calls would be running if none queued, which is its use of whatever it waits for."""
        return self.running * self.history.baseline / max(self.history.latency, 1e-6)

    def useful_wait(self, ticket: ShedTicket) -> float:
        """Until even the quickest of its calls would be late."""
        quickest = min(self.history.baseline, self.history.quickest())
        return max(0.0, ticket.timeout - quickest - min(ANSWER_TIME, ticket.timeout / 20))

    def surplus(self, now: float, *, alone: bool) -> Ticket | None:
        """Judges whether the queue stands, and returns a waiting call that is to be refused.

        Its throughput foretells that only if it runs nearly `alone`: another method's burst may hold it up.
        """
        queue = self.queue
        for priority in reversed(queue.priorities()):
            oldest, size = queue.oldest(priority), queue.count(priority)
            if not queue.stands(priority, now):
                if not self._stands(cast(ShedTicket, oldest), now, alone=alone):
                    continue
                queue.stand(priority)
                self._stood[priority] = now, size
            # Calls from before it began to stand may be the end of a burst, which can still be served.
            since, size_then = self._stood.get(priority, (-math.inf, 0))
            if oldest.arrived >= since or size > size_then + _STANDING_QUEUE / 2:
                self._stood.pop(priority, None)
                if size > _STANDING_QUEUE + self.slots:
                    return oldest
        return None

    def is_full(self, priority: int, now: float) -> bool:
        """Whether the queue stands, and has as many calls as it keeps."""
        standing = self.queue.stands(priority, now) and priority not in self._stood
        return standing and self.queue.count(priority) >= _STANDING_QUEUE + self.slots

    def _stands(self, oldest: ShedTicket, now: float, *, alone: bool) -> bool:
        waited = now - oldest.arrived
        if oldest.timeout > LONGEST_DEADLINE:
            return waited > _PATIENCE / 4 and self._backlog.keeps_growing()
        deadline, calls = max(oldest.timeout, self.deadline), self.running + self.queue.size
        if alone and self.limit is not None and self.queue.size > _STANDING_QUEUE:
            # Slots that were only just filled have yet to show in the answers.
            throughput = max(self.history.throughput(now), self.slots / max(self.history.latency, 1e-6))
            if calls > 2 * deadline * throughput:
                return True
        if waited < deadline / 4:
            return False
        latency = min(self.history.median(), self.limit.baseline if self.limit else math.inf)
        # A baseline may date from when calls computed less.
        latency = max(latency, self.interpreter_seconds)
        return waited > deadline - 1.2 * latency - min(ANSWER_TIME, deadline / 20)
