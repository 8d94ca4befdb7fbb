"""The workloads. Times are seconds from the start of a cell."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..lab import steady

BARE, RETRYING, THROTTLED = "`ClientGuard()`", "`Retry()`, idempotent", "`Throttle()`"
DOWN, FULL = "UNAVAILABLE", "RESOURCE_EXHAUSTED"
QUICK, FOREVER = 0.005, 3600.0


class Step(NamedTuple):
    at: float
    codes: tuple[str, ...] = ("OK",)  # of each attempt; the last holds for later ones
    takes: float = QUICK


@dataclass(frozen=True)
class Script:
    steps: list[Step]
    guard: str = BARE
    deadline: float = 2.0
    trouble: tuple[float, float] = (0.0, 0.0)
    cuts: bool = False  # connections are reset when the trouble starts, and refused until it ends
    subscribes: bool = False  # each step is a quiet stream, opened again after any failure
    from_first_answer: bool = False  # calls count only once the guarded caller has had an answer


def _calls(
    rate: float, seconds: float, seed: int, fate: Callable[[float], tuple[str, float]] | None = None
) -> list[Step]:
    fates = ((at, fate(at) if fate else ("OK", QUICK)) for at in steady(rate, seconds, f"{seed}/{rate}"))
    return [Step(at, (code,), takes) for at, (code, takes) in fates]


def _together(count: int, at: float, code: str, takes: float) -> Iterable[Step]:
    return [Step(at, (code,), takes)] * count


def failure_shares(seed: int) -> dict[str, Script]:
    def script(
        share: float, rate: float, code: str = DOWN, guard: str = BARE, takes: float = QUICK
    ) -> Script:
        draw, steps = random.Random(f"{seed}/{share}/{rate}"), []
        for at in steady(rate, 60, f"{seed}/{rate}"):
            codes = tuple(code if draw.random() < share else "OK" for _ in range(3))
            steps.append(Step(at, codes, takes if codes[0] == "OK" else 0))
        return Script(steps, guard)

    return {
        "none fail, 3 a second": script(0, 3),
        "30% fail, 5 a second": script(0.3, 5),
        "60% fail, 60 a second": script(0.6, 60),
        "80% fail, 25 a second": script(0.8, 25),
        "80% fail, 3 a second": script(0.8, 3),
        "80% fail, and answers take 1 s": script(0.8, 12, takes=1),
        "60% fail, safe to retry": script(0.6, 8, guard=RETRYING),
        "80% are refused at random": script(0.8, 60, FULL, THROTTLED),
    }


def few_answers(seed: int) -> dict[str, Script]:
    steps = [*_calls(100, 40, seed, lambda at: (DOWN, 0)), *_calls(4, 40, seed)]
    return {"96% fail, from the first answer on": Script(steps, from_first_answer=True)}


def events(seed: int) -> dict[str, Script]:
    quick = _calls(30, 6, seed)
    return {
        "one tenant's calls all give UNKNOWN": Script(
            [*_calls(20, 6, seed, lambda at: ("UNKNOWN", 0)), *_calls(8, 6, seed)]
        ),
        "one tenant's calls all give INTERNAL": Script(
            [*_calls(20, 6, seed, lambda at: ("INTERNAL", 0)), *_calls(1, 6, seed)]
        ),
        "40 slow calls fail at one moment": Script([*quick, *_together(40, 1, DOWN, 0.5)]),
        "100 calls are refused at one moment": Script([*quick, *_together(100, 3, FULL, 0)], THROTTLED),
        "a TCP reset with 20 calls in flight": Script(
            [*_calls(50, 6, seed), *_together(20, 1.7, "OK", 1)], trouble=(2, 2), cuts=True
        ),
    }


def outages(seed: int) -> dict[str, Script]:
    def script(seconds: float, rate: float, down: tuple[str, float] = (DOWN, 0), guard: str = BARE) -> Script:
        steps = _calls(rate, seconds + 6, seed, lambda at: down if 1 <= at < 1 + seconds else ("OK", QUICK))
        return Script(steps, guard, 0.5, (1, 1 + seconds))

    def subscribers(seconds: float) -> Script:
        return Script([Step(0)] * 20, deadline=6, trouble=(1, 1 + seconds), subscribes=True)

    def slow(takes: float) -> Script:
        steps = _calls(15, takes + 5, seed, lambda at: (DOWN, 0) if at < 2 else ("OK", takes))
        return Script(steps, deadline=30, trouble=(0, 2))

    flapping = _calls(20, 20, seed, lambda at: (DOWN, 0) if at % 4 < 2 else ("OK", QUICK))
    return {
        "down for 2 s": script(2, 40),
        "down for 20 s": script(20, 20),
        "hung for 10 s": script(10, 20, ("OK", FOREVER)),
        "refusing all for 6 s": script(6, 60, (FULL, 0), THROTTLED),
        "down for 2 s in every 4": Script(flapping, trouble=(16, 18)),
        "down for 2 s, then calls take 3 s": slow(3),
        "down for 2 s, then calls take 11 s": slow(11),
        "20 quiet streams, down for 0.3 s": subscribers(0.3),
        "20 quiet streams, down for 3 s": subscribers(3),
        "not listening for 5 s": Script(_calls(20, 16, seed), trouble=(1, 6), cuts=True),
    }


def lasting_outages(seed: int) -> dict[str, Script]:
    def script(down: tuple[str, float]) -> Script:
        steps = _calls(100, 7, seed, lambda at: down if at >= 1 else ("OK", QUICK))
        return Script(steps, deadline=0.5, trouble=(1, 7))

    return {"dead": script((DOWN, 0)), "hung": script(("OK", FOREVER))}
