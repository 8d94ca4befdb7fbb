"""One run of a scenario, and the figures that are read from it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .load import Call
from .plan import WORK, Entry

_STEADY_FOR = 0.5  # seconds without a failure that count as recovery


@dataclass(frozen=True)
class Run:
    """Times are seconds from the run's start."""

    calls: list[Call]
    entries: list[Entry]
    seconds: float

    def where(self, test: Callable[[Call], bool]) -> Run:
        return Run([call for call in self.calls if test(call)], self.entries, self.seconds)

    def labelled(self, label: str) -> Run:
        return self.where(lambda call: call.traffic.label == label)

    def noted(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind]

    def send_times(self) -> list[float]:
        return [call.due for call in self.calls]

    def answer_times(self) -> list[float]:
        return [call.ended for call in self.calls if call.answered]

    def arrival_times(self) -> list[float]:
        return [entry.at for entry in self.noted("arrival")]

    def success(self) -> float:
        return len(self.answer_times()) / len(self.calls)

    def arrivals(self) -> int:
        return len(self.noted("arrival"))

    def goodput(self, start: float, end: float) -> float:
        return sum(start <= at < end for at in self.answer_times()) / (end - start)

    def median_latency(self) -> float:
        latencies = [call.ended - call.sent for call in self.calls if call.answered]
        return statistics.median(latencies) if latencies else math.inf

    def wasted(self, checks: int = 1) -> float:
        """Seconds of Inventory's work, less the `checks` calls that each answer in time needed."""
        used = self.where(lambda call: call.traffic.method == "Browse" and not call.degraded).answer_times()
        return max(0, len(self.noted("work")) - checks * len(used)) * WORK

    def recovery(self, trouble_ended: float) -> float:
        """Seconds until the first stretch in which every call got a full answer. Infinite if none came."""
        since = None
        for call in self.calls:
            if call.due < trouble_ended:
                since = trouble_ended
            elif not call.answered or call.degraded:
                since = None
            elif since is None:
                since = call.due
            elif call.due - since >= _STEADY_FOR:
                return since - trouble_ended
        return math.inf

    def lag(self) -> float:
        """How late the last twentieth of the requests left, which tells of a busy machine."""
        return statistics.quantiles((call.sent - call.due for call in self.calls), n=20)[-1]


def percent(share: float) -> str:
    """Never rounds a failure away, or the only success."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


def duration(seconds: float) -> str:
    if math.isinf(seconds):
        return "never"
    return f"{seconds:.1f} s" if seconds >= 1 or not seconds else f"{seconds * 1000:.0f} ms"


def count(number: float) -> str:
    return f"{number:,.0f}"


class Figure(NamedTuple):
    name: str
    read: Callable[[Run], float]
    show: Callable[[float], str]
    better: Literal["more", "less"] | None = None

    def text(self, run: Run) -> str:
        return self.show(self.read(run))


class Chart(NamedTuple):
    """Events a second, over time."""

    title: str
    times: Callable[[Run], list[float]]
    demand: Callable[[Run], list[float]] = Run.send_times
    capacity: float | None = None


ANSWERED = Figure("Answers in time", Run.success, percent, "more")
LATENCY = Figure("Median time to an answer", Run.median_latency, duration, "less")
WASTED = Figure("Wasted work at C", Run.wasted, duration, "less")
REACHED_C = Figure("Calls that reached C", Run.arrivals, count)

GOODPUT = Chart("Goodput: answers in time", Run.answer_times)
LOAD_ON_C = Chart("Calls that reach C", Run.arrival_times)
