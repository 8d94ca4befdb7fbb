"""The arithmetic. Times are seconds from the start of a run; several rounds of a cell are pooled."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

DEADLINE = 0.3
FEWEST_ANSWERS = 10  # for a latency to mean anything

Span = tuple[float, float]


class Call(NamedTuple):
    planned: float
    late: float  # how long after its planned arrival the generator sent it
    took: float  # counted from the planned arrival
    # A status name; or LATE: answered after the deadline; REFUSED: by a guard, for want of time;
    # OPEN: the run ended first.
    code: str


def arrivals(phases: Iterable[tuple[float, float]], seed: str) -> Iterator[float]:
    """Poisson arrivals for phases of (seconds, calls a second)."""
    draw, start = random.Random(seed), 0.0
    for seconds, rate in phases:
        at = start
        while rate and (at := at + draw.expovariate(rate)) < start + seconds:
            yield at
        start += seconds


def log_normal(mean: float, seed: int, sigma: float = 0.8, cards: int = 100) -> Iterator[float]:
    """Deals evenly spaced quantiles in shuffled order, so that a short run still has the right mean."""
    normal = statistics.NormalDist(0, sigma)
    deck = [math.exp(normal.inv_cdf((card + 0.5) / cards)) for card in range(cards)]
    scale, draw = mean / statistics.fmean(deck), random.Random(seed)
    while True:
        draw.shuffle(deck)
        yield from (card * scale for card in deck)


def quantile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)] if ordered else math.nan


def answers(calls: Iterable[Call], span: Span) -> list[Call]:
    """The calls whose answer came in time, and within the span."""
    return [call for call in calls if call.code == "OK" and span[0] <= call.planned + call.took < span[1]]


def latency(calls: Iterable[Call], span: Span, share: float) -> float:
    times = [call.took for call in answers(calls, span)]
    return quantile(times, share) if len(times) >= FEWEST_ANSWERS else math.nan


def share(calls: Iterable[Call], span: Span, codes: Sequence[str] = ("OK",)) -> float:
    """Of the calls planned within the span, the share that ended with one of the codes."""
    ended = [call.code in codes for call in calls if span[0] <= call.planned < span[1]]
    return statistics.fmean(ended) if ended else math.nan


def settled(span: Span) -> Span:
    """The span in which calls were planned whose fate is known by the end of this one."""
    return max(0.0, span[0] - DEADLINE), span[1] - DEADLINE


def recovery(level: Callable[[Span], float], floor: float, span: Span) -> float:
    """Seconds into the span from which `level` holds the floor in every whole second; infinite if never."""
    since = math.inf
    for tenth in reversed(range(round((span[1] - span[0] - 1) * 10) + 1)):
        start = span[0] + tenth / 10
        if not level((start, start + 1)) >= floor:
            break
        since = tenth / 10
    return since


def ratio(costs: Sequence[float], baselines: Sequence[float]) -> tuple[float, float]:
    """The median ratio of rounds paired in order, and that median's standard error as a share of it."""
    ratios = [cost / baseline for cost, baseline in zip(costs, baselines, strict=True)]
    middle, draw = statistics.median(ratios), random.Random(0)
    if len(ratios) < 3:
        return middle, math.nan
    resampled = (statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(200))
    return middle, statistics.stdev(resampled) / middle
