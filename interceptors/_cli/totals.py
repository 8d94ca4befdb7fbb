"""Adds up the status of several processes, and finds those that differ from their like."""

from __future__ import annotations

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from .._config import spelling
from .._config.table import _EXEMPT_SERVICES, name_of
from .._policies.compartment.limiter import NO_LIMIT
from .._policies.traffic import HISTOGRAMS, quantiles
from .text import duration

Data: TypeAlias = dict[str, Any]

# Of these a total has the highest, and not the sum.
_HIGHEST = ("seconds", "active_seconds", "most_running", "most_in_a_second", "hedge_delay", "latency")
_ENOUGH = 20  # calls in the last minute, to compare a process by
_FAR = 3  # times the others' median, in latency or in calls
_NOISE = 0.005  # seconds
_MORE_FAILURES = 0.1  # of its calls, above the others' median
_BEYOND_CHANCE = 3  # standard errors


def is_own(method: str) -> bool:
    """Whether it is the program's own, unlike health checks and reflection, which every process has."""
    return method.partition("/")[0] not in _EXEMPT_SERVICES


def methods_of(guard: Data) -> Iterator[tuple[str, Data]]:
    """A client lists a method again, as `NAME@pattern`, for targets that have policies of their own."""
    for name, state in guard["methods"].items():
        yield name_of(name) if guard["side"] == "client" else name, state


def title(guard: Data) -> str:
    return f"{guard['side']} guard" + (f" {guard['name']}" if guard["name"] else "")


def rate(summary: Data, calls: int | None = None) -> float:
    """Calls a second. A total has its own, since its processes have counted for different times."""
    every: float = summary.get("per_second") or summary["calls"] / max(1, summary["seconds"])
    return every if calls is None else every * calls / max(1, summary["calls"])


def add(values: Iterable[Any], name: str = "") -> Any:
    """Numbers are added, at any depth. Text that differs is counted, as in "closed 3, open 1"."""
    found = [each for each in values if each is not None]
    if not found:
        return None
    first = found[0]
    if isinstance(first, dict):
        keys = dict.fromkeys(key for each in found for key in each)
        return {key: add((each.get(key) for each in found), key) for key in keys}
    if isinstance(first, bool):
        return any(found)
    if isinstance(first, int | float):
        return max(found) if name in _HIGHEST else sum(found)
    if isinstance(first, list):
        return [item for each in found for item in each]
    counts = Counter(found)
    return first if len(counts) == 1 else ", ".join(f"{text} {count}" for text, count in counts.most_common())


def add_summaries(summaries: list[Data]) -> Data:
    if len(summaries) == 1:
        return summaries[0]
    total: Data = add({key: each[key] for key in each if key not in HISTOGRAMS} for each in summaries)
    buckets = total.get("buckets", {})
    total |= {name: quantiles(buckets.get(name, {})) for name in HISTOGRAMS}
    return total | {"per_second": sum(map(rate, summaries))}


def add_methods(methods: list[Data]) -> Data:
    traffic = [each["traffic"] for each in methods]
    total: Data = add(each | {"traffic": None, "settings": None} for each in methods)
    total["traffic"] = add(each | {"total": None, "recent": None} for each in traffic)
    total["traffic"] |= {
        span: add_summaries([each[span] for each in traffic]) for span in ("total", "recent")
    }
    return total | {"settings": _usual(each.get("settings") for each in methods)}


def _usual(values: Iterable[Any]) -> Any:
    return json.loads(Counter(json.dumps(each) for each in values).most_common(1)[0][0])


def _in_force(guard: Data) -> dict[str, dict[str, str]]:
    return dict(sorted(guard.get("policies", {}).get("in_force", {}).items()))


