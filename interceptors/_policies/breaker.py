"""Stops calling a method that keeps failing.

pybreaker holds the state and the listeners. Admission, probes and the window are ours: pybreaker holds its
lock across a call, counts only consecutive failures, lets every probe through and uses the wall clock.
"""

from __future__ import annotations

import logging
import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import pybreaker

from .. import _checks as checks
from .. import _log as log
from . import Clock, Random

CLOSED, OPEN, HALF_OPEN = pybreaker.STATE_CLOSED, pybreaker.STATE_OPEN, pybreaker.STATE_HALF_OPEN

_BUCKETS = 10
_LONGEST_OPEN = 8  # times open_for
_PROBE_LIFE = 10.0
_OVERLOAD_LASTS = 1.0
_FAILURES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "INTERNAL", "UNKNOWN", "DATA_LOSS")


@dataclass(frozen=True, init=False)
class Breaker:
    """Opens on a failure rate over `window` seconds or on a run of failures, then probes after `open_for`."""

    failure_rate: float | None
    window: float
    min_calls: int
    consecutive_failures: int | None
    slow_call: float | None
    open_for: float
    probes: int
    codes: frozenset[str]

    def __init__(
        self,
        failure_rate: float | None = 0.5,
        window: checks.Duration = 10.0,
        min_calls: int = 20,
        consecutive_failures: int | None = 10,
        slow_call: checks.Duration | None = None,
        open_for: checks.Duration = 5.0,
        probes: int = 1,
        codes: checks.Codes = _FAILURES,
    ) -> None:
        if failure_rate is not None:
            failure_rate = checks.number("Breaker.failure_rate", failure_rate, 0, 1, above=True)
        if consecutive_failures is not None:
            checks.whole("Breaker.consecutive_failures", consecutive_failures, 1)
        checks.freeze(
            self,
            failure_rate=failure_rate,
            window=checks.seconds("Breaker.window", window),
            min_calls=checks.whole("Breaker.min_calls", min_calls, 1),
            consecutive_failures=consecutive_failures,
            slow_call=checks.optional_seconds("Breaker.slow_call", slow_call),
            open_for=checks.seconds("Breaker.open_for", open_for),
            probes=checks.whole("Breaker.probes", probes, 1, 1000),
            codes=checks.codes("Breaker.codes", codes),
        )


class Permit:
    """Leave to send. It counts only while it is the breaker's present one, or one of its probes."""

    __slots__ = ("probe",)

    def __init__(self, probe: bool) -> None:
        self.probe = probe


class _Shielded:
    """A user's listener, kept from aborting a change of state or failing a call."""

    def __init__(self, listener: object, news: deque[Callable[[], None]]) -> None:
        self._listener = listener
        self._log_owner = object()
        self._news = news

    def __eq__(self, other: object) -> bool:
        return self._listener == other

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._listener, name)
        if name not in ("before_call", "failure", "success", "state_change"):
            return found

        def shielded(*arguments: object) -> None:
            try:
                found(*arguments)
            except Exception:
                log.sparingly(
                    (self._log_owner, name), logging.ERROR, "A breaker listener's %s failed", name, trace=True
                )

        if name == "state_change":  # pybreaker calls it under the lock, half way through the change
            return lambda *arguments: self._news.append(partial(shielded, *arguments))
        return shielded


