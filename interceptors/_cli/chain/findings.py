"""Says in words where the hops of a chain are inconsistent. Each finding is made where its cause is."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ... import _wire
from ..._client.counting import NO_HANDLER
from ..._config.table import name_of
from ..text import counted, duration, listed, sentences
from .graph import ENOUGH, Graph, Hop, service_of

_NEARLY = 0.9  # of a timeout: buckets, margins and a fallback's reserve blur it this much
_ALMOST_ALL = 0.9  # of the calls that were sent
_FOR_TIME = (_wire.EXPIRED, _wire.CANNOT_FINISH)
_OUTAGES = {"UNAVAILABLE", "DEADLINE_EXCEEDED"}  # after which a guarded server answers "do not retry"


class Finding(NamedTuple):
    kind: str
    text: str
    advice: str
    hops: list[Hop]


def find(graph: Graph) -> list[Finding]:
    """The most harmful first."""
    rules = _never_met, _lost_deadlines, _missing_deadlines, _multiplying, _untrusted, _never_reached
    found: dict[str, Finding] = {}
    for each in (finding for rule in rules for finding in rule(graph)):
        shown = each._replace(text=sentences(each.text), advice=sentences(each.advice), hops=[])
        found.setdefault(each.text, shown).hops.extend(each.hops)
    return list(found.values())


def _lost_deadlines(graph: Graph) -> Iterator[Finding]:
    for hop in graph.calls:
        if lost := hop.events["lost"]:
            callers = listed(name for name, events in hop.made_for.items() if events["lost"])
            text = f"{callers} has a deadline, but made {counted(lost, 'call')} to {hop.method} without it."
            advice = (
                "For work on other threads, use deadline.bind or run --executor-deadlines. "
                "If it may outlive the call, use deadline.detached with a timeout."
            )
            if not hop.settings["inherit"]:
                advice = "Its client policy has inherit = false. Remove that."
            yield Finding("A deadline is lost", text, advice, [hop])
        # A call at start-up, or a poll that goes on while no handler runs, had no deadline to lose.
        outside = hop.made_for.get(NO_HANDLER, Counter())
        stray, least = outside["stray"], max(ENOUGH, _ALMOST_ALL * outside["no_deadline"])
        if stray >= least and hop.serves_deadlines and not hop.streams:
            text = (
                f"{hop.source} is given deadlines, but made {counted(stray, 'call')} to {hop.method} with "
                "none, outside any handler."
            )
            advice = "If a handler gives them to a thread, use deadline.bind. If not, give them a timeout."
            yield Finding("A deadline is lost", text, advice, [hop])


def _missing_deadlines(graph: Graph) -> Iterator[Finding]:
    """Calls that arrive with none, though no guard that was asked sent them so."""
    timed = {hop.service for hop in graph.hops if hop.source is None and hop.seen["time_left"]}
    for hop in graph.hops:
        if hop.source is not None or hop.streams or (endless := hop.seen["no_deadline"]) < ENOUGH:
            continue
        callers = graph.callers(hop.method)
        if any(each.state["traffic"]["total"]["no_deadline"] for each in callers):
            continue
        if callers or timed - graph.from_here(hop.service):
            text = f"{hop.method} got {counted(endless, 'call')} with no deadline, unlike other services."
            advice = "Look for a caller with no guard or a proxy that drops it, or set a server timeout."
            if observers := [each.service for each in callers if not each.state["enforce"]]:
                advice = f"The guard of {listed(observers)} only observes. Enforce it to pass deadlines on."
            yield Finding("A deadline is lost", text, advice, [hop])


def _timeouts(hop: Hop) -> Iterator[tuple[str, float, str]]:
    """The field, the seconds and the key of each one that applies to the hop's calls."""
    for field, setting in hop.settings.get("timeouts", {}).items():
        for_streams = field != "attempt_timeout" and name_of(setting["key"]) == hop.method
        if for_streams if hop.streams else field != "first_message_timeout":
            yield field, float(setting["seconds"]), setting["key"]


def _ran(hop: Hop) -> int:
    """Its calls, but for those that were refused for another reason than time."""
    if hop.source is None:
        # A refusal may have any `refusal_code`. A handler's own RESOURCE_EXHAUSTED is one too.
        refused = Counter[str](hop.seen.get("not_run", {}))
        refused["RESOURCE_EXHAUSTED"] = hop.seen["statuses"].get("RESOURCE_EXHAUSTED", 0)
        return hop.calls - (refused.total() - refused["DEADLINE_EXCEEDED"])
    return hop.calls - sum(count for why, count in hop.refusals.items() if why not in _FOR_TIME)