def _grouped(items: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for key, item in items:
        groups[key].append(item)
    return groups


def _add_rows(rows: list[Data], key: str, weight: str | None) -> list[Data]:
    """Replicas or tenants. A share is of the `weight` of all rows, or else of their shares."""
    whole = sum(row[weight or "share"] for row in rows) or 1
    totals = [add(same) for same in _grouped((row[key], row) for row in rows).values()]
    return [row | {"share": row[weight or "share"] / whole} for row in totals]


def _add_guards(guards: list[Data]) -> Data:
    if len(guards) == 1:
        return guards[0]
    methods = _grouped(pair for guard in guards for pair in guard["methods"].items())
    usual = _usual(map(_in_force, guards))
    compartments = add(guard["compartments"] for guard in guards)
    for state in compartments.values():
        state["limit"] = state["limit"] and min(state["limit"], NO_LIMIT)
        state["tenants"] = _add_rows(state.get("tenants", []), "tenant", None)
    return {
        "side": guards[0]["side"],
        "name": guards[0]["name"],
        "policies": next(guard.get("policies") for guard in guards if _in_force(guard) == usual),
        "methods": {name: add_methods(each) for name, each in methods.items()},
        "compartments": compartments,
        "replicas": _add_rows(add(guard.get("replicas", []) for guard in guards), "address", "attempts"),
        "unknown_keys": sorted(set.intersection(*(set(guard["unknown_keys"]) for guard in guards))),
        "clock_skew": max((guard.get("clock_skew", 0) for guard in guards), key=abs),
    }


def _work(process: Data, guard: Data) -> Iterator[tuple[Any, ...]]:
    """Two services that call the same method do different work."""
    for name, method in guard["methods"].items():
        if is_own(name) and "_OTHER" not in name:
            for caller in method["traffic"]["total"].get("made_for") or [None]:
                service, slash, _ = (caller or "").partition("/")
                yield title(guard), name, None if caller is None else service if slash else process["program"]


def _alike(processes: list[Data]) -> list[list[tuple[Data, Data]]]:
    """Groups the guards, each with its process, that do the same work: same side and name, and a method.

    A guard that has had no calls goes with those of its program that have the same policies, if they are one
    group.
    """
    groups: list[tuple[set[tuple[Any, ...]], list[tuple[Data, Data]]]] = []
    idle = []
    for process in processes:
        for guard in process["guards"]:
            work = set(_work(process, guard))
            if not work:
                idle.append((process, guard))
                continue
            same = [group for group in groups if group[0] & work]
            groups = [group for group in groups if not group[0] & work]
            members = [member for group in same for member in group[1]]
            groups.append((work.union(*(group[0] for group in same)), [*members, (process, guard)]))

    def kind(process: Data, guard: Data) -> tuple[Any, ...]:
        return process.get("program"), title(guard), json.dumps(_in_force(guard))

    unmatched: list[tuple[Data, Data]] = []
    for member in idle:
        same = [group for group in groups if any(kind(*each) == kind(*member) for each in group[1])]
        (same[0][1] if len(same) == 1 else unmatched).append(member)
    found = [members for _, members in groups] + list(_grouped((kind(*m), m) for m in unmatched).values())
    return sorted(found, key=lambda each: (each[0][1]["side"] != "server", title(each[0][1])))


def guards(processes: list[Data]) -> list[Data]:
    """One for each kind of guard, in the form of a process's own, with the `processes` that it stands for."""
    return [
        _add_guards([guard for _, guard in group])
        | {"processes": list(dict.fromkeys(process["address"] for process, _ in group))}
        for group in _alike(processes)
    ]


def differences(processes: list[Data]) -> dict[str, list[str]]:
    """By address, sentences on how a process stands out."""
    found = [(process, text) for process in processes for text in _errors(process)]
    for group in _alike(processes):
        if len({id(process) for process, _ in group}) > 1:
            found += [*_other_policies(group), *_other_traffic(group)]
    return _grouped(dict.fromkeys((process["address"], text) for process, text in found))


def _errors(process: Data) -> Iterator[str]:
    for guard in process["guards"]:
        if error := guard.get("policies", {}).get("error"):
            yield f"The last change of policies was rejected, so the earlier ones are in force: {error}"
    for name, ability in process.get("lost", {}).items():
        yield f"{name} is missing, so {ability}."


def _other_policies(group: list[tuple[Data, Data]]) -> Iterator[tuple[Data, str]]:
    def fields(policies: Data) -> dict[str, str]:
        return {
            spelling.place((key, field)): value
            for key, policy in policies.items()
            for field, value in policy.items()
        }

    usual = fields(_usual(_in_force(guard) for _, guard in group))
    for process, guard in group:
        own = fields(_in_force(guard))
        for place in own | usual:
            if own.get(place) != usual.get(place):
                values = f"{own.get(place, 'not set')} here, and {usual.get(place, 'not set')} elsewhere"
                yield process, f"In its {title(guard)}, {place} is {values}."


def _other_traffic(group: list[tuple[Data, Data]]) -> Iterator[tuple[Data, str]]:
    def recent(guard: Data) -> dict[str, Data]:
        return {name: each["traffic"]["recent"] for name, each in guard["methods"].items() if is_own(name)}

    def failing(summary: Data) -> float:
        return float(1 - summary["statuses"].get("OK", 0) / summary["calls"])

    seen = [recent(guard) for _, guard in group]
    rates = [sum(map(rate, each.values())) for each in seen]
    busy = sum(summary["calls"] for each in seen for summary in each.values()) >= _ENOUGH * len(group)
    for at, (process, guard) in enumerate(group):
        usual = statistics.median(rates[:at] + rates[at + 1 :])
        if busy and not usual / _FAR <= rates[at] <= usual * _FAR:
            yield process, f"Its {title(guard)} has {rates[at]:.1f} calls a second, against {usual:.1f}."
        for name, own in seen[at].items():
            if (breaker := guard["methods"][name].get("breaker")) not in (None, "closed"):
                yield process, f"Its breaker for {name} is {breaker}."
            others = [each[name] for each in seen if each is not seen[at] and name in each]
            others = [each for each in others if each["calls"] >= _ENOUGH]
            if own["calls"] < _ENOUGH or not others:
                continue
            usual, calls = statistics.median(map(failing, others)), sum(each["calls"] for each in others)
            pooled = (failing(own) * own["calls"] + usual * calls) / (own["calls"] + calls)
            chance = _BEYOND_CHANCE * math.sqrt(pooled * (1 - pooled) * (1 / own["calls"] + 1 / calls))
            if failing(own) > usual + max(_MORE_FAILURES, chance):
                yield process, f"{failing(own):.0%} of its calls of {name} fail, against {usual:.0%}."
            for kind, verb in (("latency", "takes"), ("first_message", "gives its first message after")):
                medians = [each[kind]["p50"] for each in others if each.get(kind)]
                if own.get(kind) and medians and not (kind == "latency" and own.get("first_message")):
                    took, usual = own[kind]["p50"], statistics.median(medians)
                    if took > _FAR * usual + _NOISE:
                        yield process, f"{name} {verb} {duration(took)} here, against {duration(usual)}."