class Circuit(pybreaker.CircuitBreaker):
    """Listeners are called with the lock free, so that they may use this breaker, others and the guard."""

    def __init__(
        self, name: str, policy: Breaker, clock: Clock, random: Random, on_change: Callable[[str], None]
    ) -> None:
        super().__init__(name=name)
        self._clock = clock
        self._random = random
        self._on_change = on_change
        self._watched = False
        self._news: deque[Callable[[], None]] = deque()  # of changes of state, not yet told
        self._telling = threading.Lock()
        self._probes: dict[Permit, float] = {}
        self._probes_passed = 0
        self._openings = 0
        self._open_until = self._bucket_ends = 0.0
        self._calls = 0
        self._overloaded_until = -math.inf
        self.closed_permit: Permit | None = Permit(probe=False)
        self.configure(policy)

    def configure(self, policy: Breaker) -> None:
        with self._lock:
            self.policy = policy
            self.reset_timeout = policy.open_for
            self.fail_max = policy.consecutive_failures or policy.min_calls
            self._forget()

    def after_fork(self) -> None:
        self._lock, self._telling = threading.RLock(), threading.Lock()
        self._probes.clear()

    # pybreaker's own interface

    def add_listener(self, listener: pybreaker.CircuitBreakerListener) -> None:
        super().add_listener(cast(pybreaker.CircuitBreakerListener, _Shielded(listener, self._news)))
        self._watched = True

    @property
    def fail_counter(self) -> int:
        return self._run

    def open(self) -> bool:
        with self._lock:
            self._openings = 0
            self._open()
        self._tell()
        return True

    def half_open(self) -> None:
        with self._lock:
            self._enter(HALF_OPEN, super().half_open)
        self._tell()

    def close(self) -> None:
        with self._lock:
            self._close()
        self._tell()

    # Changes of state

    def _open(self) -> None:
        growth = min(2**self._openings, _LONGEST_OPEN)
        self._openings = min(self._openings + 1, _LONGEST_OPEN)
        self._open_until = self._clock() + self.policy.open_for * growth * (1 - 0.2 * self._random())
        self._enter(OPEN, super().open)

    def _close(self) -> None:
        self._openings = 0
        self._forget()
        self._enter(CLOSED, super().close)

    def _enter(self, state: str, change: Callable[[], object]) -> None:
        self.closed_permit = Permit(probe=False) if state == CLOSED else None
        self._probes.clear()
        self._probes_passed = 0
        before = self.current_state
        change()
        if state != before:
            self._news.append(partial(self._on_change, state))

    def _tell(self) -> None:
        """One thread at a time, so that changes are heard in order. No thread waits for another."""
        while self._news and self._telling.acquire(blocking=False):
            try:
                while self._news:
                    self._news.popleft()()
            finally:
                self._telling.release()

    # Admission

    def admit(self) -> Permit | None:
        if (permit := self.closed_permit) is None:
            permit = self._admit_probe()
            self._tell()
        if self._watched and permit is not None:
            for listener in self.listeners:
                listener.before_call(self, self.admit)
        return permit

    def _admit_probe(self) -> Permit | None:
        with self._lock:
            now = self._clock()
            if self.current_state == OPEN and now >= self._open_until:
                self._enter(HALF_OPEN, super().half_open)
            if self.current_state != HALF_OPEN:
                return self.closed_permit
            self._probes = {probe: until for probe, until in self._probes.items() if until > now}
            if len(self._probes) + self._probes_passed >= self.policy.probes:
                return None
            permit = Permit(probe=True)
            self._probes[permit] = now + max(_PROBE_LIFE, self.policy.open_for)
            return permit

    def reopens_in(self) -> float:
        return max(0.0, self._open_until - self._clock())

    # Outcomes

    def note_overload(self) -> None:
        self._overloaded_until = self._clock() + _OVERLOAD_LASTS

    def overloaded(self) -> bool:
        """The server is shedding load. Some of the calls that it takes will be late, but it is not down."""
        return self._clock() < self._overloaded_until

    def release(self, permit: Permit) -> None:
        """Neither failure nor success."""
        if permit.probe:
            with self._lock:
                self._probes.pop(permit, None)

    def succeeded(self, permit: Permit) -> str | None:
        """Like `failed`, returns the new state if this changed it."""
        changed = None
        with self._lock:
            if permit is self.closed_permit:
                if (now := self._clock()) >= self._bucket_ends:
                    self._roll(now)
                self._calls += 1
                self._run = 0
            elif self._probes.pop(permit, None) is None:
                return None
            else:
                self._probes_passed += 1
                if self._probes_passed >= self.policy.probes:
                    self._close()
                    changed = CLOSED
        if changed is not None:
            self._tell()
        if self._watched:
            for listener in self.listeners:
                listener.success(self)
        return changed

    def failed(self, permit: Permit, error: BaseException, *, in_run: bool = True) -> str | None:
        with self._lock:
            if permit is not self.closed_permit and self._probes.pop(permit, None) is None:
                return None
            if (now := self._clock()) >= self._bucket_ends:
                self._roll(now)
            self._calls += 1
            self._failures += 1
            self._run += in_run
            if opens := permit.probe or self._tripped():
                self._open()
        for listener in self.listeners:
            listener.failure(self, error)
        self._tell()
        return OPEN if opens else None

    def _tripped(self) -> bool:
        policy = self.policy
        if policy.consecutive_failures is not None and self._run >= policy.consecutive_failures:
            return True
        calls = self._calls + sum(bucket[1] for bucket in self._past)
        failures = self._failures + sum(bucket[2] for bucket in self._past)
        rate = policy.failure_rate
        return rate is not None and calls >= policy.min_calls and failures / calls >= rate

    def _forget(self) -> None:
        self._past: deque[tuple[float, int, int]] = deque()  # (began, calls, failures)
        self._calls = self._failures = self._run = 0
        self._bucket_ends = self._clock() + self.policy.window / _BUCKETS

    def _roll(self, now: float) -> None:
        width = self.policy.window / _BUCKETS
        self._past.append((self._bucket_ends - width, self._calls, self._failures))
        self._calls = self._failures = 0
        self._bucket_ends = now + width
        while self._past and self._past[0][0] < now - self.policy.window:
            self._past.popleft()
