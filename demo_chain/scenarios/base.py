"""What a scenario is made of."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from ..load import Call, Traffic
from ..measures import ANSWERED, GOODPUT, LOAD_ON_C, REACHED_C, WASTED, Chart, Figure, Run
from ..plan import Guarded, Plain, Plan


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
    outage = False  # Inventory fails throughout the trouble
    off = Plan(Plain(), Plain(), Plain(), Plain())
    on = Plan(Guarded(), Guarded(), Guarded(), Guarded())
    figures: tuple[Figure, ...] = (ANSWERED, WASTED, REACHED_C)  # the first is the headline
    charts: tuple[Chart, ...] = (GOODPUT, LOAD_ON_C)

    @property
    def seconds(self) -> float:
        return max(kind.end for kind in self.traffic)

    @abstractmethod
    def holds(self, off: Run, on: Run) -> bool:
        """Whether the guards met the aim."""

    @abstractmethod
    def verdict(self, off: Run, on: Run) -> str:
        """What happened, in words that stay true whatever the figures are."""

    def typical(self, off: Call, on: Call) -> bool:
        """Whether this request, seen in both runs, is one to draw."""
        return on.answered and not off.answered