def _late(hop: Hop) -> int:
    """How many calls ran out of time, if almost all that ran did."""
    late = hop.seen["statuses"].get("DEADLINE_EXCEEDED", 0) if hop.source is None else hop.events["late"]
    if not hop.state["enforce"]:  # nothing cuts them short
        late = max(late, min(_ran(hop), hop.overran))
    return late if late >= max(ENOUGH, _ALMOST_ALL * _ran(hop)) else 0


def _cutting(hop: Hop) -> tuple[str, float] | None:
    """The hop's own timeout that its calls run into, if there is one."""
    left, took = hop.time("time_left", "p50"), hop.time("latency", "p99") or 0
    for field, seconds, _ in sorted(_timeouts(hop), key=lambda each: each[1]):
        if (left is None or left >= _NEARLY * seconds) and took >= seconds / 2:
            return field, seconds
    return None


def _may_be_a_watch(hop: Hop) -> bool:
    """A stream may be meant to stay open until its deadline."""
    cut = _cutting(hop)
    return cut is None or cut[0] != "first_message_timeout" or bool(hop.seen["first_message"])


def _never_met(graph: Graph) -> Iterator[Finding]:
    late = [hop for hop in graph.hops if _late(hop) and not (hop.streams and _may_be_a_watch(hop))]
    below = {hop: graph.below(hop) for hop in late}
    cutting = {hop: cut for hop in late if (cut := _cutting(hop))}
    for hop in late:
        if hop in cutting:
            limit = f"its {'server' if hop.source is None else 'client'} policy's {cutting[hop][0]}"
            limit += f" of {duration(cutting[hop][1])}"
        else:  # the deadline came from above: it is told once, at the deepest call that misses it
            deeper = [each for each in late if each in below[hop] and hop not in below[each]]
            explained = any(hop in below[each] or each in below[hop] for each in cutting)
            told_by_caller = hop.source is None and any(each in late for each in graph.callers(hop.method))
            if explained or told_by_caller or any(each.source for each in deeper):
                continue
            limit = f"the {duration(max(0, hop.time('time_left', 'p50') or 0))} that they were given"
        whose = f"calls of {hop.method}" if hop.source is None else f"calls from {hop.source} to {hop.method}"
        verb = "ran" if hop.state["enforce"] else "would run"
        text = f"{_late(hop):,} of {_ran(hop):,} {whose} {verb} out of time, under {limit}."
        # A server whose handler is cancelled at the deadline does not know how long it needs.
        needs = max((each.time("latency", "p50") or 0 for each in graph.servers(hop.method)), default=0)
        allowed = cutting[hop][1] if hop in cutting else hop.time("time_left", "p50") or 0
        if needs * _NEARLY > allowed:
            text += f" The method takes {duration(needs)}."
        yield Finding("A timeout is never met", text, "Allow more time, or find why it is slow.", [hop])


def _never_reached(graph: Graph) -> Iterator[Finding]:
    """One timeout may cover many methods, and is of use if any of them can reach it."""
    covered: dict[tuple[str, bool, str, float, str], list[Hop]] = defaultdict(list)
    for hop in graph.hops:
        for field, seconds, key in _timeouts(hop):
            covered[hop.service, hop.source is None, field, seconds, key].append(hop)
    # Services that share a base file share its mistakes, which are told once.
    unreached: dict[tuple[bool, str, float, str], list[Hop]] = defaultdict(list)
    for (_, is_server, field, seconds, key), hops in covered.items():
        if sum(hop.calls for hop in hops) >= ENOUGH and all(_bounded(graph, hop, seconds) for hop in hops):
            unreached[is_server, field, seconds, key] += hops
    for (is_server, field, seconds, key), hops in unreached.items():
        most = max(hop.time("time_left", "max") or 0 for hop in hops)
        services = {hop.service for hop in hops}
        whose = f"{listed(services)} {'has' if len(services) == 1 else 'have'}"
        text = (
            f"{whose} {field} = {duration(seconds)} under the {'server' if is_server else 'client'} key "
            f'"{key}", but calls of {listed(hop.method for hop in hops)} had at most {duration(most)} left.'
        )
        advice = "A deadline from above or from the code always comes first. Lower this, or raise that."
        yield Finding("A timeout is never reached", text, advice, hops)


