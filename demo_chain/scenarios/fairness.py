"""Overloaded chains in which it matters whose call C serves next."""

from __future__ import annotations

from interceptors import Bulkhead, ServerPolicy

from ..load import TENANT_KEY, Call, Traffic
from ..measures import ANSWERED, GOODPUT, LOAD_ON_C, REACHED_C, WASTED, Figure, Run, percent
from ..plan import CAPACITY, WORKERS, Guarded, Plain, Plan
from .base import Scenario, Trouble, answered, goodput

_TRUST = Guarded(inbound={"*": ServerPolicy(trust_priority=True)})
_BULKHEAD = Guarded(inbound={"demo.Inventory": ServerPolicy(bulkhead=Bulkhead(WORKERS), trust_priority=True)})

_CHECKS, _PATIENCE = 4, 1.0
_POSSIBLE = CAPACITY / _CHECKS  # requests a second
_CROWD = Trouble("twice the capacity", 0.5, 6.5)


class FanOut(Scenario):
    name = "fanout"
    title = "Each request needs four calls to an overloaded C"
    story = (
        "B calls Inventory four times in a row for each request, and twice as many requests come as C can "
        "serve. Without guards C stays busy, but with parts of requests that run out of time. With guards "
        "each call carries its request's place in the queue, so C finishes the requests that it has begun "
        "and refuses others at their first call."
    )
    aim = "at least 85% of the requests that C has the capacity for are finished"
    traffic = (
        Traffic(0, _CROWD.start, 0.5 * _POSSIBLE, deadline=_PATIENCE),
        Traffic(_CROWD.start, _CROWD.end, 2 * _POSSIBLE, deadline=_PATIENCE),
    )
    trouble = _CROWD
    off = Plan(Plain(_PATIENCE), Plain(_PATIENCE), Plain(_PATIENCE), Plain(), checks=_CHECKS)
    on = Plan(Guarded(), Guarded(), _TRUST, _BULKHEAD, checks=_CHECKS)
    _finished = Figure(
        "Possible requests finished, last 3 s",
        lambda run: run.goodput(_CROWD.end - 3, _CROWD.end) / _POSSIBLE,
        percent,
        "more",
    )
    figures = (_finished, ANSWERED, WASTED._replace(read=lambda run: run.wasted(_CHECKS)), REACHED_C)
    charts = (GOODPUT._replace(capacity=_POSSIBLE), LOAD_ON_C._replace(capacity=CAPACITY))

    def holds(self, off: Run, on: Run) -> bool:
        return self._finished.read(on) >= 0.85

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"In the last 3 s the chain finished {self._finished.text(on)} of the requests that C has the "
            f"capacity for with guards, and {self._finished.text(off)} without."
        )


_NOISE = Trouble("a noisy tenant", 0.5, 4.5)


class Tenants(Scenario):
    name = "tenants"
    title = "A noisy tenant beside a quiet one"
    story = (
        "One tenant sends twice what C can serve, and another a fifth of it. Without guards both wait in one "
        "queue. With guards A reads the tenant from the metadata, the calls below inherit it, and C serves "
        "the waiting tenant that has used the least of its time. No quota is written down, and the noisy "
        "tenant gets all that the quiet one leaves."
    )
    aim = "in the last 2 s, at least 99% of the quiet tenant's calls answered, and 85% of capacity delivered"
    traffic = (
        Traffic(0, _NOISE.end, 0.2 * CAPACITY, label="quiet", tenant="quiet"),
        Traffic(_NOISE.start, _NOISE.end, 2 * CAPACITY, label="noisy", tenant="noisy"),
    )
    trouble = _NOISE
    on = Plan(Guarded(), Guarded(inbound={"*": ServerPolicy(tenant=TENANT_KEY)}), _TRUST, _BULKHEAD)
    _quiet = Figure(
        "Quiet tenant's calls answered, last 2 s",
        lambda run: run.labelled("quiet").where(lambda call: call.due >= _NOISE.end - 2).success(),
        percent,
        "more",
    )
    _used = Figure(
        "Share of capacity delivered, last 2 s",
        lambda run: run.goodput(_NOISE.end - 2, _NOISE.end) / CAPACITY,
        percent,
        "more",
    )
    figures = (_quiet, _used, answered("Quiet tenant's answers in time", "quiet"), WASTED, REACHED_C)
    charts = (
        goodput("Goodput of the quiet tenant", "quiet"),
        goodput("Goodput of the noisy tenant", "noisy")._replace(capacity=CAPACITY),
    )

    def holds(self, off: Run, on: Run) -> bool:
        return self._quiet.read(on) >= 0.99 and self._used.read(on) >= 0.85

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"In the last 2 s the quiet tenant had {self._quiet.text(on)} of its calls answered with guards, "
            f"and {self._quiet.text(off)} without. C delivered {self._used.text(on)} and "
            f"{self._used.text(off)} of its capacity."
        )

    def typical(self, off: Call, on: Call) -> bool:
        return on.traffic.label == "quiet" and super().typical(off, on)
