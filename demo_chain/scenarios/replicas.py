"""Chains in which C has three replicas, each a process."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import Counter
from dataclasses import replace

from interceptors import ClientPolicy, Resume

from ..chain import Chain
from ..generated import shop_pb2 as shop
from ..load import Call, Traffic
from ..measures import ANSWERED, GOODPUT, REACHED_C, Chart, Figure, Run, count, duration, percent
from ..plan import NOTICE, TOKEN_TIME, TOKENS, Guarded
from .base import Scenario, Trouble

_REPLICAS = 3
_SICKNESS = Trouble("one replica is sick", 0.5, 3.0)


def _at_the_sick_one(run: Run) -> list[float]:
    return [entry.at for entry in run.noted("arrival") if entry.id == 0]


def _sick_share(run: Run) -> float:
    def during(times: list[float]) -> int:
        return sum(_SICKNESS.start <= at < _SICKNESS.end for at in times)

    return during(_at_the_sick_one(run)) / max(1, during(run.arrival_times()))


class Sick(Scenario):
    name = "sick"
    title = "One of C's three replicas is sick"
    story = (
        "One replica loses its database, and fails each call after 80 ms. Round robin goes on sending it a "
        "third of the calls. B's guard retries a failed call on another replica, and avoids the sick one."
    )
    aim = "at least 99% answered in time, with under 15% of the calls sent to the sick replica"
    traffic = (Traffic(0, 3, 48),)
    trouble, outage = _SICKNESS, True
    off, on = replace(Scenario.off, replicas=_REPLICAS), replace(Scenario.on, replicas=_REPLICAS)
    _share = Figure("Calls sent to the sick replica", _sick_share, percent, "less")
    figures = (ANSWERED, _share, REACHED_C)
    charts = (GOODPUT, Chart("Calls that reach the sick replica", _at_the_sick_one))

    def holds(self, off: Run, on: Run) -> bool:
        return on.success() >= 0.99 and _sick_share(on) < 0.15

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"{ANSWERED.text(on)} were answered with guards and {ANSWERED.text(off)} without. The sick "
            f"replica got {self._share.text(on)} of the calls with guards, "
            f"and {self._share.text(off)} without."
        )


_DEPLOY = Trouble("rolling restart", 0.5, 4.0)


async def _deploy(chain: Chain, began: float) -> None:
    for replica in range(_REPLICAS):
        due = _DEPLOY.start + replica * (_DEPLOY.end - _DEPLOY.start) / _REPLICAS
        await asyncio.sleep(began + due - time.time())
        await chain.restart(replica)


def _failures(run: Run) -> list[float]:
    return [call.ended for call in run.calls if not call.answered]


def _charged_twice(run: Run) -> int:
    return sum(times > 1 for times in Counter(entry.id for entry in run.noted("charge")).values())


class Restart(Scenario):
    name = "restart"
    title = "A rolling restart of C"
    story = (
        "Each of C's three replicas gets SIGTERM in turn, and a new process takes its place. A third of the "
        "requests are payments, which nobody may retry. Without guards a replica stops at once, as a Python "
        f"process does by default. With them it drains: it serves on for {NOTICE * 1000:g} ms, while its "
        "answers tell B to move away, and then finishes its calls."
    )
    aim = "no call fails, and no payment is charged twice"
    traffic = (Traffic(0, 4.25, 48), Traffic(0, 4.25, 24, "Pay"))
    trouble, restarts = _DEPLOY, True
    off, on = replace(Scenario.off, replicas=_REPLICAS), replace(Scenario.on, replicas=_REPLICAS)
    _failed = Figure("Calls that failed", lambda run: len(_failures(run)), count, "less")
    _twice = Figure("Payments charged more than once", _charged_twice, count, "less")
    figures = (_failed, _twice, Figure("Replicas restarted", lambda run: len(run.noted("exit")), count))
    charts = (GOODPUT, Chart("Calls that fail", _failures))

    async def disturb(self, chain: Chain, began: float) -> None:
        await _deploy(chain, began)

    def holds(self, off: Run, on: Run) -> bool:
        return not self._failed.read(on) and not self._twice.read(on)

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"Of {len(on.calls)} calls, {self._failed.text(on)} failed with guards and "
            f"{self._failed.text(off)} without."
        )

    def typical(self, off: Call, on: Call) -> bool:
        return on.traffic.method == "Browse" and super().typical(off, on)


def the_rest(question: shop.Question, last: shop.Token | None) -> shop.Question:
    return question if last is None else shop.Question(id=question.id, offset=last.index + 1)


def _whole(run: Run) -> float:
    every = list(range(TOKENS))
    whole = [call.answered and [index for index, _ in call.tokens] == every for call in run.calls]
    return sum(whole) / len(whole)


def _token_times(run: Run) -> list[float]:
    return [at for call in run.calls for _, at in call.tokens]


def _tokens_due(run: Run) -> list[float]:
    return [call.due + (index + 1) * TOKEN_TIME for call in run.calls for index in range(TOKENS)]


def _longest_pause(run: Run) -> float:
    pairs = (pair for call in run.calls for pair in itertools.pairwise(call.tokens))
    return max((after - before for (_, before), (_, after) in pairs), default=0.0)


class Stream(Scenario):
    name = "stream"
    title = "A token stream outlives its replica"
    story = (
        f"C writes each answer as {TOKENS} tokens over {TOKENS * TOKEN_TIME:g} s, which B and A pass on. "
        "Meanwhile each of its three replicas is restarted. Without guards a stream ends with its replica. "
        "With them B asks another replica for the tokens after the last that it passed on."
    )
    aim = "every stream gives each token once, in order"
    traffic = (Traffic(0, 1.5, 16, "Ask", deadline=20),)
    trouble, restarts = _DEPLOY, True
    off = replace(Scenario.off, replicas=_REPLICAS, threads=32)
    _b = Guarded(outbound={"demo.Assistant/Generate": ClientPolicy(resume=Resume(the_rest))})
    on = replace(Scenario.on, b=_b, replicas=_REPLICAS, threads=32)
    _whole = Figure("Whole streams", _whole, percent, "more")
    _resumed = Figure("Times that a stream was resumed", lambda run: len(run.noted("resumed")), count)
    figures = (_whole, _resumed, Figure("Longest pause between two tokens", _longest_pause, duration))
    charts = (
        Chart("Tokens that reach the client", _token_times, _tokens_due),
        Chart("Streams that fail", _failures),
    )

    @property
    def seconds(self) -> float:
        return super().seconds + TOKENS * TOKEN_TIME + 0.5

    async def disturb(self, chain: Chain, began: float) -> None:
        await _deploy(chain, began)

    def holds(self, off: Run, on: Run) -> bool:
        return _whole(on) == 1

    def verdict(self, off: Run, on: Run) -> str:
        return (
            f"Of {len(on.calls)} streams, {self._whole.text(on)} were whole with guards and "
            f"{self._whole.text(off)} without."
        )
