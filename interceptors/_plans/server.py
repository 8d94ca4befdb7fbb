"""A server's plan for one method."""

from __future__ import annotations

import math
import random
import threading
import time
from functools import partial
from typing import Any

from .. import _threads, _wire
from .._checks import PolicyError
from .._config import protos
from .._config.policy import given
from .._config.table import Resolved, Table
from .._log import harmless
from .._policies.ceiling import Ceiling
from .._policies.gate import Gate
from .._policies.rate_limit import RateLimit
from .._policies.shed import Shed
from .._policies.shedder import QUIET_AFTER
from .._refusals import Refused
from .._resources import Resources
from .._shared_limit import SharedLimit
from .._telemetry import limits
from .plans import Plan, States

_READ_EVERY = 0.25


class Ceilings:
    """A Shed's CPU and memory ceilings. Calls prompt the readings, which are taken on another thread."""

    def __init__(self, policy: Shed) -> None:
        self._resources = Resources()
        self._cpu = None if policy.max_cpu is None else Ceiling(policy.max_cpu, random.random)
        self._memory = None if policy.max_memory is None else Ceiling(policy.max_memory, random.random)
        self._read_at = 0.0
        self._reading = threading.Lock()

    def refusal(self, priority: int, now: float, *, idle: bool) -> Refused | None:
        if now >= self._read_at and self._reading.acquire(blocking=False):
            self._read_at = now + _READ_EVERY
            _threads.BACKGROUND.run(self._read)
        # Python seldom gives memory back, so an idle service must still take calls.
        for name, ceiling in (("CPU", self._cpu), ("memory", None if idle else self._memory)):
            if ceiling is not None and ceiling.refuses(priority):
                return Refused(
                    _wire.SHED, f"{name} use is {ceiling.reading:.0%}, ceiling {ceiling.ceiling:.0%}"
                )
        return None

    @harmless
    def _read(self) -> None:
        try:
            if self._cpu is not None:
                self._cpu.observe(self._resources.cpu(time.monotonic()))
            if self._memory is not None:
                self._memory.observe(self._resources.memory())
        finally:
            self._reading.release()


class Reviews:
    """Has a shedding gate look again at its quiet calls, for as long as others wait."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._pending = threading.Lock()

    def start(self) -> None:
        if self._pending.acquire(blocking=False):
            _threads.later(QUIET_AFTER / 4, self._review)

    def _review(self) -> None:
        self._pending.release()
        self._gate.review()
        if self._gate.waiting:
            self.start()


def _shared_limit(limit: RateLimit, key: str, states: States) -> SharedLimit:
    return states.get("shared", key, limit, lambda: SharedLimit(limit, key, states.clock))


class ServerPlan(Plan):
    def __init__(self, resolved: Resolved, states: States) -> None:
        super().__init__(resolved, states)
        values = resolved.values
        self.absolute: bool = values["absolute_deadline"]
        self.max_clock_skew: float = values["max_clock_skew"]
        self.trust_priority: bool = values["trust_priority"]
        declared = "idempotent" not in resolved.keys and protos.declared_idempotent(self.name)
        self.idempotent: bool = values["idempotent"] or declared

        self.shared: SharedLimit | None = None
        if self.buckets is not None and self.buckets.policy.redis is not None:
            self.shared = _shared_limit(self.buckets.policy, resolved.keys["rate_limit"], states)

        shed: Shed | None = values["shed"]
        self.last_timeout = math.inf  # of a call that could not tell its own while it waited
        self.reviews: Reviews | None = None  # set if it sheds
        if shed is not None and (gate := self.gate) is not None:
            self.reviews = states.get("reviews", self.compartment, gate, lambda: Reviews(gate))
        self.ceilings: Ceilings | None = None
        if shed is not None and (shed.max_cpu or shed.max_memory):
            self.ceilings = states.get("ceilings", self.compartment, shed, lambda: Ceilings(shed))

        name = f"guard-{self.compartment}"  # they start on a sync server only, as many as the gate admits
        new_workers = partial(_threads.Workers, name, serves=True)
        self.workers = states.get("workers", self.compartment, None, new_workers)
        self.limited = self.gate is not None or self.buckets is not None

    def _new_gate(self, states: States) -> Gate:
        return Gate(states.clock, partial(limits.changed, self.telemetry, self.compartment))

    @classmethod
    def prepare(cls, table: Table, states: States) -> None:
        for key, policy in table.policies.items():
            fields = given(policy)
            if (limit := fields.get("rate_limit")) is not None and limit.redis is not None:
                _shared_limit(limit, key, states)
            if (shed := fields.get("shed")) is not None and shed.max_memory is not None:
                try:
                    Resources().memory()
                except (OSError, AttributeError) as error:
                    raise PolicyError(f"Shed.max_memory ({shed.max_memory}) needs Linux: {error}") from error

    def snapshot(self) -> dict[str, Any]:
        return {**super().snapshot(), "ignored_deadlines": self.counts["ignored_deadlines"]}
