"""Each method's plan is resolved once. The state behind the plans outlives a change of policies."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from .. import _log as log
from .._config import protos
from .._config.table import EVERYTHING, Resolved, Table
from .._policies import Clock
from .._policies.compartment.bulkhead import Bulkhead
from .._policies.compartment.limiter import NO_LIMIT, Limiter
from .._policies.compartment.slots import Compartment
from .._policies.latency import Latency
from .._policies.rate_limit import Buckets
from .._policies.traffic import Traffic
from .._refusals import Refused
from .._telemetry.providers import Telemetry
from .._telemetry.reports import Report
from .._wire import BULKHEAD_FULL, parse_priority

MAX_METHODS = 2000
_LONGEST_NAME = 256
_OTHER = "_OTHER"

_T = TypeVar("_T")


class States:
    """Stateful parts by name. A part is kept for as long as its settings stay equal."""

    def __init__(self, clock: Clock, telemetry: Telemetry, before: States | None = None) -> None:
        self.clock = clock
        self.telemetry = telemetry
        self.parts: dict[tuple[str, str], tuple[object, Any]] = {}
        self._before = {} if before is None else before.parts

    def get(self, kind: str, name: str, settings: object, make: Callable[[], _T]) -> _T:
        found = self.parts.get((kind, name)) or self._before.get((kind, name))
        if found is None or found[0] != settings:
            found = settings, make()
        self.parts[kind, name] = found
        part: _T = found[1]
        return part

    def keep(self, kind: str, name: str) -> Any:
        """Carries over a part that is not in use now. Returns it, or None if there is none."""
        if (found := self._before.get((kind, name))) is None:
            return None
        self.parts[kind, name] = found
        return found[1]

    def forget_unused(self) -> None:
        self._before = {}

    def each(self, kind: str) -> dict[str, Any]:
        return {name: part for (found, name), (_, part) in self.parts.copy().items() if found == kind}


class Plan:
    """What both sides keep for a method."""

    def __init__(self, resolved: Resolved, states: States) -> None:
        values = resolved.values
        self.name = name = resolved.method
        self.telemetry = states.telemetry
        self.enforce: bool = values["enforce"]
        self.timeout: float | None = values["timeout"]
        self.stream_timeout = self.timeout if resolved.own("timeout") else None
        self.idle_timeout: float | None = values["idle_timeout"]
        self.priority = parse_priority(values["priority"])
        self.latency = states.get("latency", name, None, Latency)
        self.counts: Counter[Hashable] = states.get("counts", name, None, Counter)
        self.traffic: Traffic | None = None
        if Traffic.wanted:
            self.traffic = states.get("traffic", name, None, lambda: Traffic(states.clock))

        self.buckets: Buckets | None = None
        if (limit := values["rate_limit"]) is not None:
            key = resolved.keys["rate_limit"]
            self.buckets = states.get("buckets", key, limit, lambda: Buckets(limit, states.clock))

        self.compartment: Compartment | None = None
        self.compartment_name = name if resolved.own("bulkhead") or resolved.own("shed") else resolved.service

    @classmethod
    def prepare(cls, table: Table, states: States) -> None:
        """Makes, before any call, the parts whose making can fail."""

    def join_compartment(
        self, states: States, bulkhead: Bulkhead | None, limiter: Limiter | None = None
    ) -> Compartment:
        """For the stage that gives out the method's slots. The default `limiter` is the bulkhead's."""
        name = self.compartment_name
        lock = states.get("lock", "", None, threading.Lock) if self.telemetry.side == "server" else None
        self.compartment = states.get("compartment", name, None, lambda: Compartment(states.clock, lock))
        most = NO_LIMIT if bulkhead is None else bulkhead.max_concurrent
        self.compartment.configure(
            limiter or states.get("limiter", name, most, lambda: Limiter(most)), bulkhead
        )
        return self.compartment

    def full(self, compartment: Compartment, reason: str = BULKHEAD_FULL) -> Refused:
        slots, bulkhead = f"{compartment.running} of {compartment.limiter.most} slots", compartment.bulkhead
        why = f"{slots} of {self.compartment_name} in use, {compartment.waiting.size} calls waiting"
        if bulkhead is not None and bulkhead.max_share is not None:
            why += f", and each {bulkhead.per} may take {bulkhead.max_share:.0%}"
        return Refused(reason, why)

    def over_rate(self, buckets: Buckets, wait: float) -> Refused:
        limit = buckets.policy
        why = f"over {limit.per_second:g} calls a second (burst {limit.burst}); next in {wait * 1000:.0f} ms"
        return Refused("rate_limited", why, wait)

    def count(self, refused: Refused, report: Report | None) -> None:
        self.counts["refusals" if self.enforce else "would_refuse", refused.reason] += 1
        if report is not None:
            report.refused(refused.reason)
        side, verb = self.telemetry.side, "refused" if self.enforce else "would have refused"
        topic = (self.telemetry.log_owner, self.compartment_name, refused.reason)
        log.sparingly(topic, logging.INFO, "The %s %s %r (%s): %s", side, verb, self.name, *refused[:2])

    def reports(self, refused: Refused) -> bool:
        """Whether this refusal will reach an SDK or a log handler."""
        topic = (self.telemetry.log_owner, self.compartment_name, refused.reason)
        return self.telemetry.on or log.due(topic, logging.INFO)

    def snapshot(self) -> dict[str, Any]:
        counts = [(key, count) for key, count in dict(self.counts).items() if isinstance(key, tuple)]
        by_reason = {
            kind: {reason: count for (found, reason), count in counts if found == kind}
            for kind in ("refusals", "would_refuse")
        }
        return {"enforce": self.enforce, **by_reason, "idle_timeouts": self.counts["idle_timeouts"]}


_P = TypeVar("_P", bound=Plan)


class Plans(dict[str | bytes, _P], Generic[_P]):
    """Plans by method as gRPC spells it. Past MAX_METHODS, names that nothing declares share one plan."""

    def __init__(self, kind: type[_P], table: Table, states: States) -> None:
        self._kind = kind
        self._lock = threading.RLock()
        self._by_name: dict[str, _P] = {}
        self.table, self.states = table, states
        self.update_table(table)

    def __missing__(self, method: str | bytes) -> _P:
        name = (method if isinstance(method, str) else method.decode(errors="replace")).removeprefix("/")
        with self._lock:
            room = len(self._by_name) < MAX_METHODS and len(name) <= _LONGEST_NAME
            if room or name in self._by_name or name in self.table.policies or protos.find_method(name):
                plan = self[method] = self._plan(name)
                return plan
            service = name.partition("/")[0]
            return self._plan(f"{service if service in self.table.policies else _OTHER}/{_OTHER}")

    def _plan(self, name: str) -> _P:
        if name not in self._by_name:
            self._by_name[name] = self._kind(self.table.resolve(name), self.states)
            if not self._keys_reported:
                self._report_keys()
        return self._by_name[name]

    def update_table(self, table: Table) -> None:
        with self._lock:
            states = States(self.states.clock, self.states.telemetry, self.states)
            self._kind.prepare(table, states)
            before = self._by_name
            self._by_name = {name: self._kind(table.resolve(name), states) for name in before}
            # Calls that wait under a limit that is gone may run. If it only moved, they keep waiting.
            needed = {before[name].compartment for name, plan in self._by_name.items() if plan.compartment}
            needed.update(states.each("compartment").values())
            for compartment in set(self.states.each("compartment").values()) - needed:
                compartment.configure(Limiter(NO_LIMIT), None)
            states.forget_unused()
            self.table, self.states, self._keys_reported = table, states, False
            self.clear()
            if self._by_name:
                self._report_keys()

    def plan_again(self) -> None:
        with self._lock:
            self.update_table(self.table)

    def after_fork(self) -> None:
        """The parent's calls, threads and locks are not the child's. Only breakers carry over."""
        self._lock = threading.RLock()
        self.states.parts = {key: part for key, part in self.states.parts.items() if key[0] == "circuit"}
        for circuit in self.states.each("circuit").values():
            circuit.after_fork()
        self.update_table(self.table)

    def unknown_keys(self) -> list[str]:
        """Keys that match neither an imported proto nor a method that has been called."""
        seen = {part for name in list(self._by_name) for part in (name, name.partition("/")[0])}
        return [
            key
            for key in self.table.policies
            if key != EVERYTHING and key not in seen and not protos.is_imported(key)
        ]

    def _report_keys(self) -> None:
        """Waits for the first call, by when a program has imported its protos."""
        self._keys_reported = True
        if unknown := self.unknown_keys():
            message = "These policy keys match no method of any imported proto; check their spelling: %s"
            topic = (self.states.telemetry.log_owner, *unknown)
            log.sparingly(topic, logging.WARNING, message, ", ".join(unknown))

    def snapshot(self) -> dict[str, Any]:
        return {
            "compartments": {name: each.snapshot() for name, each in self.states.each("compartment").items()},
            "methods": {name: plan.snapshot() for name, plan in self._by_name.copy().items()},
            "unknown_keys": self.unknown_keys(),
        }
