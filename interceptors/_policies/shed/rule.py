"""When a method gets a limit, and when it loses it again.

Calls are evidence only against calls that have no more time than they had. So a limit holds back the deadline
class that was overloaded and the shorter ones, and extends to longer ones once those are overloaded too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ..._wire import NORMAL
from ..compartment.limiter import NO_LIMIT
from . import cpu
from .evidence import FIRST_ANSWERS
from .limit import HEADROOM, Limit, Reading
from .method import MethodState
from .queues import NO_DEADLINE, deadline_class
from .ticket import ShedTicket

THREADS_BUSY = "threads_busy"
_INTERPRETER_FULL = "interpreter_full"
_REQUESTS_COMPETE = "requests_compete"
_REFUSED_BELOW = "refused_below"

_FEW_CALLS = 4  # running or waiting; no limit would be much lower
_JUDGEMENTS = 32  # in each latency at most: one costs some microseconds, and evidence changes slowly
_UNSETTLED = 2  # times a baseline that rests on the first answers, which are the quick ones
_SLOWEST_BASELINE = 0.25  # of the deadline, so that twice the baseline is still well in time
_FIRST_LATENCY = 1 / 3  # of the deadline, under a new limit: room for a throughput that was overestimated
_FIRST_SLOTS = 2  # at least, so that one slow call does not stop the method
_BLIND_SLOTS = 8  # or half the running calls, at least, when late calls hide the throughput
_LONG_QUEUE = 0.25  # of the deadline, as the wait for a thread
_DEARER, _AS_SLOW = 4, 0.8  # times the work and the latency, of a method that another one waits behind
_OWN_FAULT = 1 / 3  # of the deadline. A late call that ran for less had lost its time before it began
_URGENT_MARGIN = 0.5  # of the deadline, which is left to more urgent calls that share the resource
_SHARES = 0.5  # of this method's latency; a quicker method does not wait for the same resource
_COMPUTING_ROUND = 2.5  # seconds. A second slot seldom helps a handler that only computes
_ONLY_COMPUTES = 0.75  # of its latency
_TIGHT_LATENCY = 4  # baselines. A request feels each of its calls, so no probe may double their latency
_BELIED = 2.5  # times the throughput on which a limit began
_CALM_SECONDS, _CALM_LATENCIES = 1.0, 2  # with no wait, which end a limit; a shorter lull is chance


class Change(NamedTuple):
    """A method's limit has started or ended."""

    method: str
    limit: int | None  # None if it has ended
    evidence: str
    figures: str


