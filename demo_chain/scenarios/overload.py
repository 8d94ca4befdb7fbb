"""Chains that are sent more than C can serve."""

from __future__ import annotations

from interceptors import Bulkhead, ClientPolicy, Retry, ServerPolicy, Shed

from ..load import Call, Traffic
from ..measures import ANSWERED, GOODPUT, LOAD_ON_C, REACHED_C, WASTED, Figure, Run, duration, percent
from ..plan import CAPACITY, DEADLINE, WORKERS, Guarded, Plain, Plan
from .base import Scenario, Trouble, answered, goodput

_BULKHEAD = Guarded(inbound={"demo.Inventory": ServerPolicy(bulkhead=Bulkhead(WORKERS, max_queue=8))})
_TRUST = {"*": ServerPolicy(trust_priority=True)}
_GOODPUT = GOODPUT._replace(capacity=CAPACITY)


class Overload(Scenario):
    name = "overload"
    title = "C is overloaded, beside an idle service"
    story = (
        "Inventory gets twice what it can serve. Without guards its queue grows until every call expires in "
        "it, and Catalog, an idle service in the same process, waits in the same queue."
    )
    aim = "goodput at least 85% of capacity, and at least 99% of Catalog's calls answered"
    traffic = (
        Traffic(0, 0.5, 32, label="inventory"),
        Traffic(0.5, 3.25, 2 * CAPACITY, label="inventory"),
        Traffic(0, 3.25, 16, "Describe", label="catalog"),
    )
    trouble = Trouble("twice the capacity", 0.5, 3.25)
    on = Plan(Guarded(), Guarded(), Guarded(), _BULKHEAD)
    _used = Figure(
        "Share of capacity delivered, last 2 s",
        lambda run: run.labelled("inventory").goodput(1.25, 3.25) / CAPACITY,
        percent,
        "more",
    )
    _catalog = answered("Catalog's answers in time", "catalog")
    figures = (_used, _catalog, answered("Inventory's answers in time", "inventory"), WASTED, REACHED_C)
    charts = (
        goodput("Goodput of Inventory", "inventory")._replace(capacity=CAPACITY),
        goodput("Goodput of Catalog, the idle service", "catalog"),
    )

    def holds(self, off: Run, on: Run) -> bool:
        return self._used.read(on) >= 0.85 and self._catalog.read(on) >= 0.99

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"In the last 2 s Inventory delivered {self._used.text(on)} of its capacity with guards and "
            f"{self._used.text(off)} without. Catalog answered {self._catalog.text(on)} and "
            f"{self._catalog.text(off)} of its calls."
        )

    def typical(self, off: Call, on: Call) -> bool:
        return on.traffic.label == "inventory" and super().typical(off, on)


_SPIKE = Trouble("spike", 0.75, 1.75)
_PATIENCE = 3 * DEADLINE


class Spike(Scenario):
    name = "spike"
    title = "A spike with retrying clients, then normal load"
    story = (
        "For one second traffic is three times C's capacity. Clients try up to three times, 500 ms each. "
        "Without guards their retries alone keep C overloaded after the spike has passed. "
        "Shed() sets no limit until it sees calls queue behind one another. It then refuses what C cannot "
        "answer in time, and lifts the limit once no call has waited for a second. A budget bounds the "
        "retries."
    )
    aim = "every call is answered again within 1 s of the spike's end"
    traffic = (
        Traffic(0, 4.5, 36, deadline=_PATIENCE),
        Traffic(_SPIKE.start, _SPIKE.end, 3 * CAPACITY - 36, deadline=_PATIENCE),
    )
    trouble = _SPIKE
    off = Plan(Plain(attempts=3), Plain(), Plain(), Plain())
    on = Plan(
        Guarded(outbound={"*": ClientPolicy(retry=Retry(attempt_timeout=DEADLINE))}),
        Guarded(),
        Guarded(),
        Guarded(inbound={"demo.Inventory": ServerPolicy(shed=Shed())}),
    )
    _recovery = Figure("Time to recover", lambda run: run.recovery(_SPIKE.end), duration, "less")
    figures = (_recovery, ANSWERED, WASTED, REACHED_C)
    charts = (_GOODPUT, LOAD_ON_C._replace(capacity=CAPACITY))

    def holds(self, off: Run, on: Run) -> bool:
        return self._recovery.read(on) <= 1.0

    def verdict(self, off: Run, on: Run) -> str:
        def fate(run: Run) -> str:
            if self._recovery.read(run) > self.seconds:
                return f"had not recovered when the run ended, {self.seconds - _SPIKE.end:g} s later"
            return f"recovered in {self._recovery.text(run)}"

        return f"After the spike, the guarded chain {fate(on)}. The unguarded one {fate(off)}."

    def typical(self, off: Call, on: Call) -> bool:
        return on.due > _SPIKE.end and super().typical(off, on)


class Priorities(Scenario):
    name = "priorities"
    title = "Critical calls first"
    story = (
        "C gets three times what it can serve. A fifth of the requests are critical and the rest low. "
        "The client says so once; A and B trust it and pass it on, and C refuses the lowest first."
    )
    aim = "at least 99% of the critical calls answered in time"
    traffic = (
        Traffic(0, 2.25, 0.6 * CAPACITY, label="critical", priority="critical"),
        Traffic(0, 2.25, 2.4 * CAPACITY, label="low", priority="low"),
    )
    on = Plan(
        Guarded(),
        Guarded(inbound=_TRUST),
        Guarded(inbound=_TRUST),
        Guarded(inbound={**_TRUST, **_BULKHEAD.inbound}),
    )
    _critical = answered("Critical calls answered in time", "critical")
    _low = answered("Low calls answered in time", "low")
    figures = (_critical, _low, WASTED, REACHED_C)
    charts = (
        goodput("Goodput of critical calls", "critical"),
        _GOODPUT._replace(title="Goodput of all calls"),
    )

    def holds(self, off: Run, on: Run) -> bool:
        return self._critical.read(on) >= 0.99

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"{self._critical.text(on)} of the critical calls were answered with guards, "
            f"and {self._critical.text(off)} without."
        )

    def typical(self, off: Call, on: Call) -> bool:
        return on.traffic.label == "critical" and super().typical(off, on)
