"""A healthy chain, and chains in which a hop is slow or fails."""

from __future__ import annotations

import statistics

from interceptors import ClientPolicy, Fallback

from ..load import Call, Traffic
from ..measures import (
    ANSWERED,
    GOODPUT,
    LATENCY,
    REACHED_C,
    WASTED,
    Chart,
    Figure,
    Run,
    count,
    duration,
    percent,
)
from ..plan import Guarded, Plain, Plan
from .base import Scenario, Trouble


class Healthy(Scenario):
    name = "healthy"
    title = "A healthy chain"
    story = "Nothing is wrong, so the guards should stay out of the way and only pass the deadline on."
    aim = "at least 99% answered in time, with no extra call to C"
    traffic = (Traffic(0, 1.25, 32),)
    figures = (ANSWERED, LATENCY, WASTED, REACHED_C)
    charts = (GOODPUT,)

    def holds(self, off: Run, on: Run) -> bool:
        return on.success() >= 0.99 and on.arrivals() <= len(on.calls)

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"{ANSWERED.text(on)} were answered with guards, in a median of {LATENCY.text(on)}; "
            f"{ANSWERED.text(off)} without, in {LATENCY.text(off)}."
        )


class Deadline(Scenario):
    name = "deadline"
    title = "A deadline that runs out at B"
    story = (
        "On every other request B is slow for 600 ms, and the client waits only 500. "
        "Without guards B cannot tell, and still asks C for an answer that nobody will read."
    )
    aim = "no request reaches C after its deadline"
    traffic = (Traffic(0, 1.25, 16), Traffic(0, 1.25, 16, label="slow", delay_at_b=0.6))
    figures = (WASTED, ANSWERED, REACHED_C)

    def _late_at_c(self, run: Run) -> int:
        slow = {call.id for call in run.labelled("slow").calls}
        return sum(entry.id in slow for entry in run.noted("work"))

    def holds(self, off: Run, on: Run) -> bool:
        return not self._late_at_c(on)

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"C worked on {self._late_at_c(on)} expired requests with guards, "
            f"and on {self._late_at_c(off)} without."
        )

    def typical(self, off: Call, on: Call) -> bool:
        return on.traffic.label == "slow"


class Flaky(Scenario):
    name = "flaky"
    title = "C is flaky"
    story = (
        "Each call to C has a 10% chance of failing, with the same draws in both runs. The method is "
        "declared free of side effects, so B's guard retries it with no configuration. Without guards "
        "nobody retries."
    )
    aim = "at least 98% answered in time"
    traffic = (Traffic(0, 1.75, 36, failure_rate=0.1),)
    charts = (GOODPUT,)

    def holds(self, off: Run, on: Run) -> bool:
        return on.success() >= 0.98

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"{ANSWERED.text(on)} were answered with guards and {ANSWERED.text(off)} without. "
            f"With guards, {len(on.calls)} requests took {on.arrivals()} calls to C."
        )


class Partial(Scenario):
    name = "partial"
    title = "C fails most calls"
    story = (
        "Each call to C has a 60% chance of failing, with the same draws in both runs. A breaker that opened "
        "now would turn a partial outage into a whole one. The guards keep calling, and retry what their "
        "budget allows."
    )
    aim = "at least 95% of the answers that come without guards"
    traffic = (Traffic(0, 2.5, 40, failure_rate=0.6),)
    figures = (ANSWERED, REACHED_C)

    def holds(self, off: Run, on: Run) -> bool:
        return on.success() > 0  # `Result.held` compares the two runs, for every scenario

    def verdict(self, off: Run, on: Run) -> str:
        return f"{ANSWERED.text(on)} were answered with guards and {ANSWERED.text(off)} without."


_OUTAGE = Trouble("C is down", 0.5, 4.5)


def _waiting(run: Run) -> float:
    waits = [call.ended - call.sent for call in run.calls if not call.answered]
    return statistics.median(waits) if waits else 0.0


def _amplification(run: Run) -> float:
    def during(times: list[float]) -> int:
        return sum(_OUTAGE.start <= at < _OUTAGE.end for at in times)

    return during(run.arrival_times()) / during(run.send_times())


class Outage(Scenario):
    name = "outage"
    title = "C is down, then back"
    story = (
        "C's database is down, and each call takes 80 ms to fail. The client, A and B may each make three "
        "attempts. Retry loops multiply until C's queue is longer than any caller waits. With guards only B "
        "retries, until its breaker opens. Then callers hear at once, and a few probes a second find C's "
        "return."
    )
    aim = "under one call to C for each request while it is down, and recovery within 1 s"
    traffic = (Traffic(0, 6.5, 24),)
    trouble, outage = _OUTAGE, True
    off = Plan(Plain(attempts=3), Plain(attempts=3), Plain(attempts=3), Plain())
    _each = Figure("Calls to C for each request, while down", _amplification, "{:.1f}".format, "less")
    _recovery = Figure("Time to recover", lambda run: run.recovery(_OUTAGE.end), duration, "less")
    _wait = Figure("Median wait for an error", _waiting, duration, "less")
    figures = (_each, _wait, _recovery, ANSWERED, WASTED, REACHED_C)

    def holds(self, off: Run, on: Run) -> bool:
        return self._each.read(on) < 1 and self._recovery.read(on) <= 1.0

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"While down, C got {self._each.text(on)} calls for each request with guards, "
            f"and {self._each.text(off)} without. An error took {self._wait.text(on)} with guards, "
            f"and {self._wait.text(off)} without."
        )

    def typical(self, off: Call, on: Call) -> bool:
        return _OUTAGE.start + 1 < on.due < _OUTAGE.end - 0.3


def _everyone(metadata: object) -> str:
    return "everyone"


def _degraded(run: Run) -> Run:
    return run.where(lambda call: call.degraded)


class Degrade(Scenario):
    name = "fallback"
    title = "A stale answer in place of an error"
    story = (
        "Shoppers look at the same ten items, and C goes down. The client's guard answers with "
        "the last good response for that item, and marks the answer as degraded."
    )
    aim = "at least 99% answered in time"
    traffic = (Traffic(0, 2.5, 24, items=10),)
    trouble, outage = Trouble("C is down", 0.75, 1.75), True
    _fallback = ClientPolicy(fallback=Fallback(last_good=True, scope=_everyone))
    _client = Guarded(outbound={"demo.Gateway/Browse": _fallback})
    on = Plan(_client, Guarded(), Guarded(), Guarded())
    _stale = Figure("Answers marked as degraded", lambda run: len(_degraded(run).calls), count)
    figures = (ANSWERED, _stale, WASTED, REACHED_C)
    charts = (GOODPUT, Chart("Degraded answers", lambda run: _degraded(run).answer_times()))

    def holds(self, off: Run, on: Run) -> bool:
        return on.success() >= 0.99

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"{percent(on.success())} were answered with guards, {self._stale.text(on)} of them from the "
            f"last good response; {percent(off.success())} without."
        )
