"""Rounds of load and faults. After each the chain rests, and what it still holds is measured."""

import asyncio
import random
import signal
import tempfile
import time
from collections import Counter

import redis

from tests.support.components import Redis

from .chain import PATIENCE, chain
from .load import CALM, OVERLOAD, Load
from .vitals import Vitals

FAULTS = ("overload", "pause", "kill", "clock step", "drain", "Redis outage")
ROUNDS = 4
_HELD = ("slots", "waiting", "spans", "inside")
# How far the last rest may exceed the highest of the first half. Pools still grow toward their caps.
_GROWTH = {"threads": 40, "tasks": 0, "status_tasks": 3, "calls": 25, "blocks": 15_000, "rss_mb": 25}


class Soak:
    def __init__(self, seconds, seed, say):
        self._seconds, self._seed, self._say = seconds, seed, say
        self._rng = random.Random(f"{seed} faults")
        self._vitals = Vitals()
        self._deck = []
        self.done, self.problems, self.sizes, self.ended = Counter(), [], {}, []

    async def run(self):
        with tempfile.TemporaryDirectory() as folder, Redis() as self._redis:
            ports, self._nodes = chain(self._redis.url, self._seed, folder)
            self.load = Load(self._seed, ports, self._vitals)
            try:
                await asyncio.gather(*(node.start() for node in self._nodes.values()))
                for number in range(1, ROUNDS + 1):
                    await self._round(self._seconds / ROUNDS)
                    await self._rest()
                    self._say(f"round {number} of {ROUNDS}: {self.load.outcomes.total():,} calls so far")
                    if self.problems:
                        break
                await self._conclude()
            finally:
                await asyncio.gather(*(node.kill() for node in self._nodes.values()))
                await self.load.close()

    async def _round(self, seconds):
        until, offering = time.monotonic() + seconds, asyncio.create_task(self.load.offer())
        while True:
            self._deck = self._deck or self._rng.sample(FAULTS, len(FAULTS))
            await self._inflict(self._deck.pop())
            await self._update_for(self._rng.uniform(0.5, 1))
            if time.monotonic() >= until and len(self._deck) % 2 == 0:  # so a short run meets every fault
                break
        offering.cancel()

    async def _update_for(self, seconds):
        for _ in range(3):
            await asyncio.sleep(seconds / 3)
            await self._rng.choice(list(self._nodes.values())).ask("update")
            self.load.update(self._rng)
            self.done["policy update"] += 1

    async def _inflict(self, fault):
        rng, nodes = self._rng, self._nodes
        if fault == "overload":
            self.load.rate = OVERLOAD
            await self._update_for(1.5)
            self.load.rate = CALM
        elif fault == "pause":
            await nodes[rng.choice("bcd")].pause(rng.uniform(0.3, 1.5))
        elif fault == "kill":  # always c: a and b must live long enough to show growth
            self.ended.append(("c", await nodes["c"].ask("held")))
            await nodes["c"].kill()
            await nodes["c"].start()
        elif fault == "drain":
            self.ended.append(("d", await nodes["d"].ask("held")))
            if status := await nodes["d"].stop():
                self.problems.append(f"d drained with status {status}")
            await nodes["d"].start()
        elif fault == "Redis outage":  # it keeps its records, so no key may run twice
            self._redis.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(rng.uniform(0.3, 2.5))
            self._redis.process.send_signal(signal.SIGCONT)
            with redis.Redis.from_url(self._redis.url) as admin:
                admin.client_kill_filter(_type="normal", skipme=True)
        else:
            node, offset = nodes[rng.choice("abc")], rng.choice([-3600, -5, -0.5, 0.5, 5, 3600])
            await self._step(node, offset)
            await self._update_for(0.5)
            await self._step(node, 0)
        self.done[fault] += 1

    async def _step(self, node, offset):
        node.step_clock(offset)
        async with asyncio.timeout(PATIENCE):
            while abs((await node.ask("held"))["wall"] - time.time() - offset) > 0.2:
                await asyncio.sleep(0.1)

    async def _ask_all(self, command):
        answers = {name: await node.ask(command) for name, node in self._nodes.items()}
        return {"load": getattr(self._vitals, command)(), **answers}

    async def _rest(self):
        await self.load.drain()
        until = time.monotonic() + PATIENCE
        while True:
            everyone = await self._ask_all("held")
            held = [
                f"{name}: {now[key]} {key}" for name, now in everyone.items() for key in _HELD if now.get(key)
            ]
            if not held or time.monotonic() > until:
                break
            await asyncio.sleep(0.1)
        self.problems += [f"still held at rest by {each}" for each in held]
        self.problems += [f"hung: {call}" for call in self.load.hung]
        sizes = await self._ask_all("size")
        if any(size["calls"] > 5 for size in sizes.values()):  # timers and a store's writes end soon
            await asyncio.sleep(3)
            sizes = await self._ask_all("size")
        for name, size in sizes.items():
            self.sizes.setdefault(name, []).append(size)
            for call in size["unfinished"] if held else ():
                self._say(f"unfinished in {name}: {call}")

    async def _conclude(self):
        self.ended += (await self._ask_all("held")).items()
        self._say("checking that the chain has recovered")
        self.problems += [f"{method} has not recovered" for method in await self.load.unrecovered()]
        self.problems += [outcome for outcome in self.load.outcomes if outcome.startswith("unexpected")]
        for name, last in self.ended:
            if last.get("over_cap"):
                self.problems.append(f"{last['over_cap']} handlers of {name} began over its cap")
            if last.get("ran_twice"):
                self.problems.append(f"{last['ran_twice']} handlers of {name} ran twice under one key")
            self.problems += [
                f"{name} logged {count} times:\n{text}" for text, count in last["faults"].items()
            ]
        for name in ("load", "a", "b"):
            for key, most in _GROWTH.items():
                series = [size[key] for size in self.sizes[name]]
                if series[-1] - max(series[: ROUNDS // 2]) > most:
                    self.problems.append(f"{key} of {name} grew by over {most:,}: {series}")
        self._say("stopping the servers")
        for name, node in self._nodes.items():
            if status := await node.stop():
                self.problems.append(f"{name} exited with status {status}")

    def figures(self):
        def listed(counts):
            return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))

        refusals = sum((Counter(last["refusals"]) for _, last in self.ended), Counter())
        served, over, keyed, twice, hedges, idle = (
            sum(last.get(key, 0) for _, last in self.ended)
            for key in ("served", "over_cap", "keyed", "ran_twice", "hedges", "idle_timeouts")
        )
        outcomes = self.load.outcomes
        yield f"calls: {outcomes.total():,} ({listed(outcomes)}); hung {len(self.load.hung)}"
        yield f"faults: {listed(self.done)}"
        yield f"refusals along the chain: {listed(refusals)}"
        yield f"handlers run: {served:,}; over the cap: {over}; with a key: {keyed:,}; twice: {twice}"
        yield f"hedges: {hedges:,}; idle timeouts: {idle:,}"
        living = dict(self.ended).values()
        yield "held at the end: " + listed({key: sum(last.get(key, 0) for last in living) for key in _HELD})
        yield "at each rest (c is killed, and d drained):"
        for name, sizes in self.sizes.items():
            columns = (f"{key} {' '.join(str(size[key]) for size in sizes)}" for key in _GROWTH)
            yield f"  {name:4}  {' | '.join(columns)}"
            if self.problems:
                yield f"        tasks wait in: {listed(sizes[-1]['task_places'])}"
