"""A process's status as tables: one for each guard, with a row for each method."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._policies.compartment.limiter import NO_LIMIT
from .text import duration, printable, table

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


def render(report: dict[str, Any]) -> str:
    blocks = ["\n".join(_guard(guard)) for guard in report["guards"]]
    head = (
        f"Process {printable(report['pid'])}. Rates and times are of the last minute, and counts are totals."
    )
    for name, ability in report.get("lost", {}).items():
        head += printable(f" {name} is missing, so {ability}.")
    return "\n\n".join([head, *(blocks or ["It has no guards."])])


def _title(guard: dict[str, Any]) -> str:
    return printable(f"{guard['side']} guard" + (f" {guard['name']}" if guard["name"] else ""))


def _guard(guard: dict[str, Any]) -> Iterator[str]:
    methods = guard["methods"]
    observing = bool(methods) and not any(method["enforce"] for method in methods.values())
    yield _title(guard) + (" (observing)" if observing else "")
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
    if guard["unknown_keys"]:
        yield f"  Policy keys that match no method: {printable(', '.join(guard['unknown_keys']))}"
    if abs(guard.get("clock_skew", 0)) >= 0.05:
        yield f"  The backend's clock differs from this one by {guard['clock_skew']:+.2f}s."


def _row(guard: dict[str, Any], name: str, *, marked: bool) -> dict[str, str]:
    method = guard["methods"][name]
    traffic = method["traffic"]
    total, recent = traffic["total"], traffic["recent"]
    latency, time_left, budget = recent["latency"], recent["time_left"], method.get("retry_budget")
    retries = method.get("retries", 0) or method.get("would_retry", 0)
    return {
        "METHOD": name + (" (observing)" if marked and not method["enforce"] else ""),
        "CALLS": str(total["calls"]),
        "OK": str(total["statuses"].get("OK", 0)),
        "/S": f"{recent['calls'] / max(1, recent['seconds']):.1f}",
        "P50": duration(latency["p50"]) if latency else "",
        "P99": duration(latency["p99"]) if latency else "",
        "TIME LEFT": duration(time_left["p50"]) if time_left else "none" if recent["no_deadline"] else "",
        "RUNNING": str(traffic["running"]) if guard["side"] == "server" else "",
        **_capacity(guard["compartments"], name),
        "RETRIES": str(retries or ""),
        "BUDGET": "" if budget is None else f"{budget:.0f}",
        "BREAKER": method.get("breaker") or "",
        "HEDGES": _by_reason(method.get("hedges") or {}),
        "IDLE": str(method.get("idle_timeouts") or ""),
        "REFUSED": _by_reason(method["refusals"]),
        "WOULD REFUSE": _by_reason(method["would_refuse"]),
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


def _by_reason(counts: dict[str, int]) -> str:
    return ", ".join(
        f"{reason} {counts[reason]}" for reason in sorted(counts, key=lambda each: -counts[each])
    )
