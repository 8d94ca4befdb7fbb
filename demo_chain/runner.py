"""Runs a scenario with guards off and then on."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass

from .chain import Chain
from .load import Client
from .measures import ANSWERED, Run
from .plan import Plan
from .scenarios import Scenario
from .services import World
from .waterfall import Waterfall, lay_out

Progress = Callable[[str, float], AbstractAsyncContextManager[None]]

_BUSY_LAG = 0.01
_LEAST_SHARE = 0.95  # of the answers that come without guards


@dataclass(frozen=True)
class Result:
    scenario: Scenario
    off: Run
    on: Run
    waterfalls: dict[str, Waterfall]  # of one request, under "off" and "on"; empty if none was sampled

    @property
    def lost_answers(self) -> bool:
        """Whether the guards answered clearly fewer calls than no guards, which misses any aim."""
        return self.on.success() < _LEAST_SHARE * self.off.success()

    @property
    def held(self) -> bool:
        return self.scenario.holds(self.off, self.on) and not self.lost_answers

    @property
    def verdict(self) -> str:
        verdict = self.scenario.verdict(self.off, self.on)
        if self.lost_answers:
            on, off = ANSWERED.text(self.on), ANSWERED.text(self.off)
            verdict += f" The guards answered fewer calls in all: {on}, against {off}."
        return verdict

    @property
    def caveat(self) -> str:
        lag = max(self.off.lag(), self.on.lag())
        busy = f"The machine was busy: some requests left {lag * 1000:.0f} ms late."
        return busy if lag > _BUSY_LAG else ""


def tally(results: list[Result]) -> str:
    missed = [result.scenario.name for result in results if not result.held]
    text = f"The guards met their aim in {len(results) - len(missed)} of {len(results)} scenarios."
    return f"{text} Missed: {', '.join(missed)}." if missed else text


async def compare(chain: Chain, scenario: Scenario, progress: Progress) -> Result:
    async with progress("guards off", scenario.seconds):
        off = await _run(chain, scenario, scenario.off)
    async with progress("guards on", scenario.seconds):
        on = await _run(chain, scenario, scenario.on)

    pairs = [pair for pair in zip(off.calls, on.calls, strict=True) if pair[0].trace_id and pair[1].trace_id]
    pairs = [pair for pair in pairs if scenario.typical(*pair)] or pairs
    chosen = dict(zip(("off", "on"), pairs[len(pairs) // 2], strict=True)) if pairs else {}
    spans = await chain.take_traces([call.trace_id for call in chosen.values()])
    return Result(scenario, off, on, {mode: lay_out(call, spans) for mode, call in chosen.items()})


async def _run(chain: Chain, scenario: Scenario, plan: Plan) -> Run:
    world = World()
    async with AsyncExitStack() as stage:
        plan = await scenario.stage(stage, plan, world)
        addresses = await chain.start(plan, spares=plan.replicas if scenario.restarts else 0)
        async with AsyncExitStack() as channels:
            client = await Client.connect(channels, plan.client, addresses)
            began = time.time()
            if scenario.outage and scenario.trouble:
                world.outage = began + scenario.trouble.start, began + scenario.trouble.end
                await chain.plan_outage(*world.outage)
            calls, _ = await asyncio.gather(
                client.send(scenario.traffic, began), scenario.disturb(chain, began)
            )
        entries = await chain.stop()
        await scenario.settle(plan, entries, world)
    entries = [entry._replace(at=entry.at - began) for entry in (*entries, *world.entries)]
    return Run(calls, entries, scenario.seconds)
