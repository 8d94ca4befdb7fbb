"""What an outgoing call takes from its caller, its policy and the code around it: deadline and metadata."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic, time
from typing import Any

from .. import _wire
from .._policies.skew import LISTEN_EVERY, NOTICEABLE, Skew
from .._private.grpcio import NO_DEADLINE
from .._refusals import Refused
from .._scope import EMPTY, Scope
from .attempt import Attempt
from .plan import ClientPlan
from .replicas.pool import Pool
from .replicas.stage import ReplicaStage
from .waiting import Waiting

_READ_HERE = frozenset((_wire.TAG, _wire.ATTEMPT, _wire.DEADLINE, _wire.RANK, _wire.TENANT, _wire.PRIORITY))
_TAG_BYTES = 6
_TAG_BATCH = 128  # made at once, since making one alone costs a call about 1% more
_TAGS: list[str] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_TAGS.clear)


@dataclass(slots=True)
class Method:
    """What an adapter knows of a method before any call."""

    path: str | bytes
    shape: int
    refusing: Callable[[Refused, str], BaseException]
    """Makes the adapter's kind of error from a refusal and the path."""
    spans_below: bool = False
    """The official instrumentation makes a span for each attempt."""
    route: ReplicaStage | None = None
    """On a channel that has replicas to choose from."""
    skew: Skew = field(default_factory=lambda: Skew(monotonic))
    """Its channel's, since a guard's channels may lead to different hosts."""
    target: str | None = None
    """Its channel's, for spans. None for an interceptor, and for a function that gives addresses."""
    pool: Pool | None = None
    """The replicas that `route` chooses from."""
    waiting: Waiting | None = None
    """Its channel's, if that is a sync one."""

    @property
    def name(self) -> str:
        return self.path if isinstance(self.path, str) else self.path.decode(errors="replace")


def earliest_deadline(
    plan: ClientPlan, shape: int, timeout: float | None, scope: Scope, now: float
) -> tuple[float | None, str]:
    """Returns it, and who set it. A sync server's time left for no deadline would fail the call at once."""
    at, source = None if timeout is None or timeout > NO_DEADLINE else now + timeout, "call"
    cap = plan.stream_timeout if shape else plan.timeout
    if cap is not None and (at is None or now + cap < at):
        at, source = now + cap, "policy"
    if scope.at is not None and (at is None or scope.at - plan.margin < at):
        return scope.at - plan.margin, "inherited"
    return at, source


def own_metadata(plan: ClientPlan, given: Any, scope: Scope, at: float | None) -> tuple[Any, int]:
    """Returns it and the priority. A handler may pass on all it got, including what described that call."""
    if scope.priority is None and plan.priority is None and type(given) is tuple:
        for key, _ in given:
            if type(key) is not str or key in _READ_HERE:
                break
        else:
            return given, _wire.NORMAL
    stale = [_wire.TAG, _wire.ATTEMPT] if plan.enforce else [_wire.TAG]
    if (at is not None or scope is not EMPTY) and plan.enforce:
        stale.append(_wire.DEADLINE)
    stale += _wire.RANK, _wire.TENANT
    pairs = [(key, value) for key, value in given if key not in stale]
    priority = scope.priority
    if priority is _wire.UNTRUSTED or (priority is None and _wire.value_of(pairs, _wire.PRIORITY) is None):
        priority = priority if plan.priority is None else plan.priority
    if priority is not None:
        pairs = [pair for pair in pairs if pair[0] != _wire.PRIORITY]
        pairs.append((_wire.PRIORITY, _wire.PRIORITIES[priority]))
    rank = _wire.parse_priority(_wire.value_of(pairs, _wire.PRIORITY))
    return tuple(pairs), _wire.NORMAL if rank is None else rank


def add_tag(attempt: Attempt, timeout: str = "") -> None:
    """Names an attempt that has no absolute deadline to be known by, for a refusal to quote."""
    try:
        tag = _TAGS.pop()
    except IndexError:
        tag, *spare = os.urandom(_TAG_BYTES * _TAG_BATCH).hex(" ", _TAG_BYTES).split()
        _TAGS.extend(spare)
    attempt.metadata += ((_wire.TAG, tag + timeout),)


def add_deadline(attempt: Attempt, skew: Skew, remaining: float, now: float) -> None:
    """Adds the absolute deadline if the clocks have been compared, and else asks for the server's time."""
    if attempt.replica is not None:
        skew = _skew_of(attempt, skew)
    attempt.timeout, attempt.skew, attempt.sent_wall = remaining, skew, time()
    if compared := skew.compared:
        attempt.shift = skew.shift
        attempt.metadata += (
            (_wire.DEADLINE, str(int((attempt.sent_wall + remaining + attempt.shift) * 1e6))),
        )
    if skew.rough or not compared:
        add_tag(attempt, f" {int(remaining * 1e6)}")
    if abs(skew.shift) > NOTICEABLE or now >= skew.listen_at:
        skew.listen_at, attempt.wants_trailers = now + LISTEN_EVERY, True


def add_tenant(attempt: Attempt, skew: Skew, digest: str, now: float) -> None:
    """Only for a backend that has told its time, as guards alone do. Any other is asked for that."""
    if attempt.skew is None:  # it has no deadline
        attempt.skew, attempt.sent_wall = _skew_of(attempt, skew), time()
        add_tag(attempt, "" if attempt.skew.compared else " -")
        if not attempt.skew.compared and now >= attempt.skew.listen_at:
            attempt.skew.listen_at, attempt.wants_trailers = now + LISTEN_EVERY, True
    if attempt.skew.compared:
        attempt.metadata += ((_wire.TENANT, digest),)


def _skew_of(attempt: Attempt, channels: Skew) -> Skew:
    if (replica := attempt.replica) is None:
        return channels
    replica.skew = replica.skew or Skew(monotonic)
    return replica.skew


def as_hedge(metadata: Any) -> Any:
    """At the lowest priority, so that a server under load refuses hedges before calls."""
    rest = (pair for pair in metadata if pair[0] != _wire.PRIORITY)
    return (*rest, (_wire.PRIORITY, _wire.PRIORITIES[-1]))


def with_idempotency_key(metadata: Any) -> Any:
    if any(key == _wire.IDEMPOTENCY_KEY for key, _ in metadata):
        return metadata
    return (*metadata, (_wire.IDEMPOTENCY_KEY, str(uuid.uuid4())))
