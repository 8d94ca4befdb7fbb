"""One method's breaker: its state, behind pybreaker's interface.

pybreaker holds the state's name and the listeners. Admission is ours: pybreaker holds its lock across a call,
counts only consecutive failures, lets every probe through and uses the wall clock.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import pybreaker

from .. import Clock, Random
from ..reach import has_more_time
from . import settings
from .listeners import Shielded
from .permit import Permit
from .probes import SteadyProbes, TimedProbes
from .rules import Failed, Outage, Thresholds

CLOSED, OPEN, HALF_OPEN = pybreaker.STATE_CLOSED, pybreaker.STATE_OPEN, pybreaker.STATE_HALF_OPEN

STAYS_OPEN = 0.5
"""Seconds after which a stream that has not failed counts as answered, since a quiet one sends nothing.

It is also the least time for which a unary probe must stay open to show that quick failures have ended.
"""

_OVERLOAD_LASTS = 1.0  # seconds after a refusal for overload

_T = TypeVar("_T")


class _Watched(NamedTuple):
    admitted: float
    is_sent: Callable[[], bool]
    stream: bool


class Circuit(pybreaker.CircuitBreaker):
    """Listeners are called with the lock free, so that they may use this breaker, others and the guard."""

    def __init__(
        self,
        name: str,
        policy: settings.Breaker,
        clock: Clock,
        random: Random,
        on_change: Callable[[str], None],
    ) -> None:
        super().__init__(name=name)
        self._lock = threading.RLock()  # pybreaker's own methods take it too, while they call it that
        self._clock = clock
        self._random = random
        self._on_change = on_change
        self._has_listeners = False
        self._notifications: deque[Callable[[], None]] = deque()  # for listeners, not yet made
        self._notifying = threading.Lock()
        self._probes: SteadyProbes | TimedProbes | None = None  # None while closed
        self._openings = 0
        self._watched: dict[Permit, _Watched] = {}  # calls that may yet have stayed open, earliest first
        self._overloaded_until = -math.inf
        self._shared = Permit(object(), shared=True)
        self.healthy: Permit | None = None
        """The shared permit, while a call may take it and succeed without telling the breaker. Else None."""
        self.configure(policy)

    def configure(self, policy: settings.Breaker) -> None:
        with self._lock:
            self.policy = policy
            self.adaptive = not settings.has_thresholds(policy)
            self.failure_codes = settings.failure_codes(policy)
            self.reset_timeout = policy.open_for or settings.OPEN_FOR
            self.fail_max = policy.consecutive_failures or policy.min_calls or settings.MIN_CALLS
            self._reset_counts()
            if isinstance(self._probes, TimedProbes):
                self._probes.policy = policy
            elif self._probes is not None and settings.has_fixed_wait(policy):
                self._probes = TimedProbes(policy, self._clock(), self._random, 0, self._probes.reach)

    def after_fork(self) -> None:
        self._lock, self._notifying = threading.RLock(), threading.Lock()
        self._reset_counts()
        if isinstance(self._probes, TimedProbes):
            self._probes.running.clear()

    # pybreaker's own interface

    def add_listener(self, listener: pybreaker.CircuitBreakerListener) -> None:
        with self._lock:
            super().add_listener(
                cast(pybreaker.CircuitBreakerListener, Shielded(listener, self._notifications))
            )
            self._has_listeners, self.healthy = True, None

    @property
    def fail_counter(self) -> int:
        return self._rule.run

    def call(self, func: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
        """As pybreaker's, but with the lock free while `func` runs, since the method's calls need it."""
        with self._lock:
            state = self.state
        return state.call(func, *args, **kwargs)

    def open(self) -> bool:
        with self._lock:
            self._openings = 0
            self._restart()
            self._open_for_a_time(math.inf)
        self._notify()
        return True

    def half_open(self) -> None:
        with self._lock:
            self._restart()
            self._enter(HALF_OPEN, TimedProbes(self.policy, self._clock(), self._random, None))
        self._notify()

    def close(self) -> None:
        with self._lock:
            self._reset_counts()
            self._close()
        self._notify()

    # Changes of state

    def _reset_counts(self) -> None:
        self.healthy = None
        self._rule = Outage() if self.adaptive else Thresholds(self.policy)
        self._watched.clear()

    def _restart(self) -> None:
        """Calls that are in flight, and failures so far, count no more."""
        self._shared = Permit(object(), shared=True)
        self._rule.restart()

    def _open(self, now: float) -> None:
        reach = self._rule.reach
        if settings.has_fixed_wait(self.policy):
            self._restart()  # the rule now judges the calls that are out of reach
            self._open_for_a_time(reach)
        else:
            self._shared = Permit(object(), shared=True)
            self._enter(OPEN, SteadyProbes(now, self._random, reach))

    def _open_for_a_time(self, reach: float) -> None:
        self._enter(OPEN, TimedProbes(self.policy, self._clock(), self._random, self._openings, reach))
        self._openings += 1

    def _close(self) -> None:
        self._openings = 0
        self._restart()
        self._enter(CLOSED, None)

    def _enter(self, state: str, probes: SteadyProbes | TimedProbes | None) -> None:
        self._probes, self.healthy = probes, None
        self._watched.clear()
        before = self.current_state
        {OPEN: super().open, HALF_OPEN: super().half_open, CLOSED: super().close}[state]()
        if state != before:
            self._notifications.append(partial(self._on_change, state))

    def _notify(self) -> None:
        """One thread at a time, so that listeners hear changes in order. No thread waits for another."""
        while self._notifications and self._notifying.acquire(blocking=False):
            try:
                while self._notifications:
                    self._notifications.popleft()()
            finally:
                self._notifying.release()

    # Admission

    def admit(
        self, timeout: float = math.inf, is_sent: Callable[[], bool] | None = None, *, stream: bool = False
    ) -> Permit | None:
        """None means that the attempt may not be sent now. `timeout` is the time that it has.

        If its staying open would say something, `is_sent` tells whether it has been sent yet.
        """
        permit: Permit | None = self._shared
        if self._probes is not None or self._rule.run:
            with self._lock:
                now = self._clock()
                self._credit_open_calls(now)
                permit = self._admit_while_failing(now, timeout)
                if is_sent and permit is not None and self._is_worth_watching(permit, stream):
                    self._watched[permit] = _Watched(now, is_sent, stream)
            self._notify()
        if self._has_listeners and permit is not None:
            for listener in self.listeners:
                listener.before_call(self, self.admit)
        return permit

    def _admit_while_failing(self, now: float, timeout: float) -> Permit | None:
        probes, permit = self._probes, None
        if probes is None or has_more_time(timeout, probes.reach):
            self._rule.sent(permit := Permit(self._shared.period), now)
        else:
            permit = probes.admit(now, timeout)
            if permit is not None and isinstance(probes, TimedProbes) and self.current_state == OPEN:
                self._enter(HALF_OPEN, probes)
        return permit

    def _is_worth_watching(self, permit: Permit, stream: bool) -> bool:
        if stream:
            return permit.probe or self.adaptive
        return permit.period is self._probes and isinstance(self._probes, SteadyProbes)

    def _credit_open_calls(self, now: float) -> None:
        while self._watched:
            permit, call = next(iter(self._watched.items()))
            if now < call.admitted + (STAYS_OPEN if call.stream else max(STAYS_OPEN, self._rule.patience)):
                return
            if not call.is_sent():
                self._watched[permit] = self._watched.pop(permit)._replace(admitted=now)
            elif call.stream:
                self._count_success(permit, now)
            else:  # what opened the breaker has ended. If a hang took its place, that must open it anew
                self._enter(HALF_OPEN, self._probes)
                self._reset_counts()
                self._close()

    def _is_current(self, permit: Permit) -> bool:
        return permit.period is self._probes or permit.period is self._shared.period

    def renew(self, permit: Permit) -> bool:
        """Whether an attempt that has waited since it got `permit` may still be sent on it."""
        with self._lock:
            if permit in self._watched:
                self._watched[permit] = self._watched.pop(permit)._replace(admitted=self._clock())
            return self._is_current(permit)

    def reopens_in(self) -> float:
        """Seconds until the next probe is due."""
        return 0.0 if (probes := self._probes) is None else max(0.0, probes.due - self._clock())

    # Outcomes

    def note_overload(self) -> None:
        self._overloaded_until = self._clock() + _OVERLOAD_LASTS

    def overloaded(self) -> bool:
        """The server is shedding load. Some of the calls that it takes will be late, but it is not down."""
        return self._clock() < self._overloaded_until

    def release(self, permit: Permit) -> None:
        """Neither failure nor success."""
        if permit is not self._shared:
            with self._lock:
                self._watched.pop(permit, None)
                self._rule.released(permit)
                if self._probes is not None:
                    self._probes.released(permit, self._clock())

    def succeeded(self, permit: Permit) -> str | None:
        """Like `failed`, returns the new state if this changed it."""
        with self._lock:
            was_open = self._probes is not None
            if not self._count_success(permit, self._clock()):
                return None
            closed = was_open and self._probes is None
            if self._probes is None and self._rule.at_rest and not self._has_listeners:
                self.healthy = self._shared
        if closed:
            self._notify()
        if self._has_listeners:
            for listener in self.listeners:
                listener.success(self)
        return CLOSED if closed else None

    def _count_success(self, permit: Permit, now: float) -> bool:
        """False if the call is too old to count. The default rule takes any answer as a sign of life."""
        self._watched.pop(permit, None)
        probes = self._probes
        if probes is None or (isinstance(probes, TimedProbes) and permit.period is self._shared.period):
            if not self.adaptive and not self._is_current(permit):
                return False
            self._rule.succeeded(permit, now)
            return True
        if isinstance(probes, SteadyProbes):
            self._enter(HALF_OPEN, probes)  # listeners expect this step
        elif permit.period is not probes:
            return False
        elif not probes.passed(permit):
            return True
        self._rule.succeeded(permit, now)
        self._close()
        return True

    def failed(self, permit: Permit, error: BaseException, failure: Failed) -> str | None:
        with self._lock:
            now = self._clock()
            self._watched.pop(permit, None)
            self._credit_open_calls(now)
            self.healthy = None
            probes, counts, opens = self._probes, self._is_current(permit), False
            if isinstance(probes, SteadyProbes):
                probes.active_at = now  # callers that were all waiting on a hung backend have not paused
                if counts:
                    self._rule.failed(permit, now, failure)
                    probes.reach, probes.timed_out = max(probes.reach, self._rule.reach), failure.reach
            elif probes is not None and permit.period is probes:
                if opens := (counts := permit in probes.running):
                    self._open_for_a_time(min(probes.reach, failure.reach))
            elif opens := counts and self._rule.failed(permit, now, failure):
                self._open(now)
            if not counts:
                self._rule.released(permit)
        for listener in self.listeners if counts else ():
            listener.failure(self, error)
        self._notify()
        return OPEN if opens else None
