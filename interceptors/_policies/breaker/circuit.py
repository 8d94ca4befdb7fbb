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
from . import settings
from .listeners import Shielded
from .permit import Permit
from .probes import SteadyProbes, TimedProbes
from .rules import Failed, Outage, Thresholds

CLOSED, OPEN, HALF_OPEN = pybreaker.STATE_CLOSED, pybreaker.STATE_OPEN, pybreaker.STATE_HALF_OPEN

STAYS_OPEN = 0.5
"""Seconds after which a stream that has not failed counts as answered, since a quiet one sends nothing."""

_OVERLOAD_LASTS = 1.0

_T = TypeVar("_T")


class _Stream(NamedTuple):
    admitted: float
    is_sent: Callable[[], bool]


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
        self._clock = clock
        self._random = random
        self._on_change = on_change
        self._has_listeners = False
        self._notifications: deque[Callable[[], None]] = deque()  # for listeners, not yet made
        self._notifying = threading.Lock()
        self._probes: SteadyProbes | TimedProbes | None = None  # None while closed
        self._openings = 0
        self._streams: dict[Permit, _Stream] = {}  # that may yet count as having stayed open, earliest first
        self._overloaded_until = -math.inf
        self._shared = Permit(object())  # by all calls of a closed period that need no tracking
        self.healthy: Permit | None = None
        """The shared permit, while a call may take it and succeed without telling the breaker. Else None."""
        self.configure(policy)

    def configure(self, policy: settings.Breaker) -> None:
        with self._lock:
            self.policy = policy
            self.adaptive = not settings.has_thresholds(policy)
            self.failure_codes = settings.failure_codes(policy)
            self.reset_timeout = policy.open_for
            self.fail_max = policy.consecutive_failures or policy.min_calls
            self._reset_counts()
            if isinstance(self._probes, TimedProbes):
                self._probes.policy = policy
            elif self._probes is not None and settings.has_fixed_wait(policy):
                self._probes = TimedProbes(policy, self._clock(), self._random, 0)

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
            self._open_for_a_time()
        self._notify()
        return True

    def half_open(self) -> None:
        with self._lock:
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
        self._rule = Outage() if self.adaptive else Thresholds(self.policy, self._clock())
        self._streams.clear()

    def _open_for_a_time(self) -> None:
        self._enter(OPEN, TimedProbes(self.policy, self._clock(), self._random, self._openings))
        self._openings += 1

    def _close(self) -> None:
        self._openings = 0
        self._shared = Permit(object())
        self._enter(CLOSED, None)

    def _enter(self, state: str, probes: SteadyProbes | TimedProbes | None) -> None:
        self._probes, self.healthy = probes, None
        self._streams.clear()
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

    def admit(self, timeout: float = math.inf, stream: Callable[[], bool] | None = None) -> Permit | None:
        """None means that the attempt may not be sent now.

        `timeout` is the time that it has. A stream gives a function that says whether it has been sent yet.
        """
        permit: Permit | None = self._shared
        if self._probes is not None or self._rule.run:
            permit = self._admit_while_failing(timeout, stream)
            self._notify()
        if self._has_listeners and permit is not None:
            for listener in self.listeners:
                listener.before_call(self, self.admit)
        return permit

    def _admit_while_failing(self, timeout: float, stream: Callable[[], bool] | None) -> Permit | None:
        with self._lock:
            now = self._clock()
            self._credit_open_streams(now)
            permit: Permit | None
            if (probes := self._probes) is None:
                permit = Permit(self._shared.period)
                self._rule.sent(permit, now)
            else:
                permit = probes.admit(now, timeout)
                if permit is not None and isinstance(probes, TimedProbes) and self.current_state == OPEN:
                    self._enter(HALF_OPEN, probes)
            if stream and permit is not None and (permit.probe or self.adaptive):
                self._streams[permit] = _Stream(now, stream)
            return permit

    def _credit_open_streams(self, now: float) -> None:
        while self._streams:
            permit, stream = next(iter(self._streams.items()))
            if now < stream.admitted + STAYS_OPEN:
                return
            if stream.is_sent():
                self._count_success(permit, now)
            else:
                self._streams[permit] = self._streams.pop(permit)._replace(admitted=now)

    def renew(self, permit: Permit) -> bool:
        """Whether an attempt that has waited since it got `permit` may still be sent on it."""
        with self._lock:
            if permit in self._streams:
                self._streams[permit] = self._streams.pop(permit)._replace(admitted=self._clock())
            return permit.period is (self._probes or self._shared.period)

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
                self._streams.pop(permit, None)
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
        self._streams.pop(permit, None)
        probes = self._probes
        if probes is None:
            if not self.adaptive and permit.period is not self._shared.period:
                return False
            self._rule.succeeded(now)
            return True
        if isinstance(probes, SteadyProbes):
            self._enter(HALF_OPEN, probes)  # listeners expect this step
        elif permit.period is not probes:
            return False
        elif not probes.passed(permit):
            return True
        if self.adaptive:
            self._rule.succeeded(now)  # it remembers the run, so as to be slower to open again
        else:
            self._reset_counts()
        self._close()
        return True

    def failed(self, permit: Permit, error: BaseException, failure: Failed) -> str | None:
        with self._lock:
            now = self._clock()
            self._streams.pop(permit, None)
            self._credit_open_streams(now)
            probes = self._probes
            if isinstance(probes, SteadyProbes):
                probes.active_at = now  # callers that were all waiting on a hung backend have not paused
            replaced = isinstance(probes, TimedProbes) and permit not in probes.running
            counts = permit.period is (probes or self._shared.period) and not replaced
            self.healthy = None
            tripped = counts and self._rule.failed(permit, now, failure)
            opens = tripped if probes is None else counts and isinstance(probes, TimedProbes)
            if opens and settings.has_fixed_wait(self.policy):
                self._open_for_a_time()
            elif opens:
                timed_out = failure.took if failure.timed_out else None
                self._enter(OPEN, SteadyProbes(now, self._random, timed_out))
        for listener in self.listeners if counts else ():
            listener.failure(self, error)
        self._notify()
        return OPEN if opens else None
