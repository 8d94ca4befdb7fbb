"""What a scenario is made of."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from typing import NamedTuple

from ..chain import Chain
from ..load import Call, Traffic
from ..measures import ANSWERED, GOODPUT, LOAD_ON_C, REACHED_C, WASTED, Chart, Figure, Run, percent
from ..plan import Entry, Guarded, Plain, Plan
from ..services import World


def answered(name: str, label: str) -> Figure:
    return Figure(name, lambda run: run.labelled(label).success(), percent, "more")


def goodput(title: str, label: str) -> Chart:
    return Chart(
        title, lambda run: run.labelled(label).answer_times(), lambda run: run.labelled(label).send_times()
    )


class Trouble(NamedTuple):
    name: str
    start: float
    end: float


class Scenario(ABC):
    name: str
    title: str
    story: str
    aim: str  # `holds`, in words
    traffic: tuple[Traffic, ...]
    trouble: Trouble | None = None
    outage = False  # Inventory on C's first replica, or the receiver of events, fails throughout the trouble
    restarts = False  # `disturb` replaces each replica of C
    off = Plan(Plain(), Plain(), Plain(), Plain())
    on = Plan(Guarded(), Guarded(), Guarded(), Guarded())
    figures: tuple[Figure, ...] = (ANSWERED, WASTED, REACHED_C)  # the first is the headline
    charts: tuple[Chart, ...] = (GOODPUT, LOAD_ON_C)

    @property
    def seconds(self) -> float:
        return max(kind.end for kind in self.traffic)

    async def check(self) -> None:
        """Raises DemoError, before any scenario has run, if this one could not."""
        return

    async def stage(self, stack: AsyncExitStack, plan: Plan, world: World) -> Plan:
        """Starts what a run needs beside the chain, in this process."""
        return plan

    async def disturb(self, chain: Chain, began: float) -> None:
        """Runs beside the traffic. `began` is the Unix time of the run's start."""
        return

    async def settle(self, plan: Plan, entries: list[Entry], world: World) -> None:
        """Waits for effects that are still on their way once the chain has stopped."""
        return

    @abstractmethod
    def holds(self, off: Run, on: Run) -> bool:
        """Whether the guards met the aim."""

    @abstractmethod
    def verdict(self, off: Run, on: Run) -> str:
        """What happened, in words that stay true whatever the figures are."""

    def typical(self, off: Call, on: Call) -> bool:
        """Whether this request, seen in both runs, is one to draw."""
        return on.answered and not off.answered
