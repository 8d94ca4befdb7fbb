"""The status of processes as text: a table for each kind of guard, and then what stands out."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from .._policies.compartment.limiter import NO_LIMIT
from . import totals
from .chain import findings
from .chain.graph import Graph
from .text import by_count, counted, duration, listed, printable, sentences, table

_TEXT_COLUMNS = (
    "METHOD",
    "BREAKER",
    "REFUSED",
    "WOULD REFUSE",
    "HEDGES",
    "REPLICA",
    "STATE",
    "SERVICE",
    "TENANT",
)


def render(processes: list[totals.Data]) -> str:
    alone = len(processes) == 1
    guards = processes[0]["guards"] if alone else totals.guards(processes)
    head = f"Process {printable(processes[0]['pid'])}" if alone else f"{len(processes):,} processes"
    blocks = [f"{head}. Rates and times are of the last minute, and counts are totals."]
    if alone and (workers := len(processes[0].get("workers", ()))) > 1:
        blocks[0] += f"\nIts launch has {workers} processes, and --workers asks them all."
    blocks += ["\n".join(_guard(guard)) for guard in guards] or [
        f"{'It has' if alone else 'They have'} no guards."
    ]
    for address, texts in totals.differences(processes).items():
        lines = [sentences(text) for text in texts]
        blocks.append("\n".join(lines) if alone else "\n  ".join([f"{printable(address)} differs", *lines]))
    blocks += [f"{each.kind}\n  {each.text}\n  {each.advice}" for each in findings.find(Graph(processes))]
    return "\n\n".join(blocks)


def _guard(guard: dict[str, Any]) -> Iterator[str]:
    methods, addresses = guard["methods"], guard.get("processes")
    observing = bool(methods) and not any(method["enforce"] for method in methods.values())
    where = f", in {counted(len(addresses), 'process')}: {listed(addresses)}" if addresses else ""
    yield printable(totals.title(guard) + (" (observing)" if observing else "") + where)
    rows = [_row(guard, name, marked=not observing) for name in sorted(methods)]
    for line in table(rows, _TEXT_COLUMNS) if rows else ["No calls yet."]:
        yield f"  {line}"
    replicas = [_replica(each) for each in guard.get("replicas", ())]
    tenants = [
        _tenant(name, each)
        for name, state in guard["compartments"].items()
        for each in state.get("tenants", ())
    ]
    for rows in filter(None, (replicas, tenants)):
        yield from (f"    {line}" for line in table(rows, _TEXT_COLUMNS))
    if (policies := guard.get("policies")) and policies["files"]:
        loaded = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(policies["loaded_at"]))
        yield f"  Policies from {printable(', '.join(policies['files']))}, as of {loaded}."
    if guard["unknown_keys"]:
        yield f"  Policy keys that match no method: {printable(', '.join(guard['unknown_keys']))}"
    if abs(guard.get("clock_skew", 0)) >= 0.05:
        yield f"  The backend's clock differs from this one by {guard['clock_skew']:+.2f}s."


def _row(guard: dict[str, Any], name: str, *, marked: bool) -> dict[str, str]:
    method = guard["methods"][name]
    traffic = method["traffic"]
    total, recent = traffic["total"], traffic["recent"]
    latency, time_left, budget = recent["latency"], recent["time_left"], method.get("retry_budget")
    first = recent.get("first_message")
    retries = method.get("retries", 0) or method.get("would_retry", 0)
    return {
        "METHOD": name + (" (observing)" if marked and not method["enforce"] else ""),
        "CALLS": str(total["calls"]),
        "OK": str(total["statuses"].get("OK", 0)),
        "/S": f"{totals.rate(recent):.1f}",
        "P50": duration(latency["p50"]) if latency else "",
        "P99": duration(latency["p99"]) if latency else "",
        "FIRST P50": duration(first["p50"]) if first else "",
        "FIRST P99": duration(first["p99"]) if first else "",
        "TIME LEFT": duration(time_left["p50"]) if time_left else "none" if recent["no_deadline"] else "",
        "RUNNING": str(traffic["running"]) if guard["side"] == "server" else "",
        **_capacity(guard["compartments"], name),
        "RETRIES": str(retries or ""),
        "BUDGET": "" if budget is None else f"{budget:.0f}",
        "BREAKER": method.get("breaker") or "",
        "HEDGES": by_count(method.get("hedges") or {}),
        "IDLE": str(method.get("idle_timeouts") or ""),
        "REFUSED": by_count(method["refusals"]),
        "WOULD REFUSE": by_count(method["would_refuse"]),
    }


def _replica(replica: dict[str, Any]) -> dict[str, str]:
    return {
        "REPLICA": replica["address"],
        "STATE": replica["state"],
        "SHARE": f"{replica['share']:.0%}",
        "LATENCY": "" if replica["latency"] is None else duration(replica["latency"]),
        "IN FLIGHT": str(replica["in_flight"]),
        "ATTEMPTS": str(replica["attempts"]),
        "FAILURES": str(replica["failures"]),
    }


def _tenant(compartment: str, tenant: dict[str, Any]) -> dict[str, str]:
    return {
        "SERVICE": compartment,
        "TENANT": tenant["tenant"] or "(none)",
        "SHARE OF TIME": f"{tenant['share']:.0%}",
        "WAITING": str(tenant["waiting"]),
        "REFUSALS": str(tenant["refused"]),
    }


def _capacity(compartments: dict[str, Any], method: str) -> dict[str, str]:
    found = compartments.get(method) or compartments.get(method.partition("/")[0])
    if found is None:
        return dict.fromkeys(("SLOTS", "QUEUE", "LIMIT"), "")
    limit = found.get("method_limits", {}).get(method, found["limit"])
    return {
        "SLOTS": str(found["in_use"]),
        "QUEUE": str(found["waiting"]),
        "LIMIT": "none" if limit is None or limit >= NO_LIMIT else str(limit),
    }
