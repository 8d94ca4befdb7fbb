"""A policy file from the traffic that processes have seen. It must harm nothing.

Traffic shows what a method has needed so far, and not what it can bear. So a number that it cannot settle is
offered only as a comment.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from typing import Any, TypeAlias

from .._checks import LONGEST, PolicyError
from .._config import durations, spelling
from .._config.table import _EXEMPT_SERVICES, checked_key
from .._refusals import FOR_LOAD
from .text import counted, duration, printable
from .totals import methods_of

_Methods: TypeAlias = dict[str, list[dict[str, Any]]]  # by name, as each guard that has it reports it

ENOUGH = 200  # calls
LONG_ENOUGH = 600  # seconds with calls. A burst has not met the cold cache or the periodic job
_MOST_UNANSWERED = 0.01  # the share of calls that may have been refused or late, in traffic to learn from
_NO_ANSWER = ("DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "UNAVAILABLE", "CANCELLED")
# A pause of the interpreter or a new connection takes this long, whatever the method usually does.
_LEAST_TIMEOUT = {"server": 1.0, "client": 0.25}


def policy_file(processes: list[dict[str, Any]]) -> str:
    sides: dict[str, _Methods] = {"server": {}, "client": {}}
    for guard in (guard for process in processes for guard in process["guards"]):
        for name, method in methods_of(guard):
            if _can_be_key(name):
                sides[guard["side"]].setdefault(name, []).append(method["traffic"])
    totals = [each["total"] for methods in sides.values() for seen in methods.values() for each in seen]
    span = duration(max((total["seconds"] for total in totals), default=0))
    whose = f"process {processes[0]['pid']}" if len(processes) == 1 else counted(len(processes), "process")
    head = f"Suggested from {span} of traffic in {whose}, so only as good as that was typical."
    if not totals:
        head = f"Too little seen: {whose} {'has' if len(processes) == 1 else 'have'} had no calls."
    blocks = [_comment(f"{head} Try it with `run --observe` before you enforce it.")]
    blocks += ["\n".join(block) for block in (*_server(sides["server"]), *_client(sides["client"]))]
    return "\n\n".join(blocks)


def _can_be_key(name: str) -> bool:
    try:
        return checked_key(name) == name and "_OTHER" not in name and not name.startswith(_EXEMPT_SERVICES)
    except PolicyError:
        return False


def _comment(text: str) -> str:
    return textwrap.fill(printable(text), 100, initial_indent="# ", subsequent_indent="# ")


def _header(side: str, key: str) -> str:
    return f"[{side}.{spelling.value(key)}]"


def _server(methods: _Methods) -> Iterator[list[str]]:
    why = "Needs no number, and limits a method only on evidence of overload."
    yield [_header("server", "*"), _comment(why), "shed = true"] if methods else ["[server]"]
    # A service's key would also cover methods that were not seen, whose handlers may be of any kind.
    for name, seen in sorted(methods.items()):
        block = [_header("server", name), *_bulkhead(seen)]
        if endless := sum(each["total"]["no_deadline"] for each in seen):
            block.append(_comment(f"{endless} of its {_calls(seen)} calls came with no deadline."))
            block += _timeout("server", seen)
        yield block


def _client(methods: _Methods) -> Iterator[list[str]]:
    if not methods:
        yield ["[client]"]
    for name, seen in sorted(methods.items()):
        block = [_header("client", name), *_timeout("client", seen)]
        if (down := _unavailable(seen)) > 0:
            why = f"{down} calls ended UNAVAILABLE. Only if this method is safe to run twice, add:"
            block += [_comment(why), '# retry = { codes = ["UNAVAILABLE"] }']
        yield block


def _calls(seen: list[dict[str, Any]], *statuses: str) -> int:
    counts = [pair for each in seen for pair in each["total"]["statuses"].items()]
    return sum(count for status, count in counts if not statuses or status in statuses)


def _unavailable(seen: list[dict[str, Any]]) -> int:
    """Without the refusals of a server whose `refusal_code` it is, which are retried anyway."""
    events = [events for each in seen for events in each["total"].get("made_for", {}).values()]
    refused = sum(each.get(f"refused {why}", 0) for each in events for why in FOR_LOAD)
    return _calls(seen, "UNAVAILABLE") - max(0, refused - _calls(seen, "RESOURCE_EXHAUSTED"))


def _why_no_value(seen: list[dict[str, Any]], setting: str) -> str | None:
    calls, cut = _calls(seen), _calls(seen, *_NO_ANSWER)
    if any(each["streams"] for each in seen):
        return f"No {setting}: a stream may rightly stay open for any time."
    if calls < ENOUGH:
        return f"Too little seen for a {setting}: {calls} of the {ENOUGH} calls that it takes."
    if cut > _MOST_UNANSWERED * calls or not any(each["total"]["latency"] for each in seen):
        why = f"{cut} of {calls} calls were late, refused, cancelled or unavailable"
        return f"Too little healthy traffic seen for a {setting}: {why}."
    return None


def _timeout(side: str, seen: list[dict[str, Any]]) -> list[str]:
    if lacking := _why_no_value(seen, "timeout"):
        return [_comment(lacking)]
    latencies = [each["total"]["latency"] for each in seen if each["total"]["latency"]]
    slowest, most = (max(each[name] for each in latencies) for name in ("max", "p99"))
    least = _LEAST_TIMEOUT[side]
    wanted = min(max(2 * slowest, least), LONGEST / 2)
    step = 10 ** (math.floor(math.log10(wanted)) - 1)  # rounded up to two digits
    why = (
        f"Of {_calls(seen)} calls, 99% took up to {duration(most)} and the slowest {duration(slowest)}. "
        f"This is twice that, and at least {duration(least)}."
    )
    setting = f"timeout = {spelling.value(durations.spell(math.ceil(round(wanted / step, 6)) * step))}"
    if (active := max(each["active_seconds"] for each in seen)) < LONG_ENOUGH:
        doubt = f"Calls were seen for up to {active}s of the {LONG_ENOUGH}s that it takes to trust it."
    elif slowest > max(2 * most, least / 2):
        doubt = "A few calls take far longer than the rest, so another may take longer still."
    else:
        return [_comment(why), setting]
    return [_comment(why), _comment(doubt), f"# {setting}"]


def _bulkhead(seen: list[dict[str, Any]]) -> list[str]:
    if any(each["on_executor"] for each in seen):
        why = "its threads would take the handler off the server's executor, and change how many run at once"
        return [_comment(f"No bulkhead: {why}.")]
    if lacking := _why_no_value(seen, "bulkhead"):
        return [_comment(lacking)]
    running, burst = (max(each[name] for each in seen) for name in ("most_running", "most_in_a_second"))
    slots = max(4, 2 * running)
    why = (
        f"Of {_calls(seen)} calls, at most {running} ran at once in a process, and its busiest second had "
        f"{burst}. It may bear far more. Only if it holds something scarce, such as a database connection, "
        "add this with that number of slots:"
    )
    return [
        _comment(why),
        f"# bulkhead = {{ max_concurrent = {slots}, max_queue = {max(4 * slots, burst)} }}",
    ]
