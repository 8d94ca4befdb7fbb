"""Work that must happen exactly once."""

from __future__ import annotations

import asyncio
import uuid
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import replace

from interceptors import ClientPolicy, Retry

from ..load import Call, Traffic
from ..measures import ANSWERED, GOODPUT, REACHED_C, Chart, Figure, Run, count
from ..plan import TOPIC, Direct, Entry, Guarded, Plain, Plan, Relayed
from ..services import World
from .base import Scenario, Trouble

_PATIENCE = 2.0


def _repeats(run: Run, kind: str) -> int:
    return sum(times > 1 for times in Counter(entry.id for entry in run.noted(kind)).values())


def _times(run: Run, kind: str) -> list[float]:
    return [entry.at for entry in run.noted(kind)]


class Payment(Scenario):
    name = "payment"
    title = "A payment that timed out is sent again"
    story = (
        "On one payment in four, C takes the money and then stalls. B gives up after 200 ms and tries again. "
        "With an idempotency key, C knows the second attempt and answers it with the first one's receipt."
    )
    aim = "no payment charged twice, and at least 99% answered in time"
    traffic = (
        Traffic(0, 1.75, 12, "Pay"),
        Traffic(0, 1.75, 4, "Pay", label="stalled", delay_at_c=0.26),
    )
    off = Plan(Plain(), Plain(), Plain(timeout=0.2, attempts=3), Plain())
    _safe = ClientPolicy(idempotency_key=True, retry=Retry(codes=["UNAVAILABLE"], attempt_timeout=0.2))
    on = Plan(
        Guarded(),
        Guarded(),
        Guarded(outbound={"demo.Payments/Charge": _safe}),
        Guarded(deduplicate=("demo.Payments/Charge",)),
    )
    _twice = Figure("Payments charged more than once", lambda run: _repeats(run, "charge"), count, "less")
    figures = (
        _twice,
        Figure("Charges made", lambda run: len(run.noted("charge")), count),
        ANSWERED,
        REACHED_C,
    )
    charts = (GOODPUT, Chart("Charges made", lambda run: _times(run, "charge")))

    def holds(self, off: Run, on: Run) -> bool:
        return not self._twice.read(on) and on.success() >= 0.99

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"Of {len(on.calls)} payments, {self._twice.text(on)} were charged more than once with guards, "
            f"and {self._twice.text(off)} without."
        )

    def typical(self, off: Call, on: Call) -> bool:
        return on.traffic.label == "stalled"


def _lost(entries: list[Entry]) -> int:
    charged, told = ({entry.id for entry in entries if entry.kind == kind} for kind in ("charge", "event"))
    return len(charged - told)


_RECEIVER_DOWN = Trouble("receiver is down", 0.5, 1.5)


class Outbox(Scenario):
    """It imports `events` late, since SQLAlchemy and the Kafka client are slow to load."""

    name = "outbox"
    title = "Events outlive their receiver's outage"
    aim = "no event lost, and none applied twice"
    traffic = (Traffic(0, 2.25, 16, "Pay", deadline=_PATIENCE),)
    trouble, outage = _RECEIVER_DOWN, True
    off = Plan(Plain(_PATIENCE), Plain(_PATIENCE), Plain(_PATIENCE), Plain(), events=Direct())
    on = replace(Scenario.on, events=Relayed())
    _missing = Figure("Events lost", lambda run: _lost(run.entries), count, "less")
    figures = (
        _missing,
        Figure("Events received", lambda run: len(run.noted("event")), count, "more"),
        Figure("Events applied twice", lambda run: _repeats(run, "event"), count, "less"),
        ANSWERED,
    )
    charts = (GOODPUT, Chart("Events received", lambda run: _times(run, "event")))

    def __init__(self, kafka: str | None = None) -> None:
        self._kafka = kafka
        self.story = (
            "C tells a receiver of each payment, and the receiver goes down. A direct call, even tried three "
            "times, is lost. An outbox commits the event with the charge, and Kafka keeps it."
        )
        self._broker = (
            f"The broker is the one at {kafka}, topic {TOPIC}."
            if kafka
            else "librdkafka's mock cluster stands in for the broker; --kafka HOST:PORT uses a real one."
        )

    async def check(self) -> None:
        if self._kafka:
            from .. import events

            await asyncio.to_thread(events.partitions, self._kafka)

    async def stage(self, stack: AsyncExitStack, plan: Plan, world: World) -> Plan:
        from .. import events

        if isinstance(plan.events, Direct):
            return replace(plan, events=Direct(events.receive_calls(stack, world)))
        route = Relayed(self._kafka or stack.enter_context(events.mock_broker()), key=str(uuid.uuid4()))
        partitions = await asyncio.to_thread(events.partitions, route.kafka)
        stack.enter_context(events.receive_records(route, partitions, world))
        return replace(plan, events=route)

    async def settle(self, plan: Plan, entries: list[Entry], world: World) -> None:
        from .. import events

        if isinstance(plan.events, Relayed):
            await asyncio.to_thread(events.wait_until, lambda: not _lost([*entries, *world.entries]))

    def holds(self, off: Run, on: Run) -> bool:
        return bool(on.noted("event")) and not self._missing.read(on) and not _repeats(on, "event")

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"The outbox lost {self._missing.text(on)} of {len(on.noted('charge'))} events; direct calls "
            f"lost {self._missing.text(off)} of {len(off.noted('charge'))}. {self._broker}"
        )

    def typical(self, off: Call, on: Call) -> bool:
        return _RECEIVER_DOWN.start < on.due < _RECEIVER_DOWN.end - 0.1