class Rule:
    def __init__(self, least: int, most: int, on_change: Callable[[Change], object]) -> None:
        self._least, self._most = least, most
        self._on_change = on_change
        self.methods: dict[object, MethodState] = {}
        self.limited: dict[MethodState, str] = {}  # with the evidence for each
        self.interpreter = cpu.Interpreter()

    def answered(self, ticket: ShedTicket, now: float, running: int) -> None:
        """Takes a call that has ended, while `running` calls of all methods count."""
        method: MethodState = ticket.state
        history, limit, interpreter = method.history, method.limit, self.interpreter
        history.record(now, ticket, method.admitted - ticket.number, method.running)
        interpreter.record(method, now, ticket.interpreter_seconds)
        if limit is None and not ticket.cut:
            history.learn_baseline(now, now - ticket.since)
            if len(history.recent) >= FIRST_ANSWERS and not ticket.refused_below:
                method.requests.unloaded = min(method.requests.unloaded, history.baseline)
        # A limit that began on other evidence allows too many calls, so this one replaces it.
        if interpreter.full and self.limited.get(method) != _INTERPRETER_FULL:  # noqa: SIM102
            if interpreter.is_filled_by(method, running + 1):
                value, baseline = cpu.first_limit(method, running + 1)
                method.guessed = True
                self._start(
                    method, now, _INTERPRETER_FULL, history.usual_timeout(-NO_DEADLINE), value, baseline
                )
                method.limited_class = NO_DEADLINE  # this evidence owes nothing to deadlines
                return
        if (ticket.refused_below or method.below.in_trial) and self._spare_backends(ticket, now):
            return
        if ticket.late and (ticket.tenant is not None or ticket.tier < NORMAL):
            self._find_culprit(now)
        if (method.requests.crowds_out or not ticket.is_plain()) and self._tighten(ticket, now):
            return
        busy = method.running + (queue := ticket.competes_in).size > _FEW_CALLS
        if due := (busy or limit is not None) and now - method.judged_at >= history.latency / _JUDGEMENTS:
            method.judged_at = now
            if queue.deadline_class > method.limited_class and len(history.recent) >= FIRST_ANSWERS:
                self._weigh(method, now, history.usual_timeout(method.limited_class))
        if limit is not None and method.limit is limit:
            self._follow(ticket, limit, now, due=due)

    def _find_culprit(self, now: float) -> None:
        """A method may have hours to serve its own calls, and keep others waiting behind its handler."""
        busiest = max(self.methods.values(), key=lambda each: each.running)
        history, unloaded = busiest.history, busiest.requests.unloaded
        if busiest.running > _BLIND_SLOTS and history.latency > HEADROOM * unloaded:
            busiest.requests.crowds_out |= history.queue_grows(now) or history.slowed_by_load()

    def _tighten(self, ticket: ShedTicket, now: float) -> bool:
        """Starts a limit close to the method's capacity, if its requests or tenants need one."""
        method: MethodState = ticket.state
        requests, evidence, timeout = method.requests, self.limited.get(method), ticket.timeout + ticket.age
        crowds_out, requests.crowds_out = requests.crowds_out, False
        if ticket.late and (ticket.began is not None or ticket.draw is not None):
            method.request_fails(ticket, now)
        if (
            evidence in (_REQUESTS_COMPETE, _REFUSED_BELOW, _INTERPRETER_FULL)
            or requests.unloaded == math.inf
        ):
            return False
        if not crowds_out and now >= requests.overloaded_until and evidence in (None, THREADS_BUSY):
            return False
        value, baseline = requests.first_limit(method.history.throughput(now), method.service_times.at_once)
        self._start(
            method, now, _REQUESTS_COMPETE, max(timeout, method.timeout if evidence else 0), value, baseline
        )
        method.limited_class = NO_DEADLINE  # or a caller could pass the queue by asking for more time
        return True

    def _spare_backends(self, ticket: ShedTicket, now: float) -> bool:
        """Halves the calls that run while backends refuse theirs, for as long as that costs no answers."""
        method: MethodState = ticket.state
        has_cut = self.limited.get(method) == _REFUSED_BELOW
        verdict = method.below.verdict(ticket, now, method.slots if has_cut else 0)
        if verdict == "give up":
            self.lift(method, "others_overload", "its backends refuse calls however few it sends")
        elif verdict == "cut":
            latency = min(method.requests.unloaded, method.history.latency)
            fits = max(_BLIND_SLOTS, HEADROOM * method.below.goodput * latency)
            value = min(ticket.concurrency, method.slots or math.inf) / 2
            self._start(method, now, _REFUSED_BELOW, ticket.timeout, min(value, fits), latency)
        return verdict is not None

    def _weigh(self, method: MethodState, now: float, timeout: float) -> None:
        """Starts a limit if calls with this timeout are overloaded."""
        history, deadline, running = method.history, method.deadline(timeout), method.running
        if history.has_dear_calls(now):
            return
        throughput, slowest = history.throughput(now), _SLOWEST_BASELINE * deadline
        baseline = min(history.baseline * (1 if history.settled else _UNSETTLED) or math.inf, slowest)
        fits = max(_FIRST_SLOTS, throughput * deadline * _FIRST_LATENCY)
        if history.misses_deadlines(timeout) and not self._waits_behind_another(method):
            value = max(fits, min(running / 2, _BLIND_SLOTS))
            self._start(method, now, "missed_deadlines", timeout, value, baseline)
        elif history.falls_behind(now, running, deadline) and history.queue_grows(now):
            if not self._waits_behind_another(method):
                self._start(method, now, "growing_backlog", timeout, fits, baseline, doubted=True)
        elif (own := deadline_class(timeout)) <= method.limited_class:
            return
        elif method.limit is not None and running > method.slots and history.slowed_by_load():
            self._start(method, now, "growing_backlog", timeout, min(fits, running), baseline)
        elif method.threads and method.queues[own].size > throughput * deadline * _LONG_QUEUE:
            baseline = baseline if history.queue_grows(now) else slowest
            self._start(method, now, THREADS_BUSY, timeout, method.threads, baseline)

    def _waits_behind_another(self, method: MethodState) -> bool:
        """Whether a method that does far more work is as slow. If they share a resource, that one yields."""
        work, latency = _DEARER * method.work(), _AS_SLOW * method.history.latency
        return any(other.work() > work and other.history.latency > latency for other in self.methods.values())

    def _start(
        self,
        method: MethodState,
        now: float,
        evidence: str,
        timeout: float,
        value: float,
        baseline: float,
        *,
        doubted: bool = False,
    ) -> None:
        throughput, latency = method.history.throughput(now), method.history.latest().latency
        start = Reading(throughput * latency, latency) if doubted else None
        method.limit = Limit(now, max(self._least, value), baseline, start, method.history.calm)
        method.timeout, method.limited_class, method.needed_at = timeout, deadline_class(timeout), now
        self._set_slots(method, method.limit)
        self.limited[method] = evidence
        figures = (
            f"{method.running} calls running and {method.waiting} waiting, "
            f"{throughput:.0f} answers a second, latency {latency * 1000:.0f} ms, "
            f"deadline {method.deadline(timeout) * 1000:.0f} ms"
        )
        self._on_change(Change(method.name, method.slots, evidence, figures))

    def _follow(self, ticket: ShedTicket, limit: Limit, now: float, *, due: bool) -> None:
        method: MethodState = ticket.state
        latency, deadline = now - ticket.since, method.deadline(method.timeout)
        if method.guessed and ticket.since >= limit.changed_at:
            method.guessed = False
            if better := cpu.corrected_limit(method, latency, ticket.interpreter_seconds):
                method.limit = Limit(now, *better, None, method.history.calm)
                return self._set_slots(method, method.limit)
        late = ticket.late and latency > _OWN_FAULT * min(ticket.timeout, deadline)
        if late and self.limited[method] != _REQUESTS_COMPETE and method.history.is_late_by_nature(now):
            return self.lift(method, "dear_calls", "its late calls are slow by nature, and hold up no others")
        shorter = ticket.competes_in.deadline_class < deadline_class(method.timeout)
        if late and shorter and ticket.timeout < HEADROOM * limit.baseline:
            return None  # no limit that suits the others would have saved it
        late = late or ticket.refused_below
        restored = limit.restore(now, Reading(ticket.concurrency, latency, in_time=not late))
        pressed = method.waiting > 0
        complete = not restored and limit.record(now, latency, method.running, late=late, pressed=pressed)
        computes = (
            method.slots == 1
            and self.interpreter.full
            and method.interpreter_seconds > _ONLY_COMPUTES * method.history.latency
        )
        if complete and not (computes and now - limit.changed_at < _COMPUTING_ROUND):
            others = (each.limit.baseline for each in self.limited if each.limit and each is not method)
            limit.adjust(now, self._tolerable(method, deadline), max(others, default=0.0), self._least)
        elif due and limit.start is not None:
            self._reconsider(method, limit.start, now)
        elif due and self.limited[method] == THREADS_BUSY:
            self._weigh(method, now, method.timeout)  # the threads themselves may be far too many
        if method.limit is limit:
            self._set_slots(method, limit)

    def _set_slots(self, method: MethodState, limit: Limit) -> None:
        method.slots = min(round(limit.value), self._most, method.threads or NO_LIMIT)

    def _tolerable(self, method: MethodState, deadline: float) -> float:
        """The longest latency that a limit may cause. It leaves a margin if more urgent calls share it."""
        if self.limited[method] == _REQUESTS_COMPETE and method.limit is not None:
            return min(deadline, _TIGHT_LATENCY * method.limit.baseline)
        priority, latency = method.priority, _SHARES * method.history.latency
        others = (other for other in self.methods.values() if other.running and other.priority < priority)
        return deadline * (_URGENT_MARGIN if any(other.history.latency > latency for other in others) else 1)

    def _reconsider(self, method: MethodState, start: Reading, now: float) -> None:
        """A limit may have started on the first few answers of a burst, which the rest then belie."""
        throughput, before = method.history.throughput(now), start.concurrency / start.latency
        if self._waits_behind_another(method):
            self.lift(method, "other_method", "its calls wait behind those of a dearer method")
        elif throughput > _BELIED * before:
            self.lift(method, "throughput_rose", f"from {before:.0f} to {throughput:.0f} answers a second")

    def lift_unneeded(self, now: float) -> None:
        for method in list(self.limited):
            if method.running >= method.slots or method.waiting or now < method.requests.overloaded_until:
                method.needed_at = now
            elif now - method.needed_at > max(_CALM_SECONDS, _CALM_LATENCIES * method.history.latency):
                self.lift(method, "calm", f"no call has waited for {now - method.needed_at:.1f} s")

    def lift(self, method: MethodState, evidence: str, figures: str) -> None:
        del self.limited[method]
        method.limit, method.slots, method.limited_class = None, 0, -NO_DEADLINE
        method.guessed = False
        self._on_change(Change(method.name, None, evidence, figures))
