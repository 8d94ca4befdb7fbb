"""Whether a method's overload costs whole requests or tenants, though most of its calls are answered in time.

A queue can order only the calls that wait in it. So such a method gets a limit close to its capacity, which
moves the queue from behind its handler into its compartment, and new requests are refused early.
"""

from __future__ import annotations

import math
from typing import Literal, cast

from ..compartment.queue import Queue, Ticket
from .evidence import History
from .limit import HEADROOM, TINY
from .queues import LONGEST_DEADLINE
from .ticket import ShedTicket

_NEW_REQUESTS_WAIT = 0.25  # of their time, which leaves the rest for their other calls
_DRAWN_REQUESTS_WAIT = 0.5  # longer, so that replicas choose among more requests, and more often agree
_LASTS = 2.0  # deadlines after the last early refusal; a shorter lull is chance
_QUEUED = 1.5  # times the unloaded latency, which shows that calls wait behind the handler
_FEWEST_SLOTS = 8  # of a first limit, since cheap calls end first and make the capacity look small
_SLOWEST_START = 4  # times the unloaded latency, for the baseline of a first limit

_TRIAL_CALLS, _TRIAL_REFUSALS = 16, 3  # this many refusals from below, among so many calls, are no chance
_COSTLY = 0.7  # of the goodput before a cut. With less, it is other callers that overload the backend
_SETTLING = 0.25  # of the deadline, after a cut, for the calls of failed requests to leave the backends
_GIVE_UP_FOR = 30.0  # seconds, after such a cut


class Requests:
    def __init__(self) -> None:
        self.overloaded_until = -math.inf  # new requests are refused early
        self.crowds_out = False  # its queue has made a tenant's call or an urgent one late
        self.unloaded = math.inf  # the lowest baseline latency that it has had
        self._failed_at = -math.inf

    def note(self, now: float, deadline: float) -> None:
        self.overloaded_until = now + _LASTS * deadline

    def failing(self, history: History, now: float, deadline: float, *, waited: float) -> None:
        """A request's call is late, or will be. Two in a deadline, with a queue to blame, are no chance."""
        queued = waited > _NEW_REQUESTS_WAIT * deadline or history.latency > _QUEUED * self.unloaded
        if queued and now - self._failed_at < deadline:
            self.note(now, deadline)
        self._failed_at = now

    def first_limit(self, throughput: float, at_once: int) -> tuple[float, float]:
        """Its value and baseline. `at_once` calls are known to be served side by side."""
        value = max(_FEWEST_SLOTS, HEADROOM * max(throughput * self.unloaded, at_once))
        baseline = at_once / max(throughput, TINY)
        return value, min(max(baseline, self.unloaded), _SLOWEST_START * self.unloaded)

    def stale(self, queue: Queue, priority: int, now: float, deadline: float) -> Ticket | None:
        """A new request's call that has waited too long to be worth starting."""
        for ticket in cast(list[ShedTicket], queue.oldest_few(priority)):
            share = _NEW_REQUESTS_WAIT if ticket.draw is None else _DRAWN_REQUESTS_WAIT
            waited_long = now - ticket.arrived > share * min(ticket.timeout, deadline)
            if waited_long and ticket.began is None and not ticket.modest:
                self.note(now, deadline)
                return ticket
        return None


class RefusalsBelow:
    """Tells when a method's own calls overload its backends, so that fewer at once would finish more.

    A trial counts the calls that began after the last cut, from one that was refused.
    """

    def __init__(self) -> None:
        self.goodput = 0.0  # in the last trial that had refusals
        self._sure_goodput = 0.0  # the same, if it rests on enough answers
        self.in_trial = False
        self._since = -math.inf
        self._began = 0.0
        self._calls = self._refused = 0

    def verdict(self, ticket: ShedTicket, now: float, slots: int) -> Literal["cut", "give up"] | None:
        """`slots` are those that the last cut left, or 0 with none."""
        if ticket.since < self._since:
            return None
        if not self.in_trial:
            self.in_trial, self._began, self._calls, self._refused = True, ticket.since, 0, 0
        self._calls += 1
        self._refused += ticket.refused_below
        if self._calls < _TRIAL_CALLS:
            return None
        if self._refused < _TRIAL_REFUSALS:
            self.in_trial = False
            return None
        answers, before = self._calls - self._refused, self._sure_goodput
        self.goodput = answers / max(now - self._began, TINY)
        self._sure_goodput = self.goodput if answers >= _TRIAL_CALLS / 3 else 0.0
        costly = slots == 1 or (slots > 0 and 0 < self._sure_goodput < _COSTLY * before)
        self.in_trial, self._since = (
            False,
            now + (_GIVE_UP_FOR if costly else _SETTLING * min(ticket.timeout, LONGEST_DEADLINE)),
        )
        return "give up" if costly else "cut"
