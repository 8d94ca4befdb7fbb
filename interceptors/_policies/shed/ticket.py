"""What `Shed` knows of one call."""

from __future__ import annotations

import math
from typing import Any

from ..compartment.queue import Ticket
from .queues import DeadlineQueue


class ShedTicket(Ticket):
    # The server sets these before the call enters,
    method = ""
    timeout = math.inf  # seconds from its arrival to its deadline
    age = 0.0  # of its request, on its arrival
    streams = False
    unread = False  # it gets its slot before its request has come

    # and these before it has answered.
    late = False
    refused_below = False  # it failed because a backend of its own was overloaded
    interpreter_seconds = 0.0  # for which it held the interpreter or the event loop

    state: Any = None  # its method's
    competes_in: DeadlineQueue  # the queue of its deadline class
    number = 0  # among the calls of its method, in the order of admission
    concurrency = 0  # how many of them ran once it was admitted
    counted = False  # against its method's limit
