"""Settings that are each valid, but cannot work together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

from .. import _checks as checks
from .._policies import retry as retries
from .._policies.breaker.settings import MIN_CALLS, WINDOW, opening_rate
from .._policies.throttle import Throttle
from . import protos
from .durations import spell
from .spelling import Place
from .table import EVERYTHING, Resolved, Table, name_of

# The fields involved, and what is wrong with them.
_Doubts: TypeAlias = Iterator[tuple[tuple[str, ...], str]]

_NEVER_HEAL = {"INVALID_ARGUMENT", "ALREADY_EXISTS", "PERMISSION_DENIED", "OUT_OF_RANGE", "UNIMPLEMENTED"}


def conflicts(side: str, table: Table) -> Iterator[tuple[Place, str]]:
    """Each conflict is reported once, at the key that sets one of the fields involved."""
    for key in table.policies:
        name, _, pattern = key.partition("@")
        resolved = table.resolve(name, pattern)  # a pattern matches itself
        for rule in (_retry, _hedge, _breaker, _throttle, _limits):
            for fields, text in rule(resolved.values):
                if own := [field for field in fields if resolved.keys.get(field) == key]:
                    yield (side, key, own[0]), text
        hedges = resolved.keys.get("hedge") == key and resolved.values["hedge"]
        if hedges and (why := _never_hedged(name, resolved)):
            yield (side, key, "hedge"), f"no hedge will be sent: {why}"
        if resolved.keys.get("first_message_timeout") == key and (why := first_message_untimed(resolved)):
            yield (side, key, "first_message_timeout"), f"has no effect: {why}"


def unknown_keys(side: str, table: Table) -> Iterator[tuple[Place, str]]:
    known = protos.imported_names()
    for key in table.policies:
        if (name := name_of(key)) != EVERYTHING and not protos.is_imported(name):
            close = checks.nearest(name, known)
            fix = f'. Did you mean "{close}"?' if close else ""
            yield (side, key), f"matches no service or method of the imported protos{fix}"


def first_message_untimed(resolved: Resolved) -> str | None:
    """Why a `first_message_timeout` that is set would never end a stream."""
    seconds, timeout = resolved.values["first_message_timeout"], resolved.values["timeout"]
    if seconds is None:
        return None
    if "/" not in resolved.method or not resolved.own("first_message_timeout"):
        return 'it counts only under a method\'s own key, "pkg.Service/Method"'
    if (method := protos.find_method(resolved.method)) and not method.server_streaming:
        return "the method has no response stream, so give it a timeout"
    if resolved.own("timeout") and timeout is not None and seconds >= timeout:
        return f"{spell(seconds)} is not under the timeout ({spell(timeout)})"
    return None


def _retry(values: dict[str, Any]) -> _Doubts:
    retry, timeout = values.get("retry"), values["timeout"]
    if retry is None:
        return
    if retry.max_attempts == 1 and retry.codes:
        yield ("retry",), "max_attempts counts the first attempt, so with 1 the codes are never retried"
    if hopeless := sorted(_NEVER_HEAL.intersection(retry.codes or ())):
        yield ("retry",), f"a call that failed with {' or '.join(hopeless)} will fail in the same way again"
    if retry.budget is not None and not retry.budget.ratio and not retry.budget.min_per_second:
        yield ("retry",), f"the budget never refills, so retries stop for good after {retry.budget.burst}"
    if retry.budget is not None and (ratio := retry.budget.ratio) >= max(2, retry.max_attempts):
        text = f"a budget ratio of {ratio:g} is {ratio:g} retries for each call, so it never runs out"
        yield ("retry",), f"{text}. For {ratio:g}%, write {ratio / 100:g}"
    if timeout is None:
        return
    both, limit = ("retry", "timeout"), f"the timeout ({spell(timeout)})"
    if retry.attempt_timeout is not None and retry.attempt_timeout >= timeout:
        yield both, f"attempt_timeout ({spell(retry.attempt_timeout)}) is not under {limit}, so has no effect"
    waited = 0.0
    for attempts in range(1, retry.max_attempts):
        waited += retries.delay(retry, attempts, None, lambda: 0.0)  # the shortest that jitter allows
        if waited < timeout:
            continue
        if attempts == 1:
            backoff = spell(retry.initial_backoff)
            yield both, f"initial_backoff ({backoff}) is longer than {limit}, so no retry fits"
        else:
            yield (
                both,
                f"with their backoffs, only {attempts} of {retry.max_attempts} attempts fit in {limit}",
            )
        break


def _cuts_before(seconds: float | None, values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The fields that end an attempt before it has run this long, each with the words for that."""
    attempt = values["retry"] and values["retry"].attempt_timeout
    for field, name, cut in (
        ("timeout", "the timeout", values["timeout"]),
        ("retry", "attempt_timeout", attempt),
    ):
        if seconds is not None and cut is not None and seconds >= cut:
            yield field, f"({spell(seconds)}) is not under {name} ({spell(cut)})"


