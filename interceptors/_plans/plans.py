"""Each method's plan is resolved once. The state behind the plans outlives a change of policies."""

from __future__ import annotations

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

from .. import _log as log
from .._config import protos
from .._config.table import EVERYTHING, Resolved, Table, name_of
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
_STOCK_SERVICES = ("grpc.", "grpc_guards.")  # health, reflection and status, which any program may have
_OF_A_KEY = ("buckets", "pacer", "compartment", "limiter")  # parts that all the calls under one key share

_T = TypeVar("_T")


class States:
    """Stateful parts by name. A part is kept for as long as its settings stay equal."""

    def __init__(self, clock: Clock, telemetry: Telemetry, before: States | None = None) -> None:
        self.target: str | None = None if before is None else before.target
        """That of all the guard's channels, if it was given one."""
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


class _StatesApart(States):
    """Keeps a method's own parts, such as its budget, under another name, for targets with keys of their own.

    A program may hold a breaker and listen to it, so that is set apart only by a key that sets it.
    """

    def __init__(self, states: States, resolved: Resolved) -> None:
        self._states, self._method, self._label = states, resolved.method, _label(resolved)
        self._circuit = resolved.method + resolved.for_targets("breaker")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._states, name)

    def _name(self, kind: str, name: str) -> str:
        if name != self._method or kind in _OF_A_KEY:
            return name
        return self._circuit if kind == "circuit" else self._label

    def get(self, kind: str, name: str, settings: object, make: Callable[[], _T]) -> _T:
        return self._states.get(kind, self._name(kind, name), settings, make)

    def keep(self, kind: str, name: str) -> Any:
        return self._states.keep(kind, self._name(kind, name))

    def each(self, kind: str) -> dict[str, Any]:
        parts = self._states.each(kind)
        return {**parts, self._method: parts.get(self._name(kind, self._method))}


class Plan:
    """What both sides keep for a method."""

    def __init__(self, resolved: Resolved, states: States) -> None:
        values = resolved.values
        self.name = name = resolved.method
        self.telemetry = states.telemetry
        self.enforce: bool = values["enforce"]
        self.timeout: float | None = values["timeout"]
        self.stream_timeout = self.timeout if resolved.own("timeout") else None
        own = resolved.own("first_message_timeout")
        self.first_message_timeout: float | None = values["first_message_timeout"] if own else None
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
        self.compartment_name += resolved.for_targets("bulkhead")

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
        self._by_name: dict[str, _P] = {}  # a name ends in the `@pattern`s that set its plan apart
        self._made_for: dict[str, tuple[str, str | None]] = {}  # each name's method, and one of its targets
        self._views: weakref.WeakValueDictionary[str, Plans[_P]] = weakref.WeakValueDictionary()
        self.table, self.states = table, states
        self.update_table(table)

    def for_target(self, target: object) -> Plans[_P]:
        """The plans for a channel. Only text names a target, and the guard's own target comes first."""
        if self.states.target is not None or not isinstance(target, str):
            return self
        with self._lock:
            return self._views.setdefault(target, _TargetPlans(self, target))

    def __missing__(self, method: str | bytes) -> _P:
        return self._find(method, None, self)

    def _find(self, method: str | bytes, target: str | None, cache: dict[str | bytes, _P]) -> _P:
        name = (method if isinstance(method, str) else method.decode(errors="replace")).removeprefix("/")
        with self._lock:
            if target is None and self.states.target is None:
                self._report_no_target(name)
            room = len(self._by_name) < MAX_METHODS and len(name) <= _LONGEST_NAME
            known = name in self._by_name or name in self.table.patterns
            if room or known or self._is_planned_apart(name, target) or protos.find_method(name):
                plan = cache[method] = self._plan(name, target)
                return plan
            service = name.partition("/")[0]
            return self._plan(f"{service if service in self.table.patterns else _OTHER}/{_OTHER}", target)

    def _is_planned_apart(self, name: str, target: str | None) -> bool:
        return target is not None and _label(self.table.resolve(name, target)) in self._by_name

    def _plan(self, name: str, target: str | None) -> _P:
        if target is None and name in self._by_name:
            return self._by_name[name]
        label, plan = self._planned(self._by_name, self.table, self.states, name, target)
        self._made_for.setdefault(label, (name, target))
        if not self._keys_reported:
            self._report_keys([name])
        return plan

    def _planned(
        self, plans: dict[str, _P], table: Table, states: States, name: str, target: str | None
    ) -> tuple[str, _P]:
        """Finds a plan in `plans`, or adds it. Targets that match the same keys share one."""
        resolved = table.resolve(name, target or states.target)
        label = name if target is None else _label(resolved)
        if label not in plans:
            plans[label] = self._kind(resolved, states if label == name else _StatesApart(states, resolved))
        return label, plans[label]

    def update_table(self, table: Table) -> None:
        with self._lock:
            states = States(self.states.clock, self.states.telemetry, self.states)
            self._kind.prepare(table, states)
            plans: dict[str, _P] = {}
            made_for, needed = {}, set()
            # An open channel may share a plan with others, and so not be the one that it was made for.
            in_use = [(plan.name, target) for target, view in self._views.items() for plan in view.values()]
            for old, asked in [*self._made_for.items(), *(("", each) for each in in_use)]:
                label, plan = self._planned(plans, table, states, *asked)
                made_for[label] = asked
                # Calls that wait under a limit that is gone may run. If it only moved, they keep waiting.
                if plan.compartment and old in self._by_name:
                    needed.add(self._by_name[old].compartment)
            self._by_name, self._made_for = plans, made_for
            needed.update(states.each("compartment").values())
            for compartment in set(self.states.each("compartment").values()) - needed:
                compartment.configure(Limiter(NO_LIMIT), None)
            states.forget_unused()
            self.table, self.states, self._keys_reported = table, states, False
            for cache in (self, *self._views.values()):
                cache.clear()
            self._report_keys(plan.name for plan in plans.values())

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
        called = [plan.name for plan in list(self._by_name.values())]
        seen = {EVERYTHING, *called, *(name.partition("/")[0] for name in called)}
        names = {key: name_of(key) for key in self.table.policies}
        return [key for key, name in names.items() if name not in seen and not protos.is_imported(name)]

    def _report_no_target(self, method: str) -> None:
        if skipped := self.table.limited_keys(method):
            message = (
                "These policy keys do not apply to %r on a channel whose target the guard cannot see: %s. "
                "Name it, as in ClientGuard(..., target='stock.internal:50051')"
            )
            topic = (self.states.telemetry.log_owner, "no target")
            log.sparingly(topic, logging.WARNING, message, method, ", ".join(skipped))

    def _report_keys(self, called: Iterable[str]) -> None:
        """Waits for a call to a service of the program's protos. Until then, right keys look wrong too."""
        services = {name.partition("/")[0] for name in called if not name.startswith(_STOCK_SERVICES)}
        if self.table.policies.keys() - {EVERYTHING} and not any(map(protos.is_imported, services)):
            return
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


def _label(resolved: Resolved) -> str:
    return "@".join((resolved.method, *resolved.patterns))


class _TargetPlans(Plans[_P]):
    """A guard's plans as the channels to one target see them. All but the lookup is the guard's."""

    def __init__(self, plans: Plans[_P], target: str) -> None:
        self._plans, self._target = plans, target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plans, name)

    def __missing__(self, method: str | bytes) -> _P:
        return self._plans._find(method, self._target, self)
