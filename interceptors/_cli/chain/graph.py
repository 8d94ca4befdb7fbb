"""Joins what callers and servers have counted into a graph, whose nodes are gRPC services."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from .. import totals
from ..totals import Data

ENOUGH = 5  # calls to judge by. With fewer in the last minute, all since counting began are used


def service_of(method: str) -> str:
    return method.partition("/")[0]


@dataclass(eq=False)
class Hop:
    """One method as a server has it or, with a `source`, as a service calls it, under one set of settings."""

    method: str
    source: str | None
    parts: list[Data] = field(default_factory=list)  # the method's status in each guard
    outside: bool = False  # calls that no gRPC handler made are among its own
    serves_deadlines: bool = False  # its process does

    @property
    def service(self) -> str:
        """Whose policy it is."""
        return self.source or service_of(self.method)

    @cached_property
    def state(self) -> Data:
        return totals.add_methods(self.parts)

    @property
    def settings(self) -> Data:
        return self.state["settings"] or {}

    @property
    def streams(self) -> bool:
        return bool(self.state["traffic"]["streams"])

    @cached_property
    def seen(self) -> Data:
        """The summary of its calls. Times are of the whole method, whichever service called it."""
        traffic = self.state["traffic"]
        found: Data = traffic["recent" if self._calls(traffic["recent"]) >= ENOUGH else "total"]
        return found

    def _made_for(self, summary: Data) -> dict[str, Counter[str]]:
        return {
            caller: Counter(events)
            for caller, events in summary.get("made_for", {}).items()
            if (service_of(caller) == self.source if "/" in caller else self.outside)
        }

    def _calls(self, summary: Data) -> int:
        own = self._made_for(summary).values()
        return int(summary["calls"]) if self.source is None else sum(events["calls"] for events in own)

    @cached_property
    def made_for(self) -> dict[str, Counter[str]]:
        """The events of `_client/counting.py`, by inbound method."""
        return self._made_for(self.seen)

    @cached_property
    def events(self) -> Counter[str]:
        return sum(self.made_for.values(), Counter())

    @property
    def calls(self) -> int:
        return self._calls(self.seen)

    @property
    def rate(self) -> float:
        recent = self.state["traffic"]["recent"]
        return totals.rate(recent, self._calls(recent))

    @property
    def refusals(self) -> dict[str, int]:
        if self.source is None:
            return dict(self.state["refusals"])
        return {name.split()[1]: count for name, count in self.events.items() if name.startswith("refused ")}

    @property
    def overran(self) -> int:
        """How many calls took longer than any was given. None is known if some had no deadline."""
        buckets = self.seen.get("buckets", {})
        if self.seen["no_deadline"] or not buckets.get("time_left"):
            return 0
        most = max(map(int, buckets["time_left"]))
        return sum(count for at, count in buckets["latency"].items() if int(at) > most)

    def time(self, kind: str, quantile: str) -> float | None:
        found = self.seen.get(kind)
        return float(found[quantile]) if found and quantile in found else None


class Graph:
    def __init__(self, processes: list[Data]) -> None:
        self.processes: dict[str, set[str]] = defaultdict(set)  # the addresses of each node that was asked
        self._hops: dict[tuple[object, ...], Hop] = {}
        for process in processes:
            self._add(process)
        self.hops = sorted(self._hops.values(), key=lambda hop: (hop.service, hop.method))
        self.calls = [hop for hop in self.hops if hop.source is not None]
        self._servers, self._callers, self._made_for = (defaultdict[str, list[Hop]](list) for _ in range(3))
        for hop in self.hops:
            (self._servers if hop.source is None else self._callers)[hop.method].append(hop)
            for caller in hop.made_for:
                self._made_for[caller].append(hop)

    def _add(self, process: Data) -> None:
        methods = [
            (guard["side"], name, state)
            for guard in process["guards"]
            for name, state in totals.methods_of(guard)
            if totals.is_own(name) and state["traffic"]["total"]["calls"]
        ]
        served = {name: state["traffic"]["total"] for side, name, state in methods if side == "server"}
        # Calls that no handler made are drawn from the process's first service, or else from its program.
        home = min(map(service_of, served), default=str(process.get("program") or "python"))
        for side, name, state in methods:
            sources: set[str | None] = {None}
            if side != "server":
                callers = state["traffic"]["total"].get("made_for", {})
                sources = {service_of(caller) if "/" in caller else home for caller in callers}
            for source in sources:
                outside = source == home
                key = source, name, outside, state["enforce"], json.dumps(state.get("settings"))
                hop = self._hops.setdefault(key, Hop(name, source, outside=outside))
                hop.parts.append(state)
                hop.serves_deadlines |= any(each["time_left"] for each in served.values())
                self.processes[hop.service].add(process["address"])

    @property
    def nodes(self) -> list[str]:
        return sorted({*self.processes, *(service_of(hop.method) for hop in self.calls)})

    def servers(self, method: str) -> list[Hop]:
        return self._servers.get(method, [])

    def callers(self, method: str) -> list[Hop]:
        return self._callers.get(method, [])

    def made_for(self, method: str) -> list[Hop]:
        """The calls that this method's handler makes."""
        return self._made_for.get(method, [])

    def from_here(self, service: str) -> set[str]:
        """The service, those that share a process with it, and all that they lead to."""
        own = {name for name, addresses in self.processes.items() if addresses & self.processes[service]}
        made = [hop for hop in self.calls if hop.source in own]
        return own | {service_of(each.method) for hop in made for each in (hop, *self.below(hop))}

    def below(self, hop: Hop) -> set[Hop]:
        """Every hop that a request passes after this one."""
        return _reached(
            hop, lambda each: (each.source and self.servers(each.method)) or self.made_for(each.method)
        )


def _reached(start: Hop, following: Callable[[Hop], Iterable[Hop]]) -> set[Hop]:
    found, todo = {start}, [start]
    while todo:
        new = set(following(todo.pop())) - found
        found |= new
        todo += new
    return found - {start}
