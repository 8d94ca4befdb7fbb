"""Whether and when an inbound call may run. Each step leaves its verdict in `refused`."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic, time
from typing import Any

from .. import _threads, _wire
from .._policies.gate import Gate
from .._policies.line import Place, Ticket
from .._refusals import Refused
from .inbound import Inbound
from .intake import Breather

ANSWER_TIME = 0.01  # for a refusal to reach the caller before its deadline
_SETTLED_STREAM = 1.0
_STALLED_REQUEST = 0.5


class Admission(Inbound):
    rated = False
    gate: Gate | None = None
    ticket: Ticket | None = None
    timer: _threads.Timer | None = None
    pooled: int | None = None  # its number among the calls that wait for the server's own pool
    started: float | None = None

    def check_rate_early(self) -> float | None:
        """For a call that has no context yet. Returns its likely deadline. An expired call uses no token."""
        at = self.likely_deadline()
        if at is None or at > monotonic():
            self.check_rate()
        return at

    def check_rate(self, context: Any = None) -> None:
        """The local limit. One for each peer has to wait for a call that has a `context`."""
        buckets = self.plan.buckets
        if buckets is None or self.rated or self.refused is not None:
            return
        if buckets.policy.per != "peer":
            self.rate_key: object = self._value(buckets.policy.per)
        elif context is None:
            return
        else:
            peer = self.peer(context)  # such as ipv4:10.0.0.1:5000
            self.rate_key = peer.rpartition(":")[0] if peer.startswith("ipv") else peer
        self.rated = True
        taken, wait = buckets.take(self.rate_key)
        if not taken:
            self.refused = self.plan.over_rate(buckets, wait)

    def peer(self, context: Any) -> str:
        return str(context.peer())

    def needs_shared_rate(self) -> bool:
        shared = self.plan.shared
        return shared is not None and self.rated and self.refused is None and shared.worth_asking()

    def shared_rate(self) -> Refused | None:
        """Blocks while it asks Redis."""
        assert self.plan.shared is not None and self.plan.buckets is not None
        wait = self.plan.shared.take(self.rate_key)
        return None if wait is None else self.plan.over_rate(self.plan.buckets, wait)

    def enter(self, at: float | None, wake: Callable[[], object]) -> float | None:
        """Asks for a slot. A number means: wait that long at most for `wake`, then call `stop_waiting`."""
        plan, gate = self.plan, self.plan.gate
        if gate is None or self.refused is not None:
            return None
        now, rank = monotonic(), self.rank
        if plan.ceilings is not None:
            self.refused = plan.ceilings.refusal(rank, now, idle=not gate.running)
            if self.refused is not None:
                return None
        per = gate.bulkhead and gate.bulkhead.per
        self.gate = gate
        self.ticket = Ticket(
            rank, hash(self._value(per)) if per else None, wake if plan.enforce else _nothing
        )
        place = gate.enter(self.ticket)
        if place is Place.REFUSED:
            self.refused = plan.full(gate)
        if place is not Place.WAITING or not plan.enforce:
            return None
        self._hopeless_at = math.inf
        self._discount_stalled(gate)
        if at is not None:
            self._hopeless_at = at - max(ANSWER_TIME, plan.latency.needed(now, at - self.arrived))
        return max(0.0, min(gate.max_wait(rank), self._hopeless_at - now))

    def stop_waiting(self) -> bool:
        """The wait has run out. True if this ended it; otherwise `wake` has been or is being called."""
        assert self.gate is not None and self.ticket is not None
        self._discount_stalled(self.gate)
        if not self.gate.give_up(self.ticket):
            return False
        if monotonic() >= self._hopeless_at - 0.001:
            waited = (monotonic() - self.arrived) * 1000
            why = f"after {waited:.0f} ms in the queue of {self.plan.compartment}, too little time is left"
            self.refused = Refused(_wire.CANNOT_FINISH, why)
        return True

    def after_waiting(self) -> None:
        if self.refused is None and self.gate and self.ticket and self.ticket.place is Place.REFUSED:
            self.refused = self.plan.full(self.gate)

    def expect_request(self) -> bool:
        """For an adapter that admits a call before its request has come. If true, `got_request` is due."""
        if self.plan.sheds and self.ticket is not None and self.ticket.place is Place.HOLDING:
            self.plan.unread[self.ticket] = monotonic()
            return True
        return False

    def got_request(self) -> None:
        if self.ticket is not None:
            self.plan.unread.pop(self.ticket, None)

    def _discount_stalled(self, gate: Gate) -> None:
        """An adaptive limit moves only on answers, so a few silent callers would fill it for good."""
        for ticket, since in self.plan.unread.copy().items():
            if monotonic() - since > _STALLED_REQUEST:
                self.plan.unread.pop(ticket, None)
                gate.mark_lasting(ticket)

    def start(self) -> Refused | None:
        """The last look before the handler. Returns the refusal to answer with, if any."""
        now, plan, at = monotonic(), self.plan, self.at
        # A call that went straight to a worker is always tried, which keeps the estimate fresh.
        if at is not None and now - self.arrived > 0.005 and self.refused is None:
            self._check_time(now, at)
        if self.report is not None:
            self.report.waited(now - self.arrived)
        if self.refused is not None:
            plan.count(self.refused, self.report)
            if plan.enforce:
                if self.source == "absolute":
                    self.server_time = time() - (now - self.arrived)
                return self.refused
        self.started = now
        if self.streams and plan.sheds and self.ticket is not None:
            self.timer = _threads.later(_SETTLED_STREAM, self._mark_lasting)
        return None

    def _check_time(self, now: float, at: float) -> None:
        if now >= at:
            self.refused = Refused(_wire.EXPIRED, f"the deadline passed {(now - at) * 1000:.0f} ms ago")
            return
        latency = self.plan.latency
        if self.gate is not None and self.ticket is not None and self.plan.enforce:
            crowded = self.ticket.waited and self.gate.waiting > 0
        else:
            others = self.pooled is not None and self.intake.pooled > self.pooled
            crowded = others and now - self.arrived > latency.quantiles(now)[0] / 4
        if crowded and at - now < (needed := latency.needed(now, at - self.arrived)):
            why = (
                f"{(at - now) * 1000:.0f} ms left, {needed * 1000:.0f} ms needed, and other calls are waiting"
            )
            self.refused = Refused(_wire.CANNOT_FINISH, why)

    def _mark_lasting(self) -> None:
        assert self.gate is not None and self.ticket is not None
        self.gate.mark_lasting(self.ticket)

    def breather(self, burnt: float) -> Breather | None:
        """Given how long the handler held the CPU or loop. The adapter must see a breather to its end."""
        if burnt > Breather.WORTH_IT and self.gate is not None and self.plan.sheds and self.plan.enforce:
            return Breather(self.intake, self.gate, burnt)
        return None

    def release(self) -> None:
        """Returns the slot or the place in line. Safe to call twice."""
        if self.gate is not None and self.ticket is not None:
            self.plan.unread.pop(self.ticket, None)
            self.gate.leave(self.ticket)


def _nothing() -> None:
    pass