def _hedge(values: dict[str, Any]) -> _Doubts:
    policy, bulkhead = values.get("hedge"), values["bulkhead"]
    if policy is None:
        return
    for field, cut in _cuts_before(policy.delay, values):
        yield ("hedge", field), f"no hedge will be sent: its delay {cut}"
    if bulkhead is not None and bulkhead.max_concurrent == 1:
        yield ("hedge", "bulkhead"), "no hedge will be sent: it needs a second slot of the bulkhead"


def _never_hedged(key: str, resolved: Resolved) -> str | None:
    """What a proto declares counts only once it is imported."""
    if "/" not in key:
        methods = service.methods if (service := protos.find_service(key)) else ()
        unary = [f"{key}/{each.name}" for each in methods if protos.is_unary(each)]
        if methods and not any(map(protos.has_no_side_effects, unary)):
            return "a service's key hedges only unary methods that are NO_SIDE_EFFECTS, and it has none"
        return None
    if (method := protos.find_method(key)) and not protos.is_unary(method):
        return "streams are not hedged"
    if resolved.may_hedge():
        return None
    unless = "" if method else ", unless its proto says so (check with --import)"
    needs = "a retry with UNAVAILABLE in its codes, and max_attempts of 2 or more"
    return f"nothing says that it is safe to run twice at once{unless}. If it is, give it {needs}"


def _breaker(values: dict[str, Any]) -> _Doubts:
    breaker, limit = values.get("breaker"), values["rate_limit"]
    if breaker is None:
        return
    if breaker.codes == frozenset() and breaker.slow_call is None:
        yield ("breaker",), "with no codes and no slow_call, nothing counts as a failure"
    for field, cut in _cuts_before(breaker.slow_call, values):
        yield ("breaker", field), f"slow_call {cut}, so no call counts as slow"
    if limit is not None and opening_rate(breaker) and breaker.consecutive_failures is None:
        most = int(limit.burst + limit.per_second * (breaker.window or WINDOW))
        if most < (least := breaker.min_calls or MIN_CALLS):
            text = f"the rate limit allows {most} calls in the window, under min_calls ({least})"
            yield ("breaker", "rate_limit"), f"{text}, so the breaker never opens"


def _throttle(values: dict[str, Any]) -> _Doubts:
    if (throttle := values.get("throttle")) and throttle.ratio is None and throttle != Throttle():
        yield ("throttle",), "window and min_calls apply only with a ratio"


def _limits(values: dict[str, Any]) -> _Doubts:
    bulkhead, shed, timeout = values["bulkhead"], values.get("shed"), values["timeout"]
    if bulkhead is None:
        return
    if bulkhead.max_wait is not None and not bulkhead.max_queue:
        yield ("bulkhead",), "with max_queue = 0 no call waits, so max_wait has no effect"
    elif bulkhead.max_wait is not None and timeout is not None and bulkhead.max_wait >= timeout:
        text = f"max_wait ({spell(bulkhead.max_wait)}) is not under the timeout ({spell(timeout)})"
        yield ("bulkhead", "timeout"), f"{text}, so has no effect"
    if shed is not None and shed.min_limit > bulkhead.max_concurrent:
        text = f"min_limit ({shed.min_limit}) is over max_concurrent ({bulkhead.max_concurrent})"
        yield ("shed", "bulkhead"), f"{text}, so the limit never adapts"
