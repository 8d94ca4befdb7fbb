"""What `Shed` knows of one call."""

from __future__ import annotations

import math
from typing import Any

from .. import Clock
from ..compartment.queue import Ticket
from .queues import DeadlineQueue

LONG_HOLD = 0.002  # seconds on the interpreter; a call that takes less costs about what refusing it would


class ShedTicket(Ticket):
    # The server sets these before the call enters,
    method = ""
    timeout = math.inf  # seconds from its arrival until its first answer is due
    deadline = math.inf  # and until its end is
    age = 0.0  # of its request, on its arrival
    paced = False  # a response stream with a near `timeout`, so it may be a job
    unread = False  # it gets its slot before its request has come

    # and these before it has answered.
    late = False
    refused_below = False  # it failed because a backend of its own was overloaded
    interpreter_seconds = 0.0  # for which it held the interpreter or the event loop

    # For a paced stream, it calls `sending` and `sent` round each message, and sets these before it leaves.
    completed = ran_out = False  # its handler came to its end; its deadline came first

    state: Any = None  # its method's
    competes_in: DeadlineQueue  # the queue of its deadline class
    number = 0  # among the calls of its method, in the order of admission
    concurrency = 0  # how many of them ran once it was admitted
    counted = False  # against its method's limit
    working = False  # it counts against the limit on its method's streams
    steps = 0  # two for each message, so that it is odd while one is being sent
    under_way_at = 0.0  # when its second was ready, since the first may only greet the caller
    seen = 0  # its messages after the first, as far as they have been looked at
    seen_at = gap = 0.0  # when the last of them was, and the seconds that each had taken
    writing_looks = 1  # looks in a row that found it waiting for its reader, as if one had at first

    def sending(self, clock: Clock) -> None:
        if self.steps == 2:
            self.under_way_at = clock()
        self.steps += 1

    def sent(self) -> None:
        self.steps += 1