def _bounded(graph: Graph, hop: Hop, seconds: float) -> bool:
    """Whether the chain gives every call less than this. At its entry, a timeout guards against anyone."""
    inside = bool(graph.callers(hop.method)) if hop.source is None else all("/" in c for c in hop.made_for)
    most = hop.time("time_left", "max")
    return inside and not hop.seen["no_deadline"] and most is not None and most < _NEARLY * seconds


def _multiplying(graph: Graph) -> Iterator[Finding]:
    for inner in graph.calls:
        each_has = inner.settings["max_attempts"]
        for caller, events in inner.made_for.items():
            if events["repeated"] and events["retries"]:
                text = (
                    f"{caller} calls {inner.method} again after its guard has retried and failed, so each of "
                    f"its own tries makes up to {each_has} attempts."
                )
                advice = "Remove the retry loop in the handler or its SDK, or set retry = false."
                yield Finding("Attempts multiply", text, advice, [inner])
            elif events["repeated"] and (deeper := _retried_in_vain(graph, inner)):
                text = (
                    f"{caller} calls {inner.method} again when it fails, though "
                    f"{listed(each.service for each in deeper)} has already retried "
                    f"{listed(each.method for each in deeper)}."
                )
                advice = "Remove the retry loop in the handler or its SDK."
                yield Finding("Attempts multiply", text, advice, [inner, *deeper])
            for outer in graph.callers(caller):
                if cause := _why_both_retry(graph, outer, inner):
                    times = max(2, outer.settings["max_attempts"])
                    text = (
                        f"{outer.source} tries {caller} up to {times} times, and each of those tries "
                        f"{inner.method} up to {each_has} times: {times * each_has} attempts for one call. "
                        f"{cause}"
                    )
                    advice = "Retry at one hop only: the one nearest to the failure."
                    yield Finding("Attempts multiply", text, advice, [outer, inner])


def _retried_in_vain(graph: Graph, hop: Hop) -> list[Hop]:
    """The calls below this one that were retried for its sake, and failed all the same."""
    below = graph.below(hop)
    handlers = {hop.method, *(each.method for each in below)}
    return [
        each
        for each in graph.calls
        if each in below
        and any(
            name in handlers and seen["retries"] and seen["failed"] for name, seen in each.made_for.items()
        )
    ]


def _why_both_retry(graph: Graph, outer: Hop, inner: Hop) -> str | None:
    """Retries at two hops are no fault in themselves, as the hop between them says "do not retry"."""
    if not all(hop.settings["max_attempts"] > 1 and hop.state["enforce"] for hop in (outer, inner)):
        return None
    shared = set(outer.settings["retry_codes"]) & set(inner.settings["retry_codes"])
    if answers := shared - _OUTAGES:
        return f'Both retry {listed(answers)}, which is an answer, and so is not marked "do not retry".'
    middle, events = service_of(outer.method), inner.made_for[outer.method]
    cannot_say = 'so it cannot answer "do not retry" once its own attempts have failed.'
    if shared and not all(each.state["enforce"] for each in graph.servers(outer.method)):
        return f"The server guard of {middle} only observes, {cannot_say}"
    if shared and not inner.settings["inherit"]:
        return f"{middle} has inherit = false, {cannot_say}"
    if not (outer.events["retries"] and events["retries"]):
        return None
    if events["unmarked"]:
        return f'{middle} failed without answering "do not retry".'
    if events["late"] and "attempt_timeout" in outer.settings["timeouts"]:
        return f"The first one's attempt_timeout ends its attempts while {middle} is still retrying."
    return None


def _untrusted(graph: Graph) -> Iterator[Finding]:
    """Only between services that were asked: at the chain's entry, ignoring a claim is right."""
    for hop in graph.calls:
        settings = [each.settings for each in graph.servers(hop.method) if each.settings]
        deaf = any(not each["trust_priority"] and each["priority"] is None for each in settings)
        if deaf and (raised := hop.events["raised"]):
            text = (
                f"{hop.source} sent {counted(raised, 'call')} to {hop.method} with a raised priority, which "
                f"{service_of(hop.method)} neither heeds nor passes on."
            )
            advice = "If only your own services can reach it, set trust_priority = true in its server policy."
            yield Finding("A priority is not trusted", text, advice, [hop])
