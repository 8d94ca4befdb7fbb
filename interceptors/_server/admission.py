"""The contract of a server's policies, and the one place that takes a call through them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import monotonic, time
from typing import Any, Self

import grpc

from .. import _wire
from .._config.table import Resolved, Table
from .._plans.plans import Plan, States
from .._policies.compartment.threads import Threads
from .._policies.shed.ticket import ShedTicket
from .._refusals import Refused
from .._request import Habits, Request, Tenant
from .._scope import CURRENT
from .._wire import DEADLINE, NORMAL, PRIORITY, RANK, TENANT, UNTRUSTED
from .intake import Intake
from .pause import Pause


class Stage:
    """A server policy's part in each call. One object serves all calls of a method, on any thread.

    No method may block. A stage that wants to hear more of a call puts a permit, which may be any object, in
    `call.permits[self]`. Each permit is settled exactly once, and nothing is heard after that.
    """

    always_waits = False
    """Its waits are short and end in its verdict, so a call with `enforce=False` makes them too."""

    @classmethod
    def prepare(cls, table: Table, states: States) -> None:
        """Raises `PolicyError`, before any call, for settings that cannot work in this process."""

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        """The stage for a method, or None if the policy is off. State from `states` outlives an update."""
        raise NotImplementedError

    def precheck(self, metadata: _wire.Pairs, rank: int) -> Refused | None:
        """What `admit` would say, if that is sure to be a refusal. It saves work, and must take nothing."""
        return None

    def admit(self, call: Admission, now: float) -> Refused | float | None:
        """None lets the call go on. A number makes it wait that many seconds, or until `call.wake`.

        A wait may end early, and the stage is then asked again. With `enforce=False` the call does not wait,
        and the stage is asked again when the handler has ended.
        """
        raise NotImplementedError

    def got_request(self, call: Admission, permit: Any) -> None:
        """The request of a call that was admitted `unread` has come."""

    def starting(self, call: Admission, permit: Any, now: float) -> Refused | None:
        """The last word before the handler."""
        return None

    def answered(self, call: Admission, permit: Any, *, late: bool, cut: bool) -> None:
        """The handler has given its first answer, good or bad, or has been `cut` off by its deadline."""

    def settle(self, call: Admission, permit: Any) -> None:
        """The handler has ended, or will not run."""


class StagedPlan(Plan):
    stages: tuple[Stage, ...]
    trust_priority: bool
    tenant_key: str | None
    show_tenant_names: bool
    refusal_codes: Mapping[str, grpc.StatusCode]  # by reason
    habits: Habits

    def rank_of(self, claim: object) -> int:
        """The priority of a call that asks for `claim`. Any caller may lower its own."""
        if self.priority is not None:
            return self.priority
        rank = _wire.parse_priority(claim)
        return UNTRUSTED if rank is None or (rank <= NORMAL and not self.trust_priority) else rank


def precheck(plan: StagedPlan, metadata: _wire.Pairs) -> Refused | None:
    """Refuses a call at first sight, and counts that. None leaves the call to `Admission`.

    Under a large overload nearly every call is refused, and what that costs decides the goodput. So such a
    call gets no object of its own. One that needs a report takes the ordinary way, to the same answer.
    """
    if not plan.enforce or plan.telemetry.on or CURRENT.get().tenant is not None:
        return None
    rank = plan.priority
    for key, value in metadata:
        if key == PRIORITY and rank is None:
            rank = plan.rank_of(value)
        elif key == DEADLINE and (_wire.parse_time(value) or 0) <= time():
            return None  # it is to hear that it expired, and the server's time
        elif key == plan.tenant_key or (plan.trust_priority and key in (RANK, TENANT)):
            return None  # it may well have a place where others had none
    for stage in plan.stages:
        if (refused := stage.precheck(metadata, NORMAL if rank is None else rank)) is not None:
            if plan.reports(refused):
                return None
            plan.count(refused, None)
            if plan.traffic is not None:
                plan.traffic.turned_away(plan.refusal_codes[refused.reason].name)
            return refused
    return None


class Admission(Request):
    """A call as its stages see it. It owns their permits. Defaults on the class save setting them."""

    plan: StagedPlan
    intake: Intake
    metadata: _wire.Pairs
    streams: bool
    rank = NORMAL  # its priority here
    tenant: Tenant | None = None
    at: float | None = None  # the deadline, on the monotonic clock
    first_by: float | None = None  # when a response stream's first message is due, under the policy
    responds_once = True
    refused: Refused | None = None
    permits: dict[Stage, Any]

    # From the adapter
    peer: Callable[[], str] | None = None  # to be asked only in `admit`
    on_wake: Callable[[], object] | None = None  # ends its wait
    unread = False  # it is admitted before its request has come
    threads: Threads | None = None  # of the executor that is to run it, if that is the program's
    later: Callable[[float, Callable[[], object]], object] | None = (
        None  # a timer, if it reads with no thread
    )
    interpreter_seconds = 0.0  # for which the handler has held the interpreter or the event loop
    cpu_clock: Callable[[], float] | None = None  # if set, its reading is to be added to those

    refused_below = False  # it made several calls, and failed as one was refused for overload

    completed = ran_out = False  # a stream ended well; or at its deadline

    # For the adapter
    progress: ShedTicket | None = None  # to tell of a response stream's messages
    pause: Pause | None = None  # to sit out after `release`

    _passed = 0  # stages
    _unanswered: tuple[Stage, ...] = ()  # those for which an observed call did not wait

    @property
    def habits(self) -> Habits:  # type: ignore[override]
        return self.plan.habits

    def advance(self) -> float | None:
        """Takes the call through its stages. None means that it has passed them all, or is `refused`.

        A number means: wait that long or until `on_wake`, and ask again. An adapter that sets `on_wake` only
        once it is told to wait must ask again at once.
        """
        stages, now = self.plan.stages, monotonic()
        while self._passed < len(stages) and self.refused is None:
            stage = stages[self._passed]
            verdict = stage.admit(self, now)
            if isinstance(verdict, Refused):
                self.refused = verdict
            elif verdict is not None:
                if self.plan.enforce or stage.always_waits:
                    return verdict
                self._unanswered += (stage,)
            self._passed += 1
        self.peer = self.on_wake = None
        return None

    def wake(self) -> None:
        """Any thread may call it."""
        if (on_wake := self.on_wake) is not None:
            on_wake()

    def got_request(self) -> None:
        unread, self.unread = self.unread, False
        for stage, permit in tuple(self.permits.items()) if unread else ():
            stage.got_request(self, permit)

    def measure_cpu(self, clock: Callable[[], float]) -> None:
        """Counts the time on `clock`, from now to the first answer, as `interpreter_seconds`."""
        self.cpu_clock, self.interpreter_seconds = clock, -clock()

    @property
    def answer_by(self) -> float | None:
        """When its first answer is due, which is the deadline that a queue goes by."""
        at, first_by = self.at, self.first_by
        return at if first_by is None or (at is not None and at <= first_by) else first_by

    def cannot_finish(self, now: float) -> Refused | None:
        """For a call that keeps others waiting: it is refused if it has too little time left."""
        if (at := self.answer_by) is None or at - now >= (
            needed := self.plan.latency.needed(now, at - self.arrived)
        ):
            return None
        why = f"{(at - now) * 1000:.0f} ms left, {needed * 1000:.0f} ms needed, and other calls are waiting"
        return Refused(_wire.CANNOT_FINISH, why)

    def _last_word(self, now: float) -> Refused | None:
        for stage, permit in tuple(self.permits.items()):
            if (refused := stage.starting(self, permit, now)) is not None:
                return refused
        return None

    def _tell_answered(self, *, late: bool, cut: bool) -> None:
        for stage, permit in tuple(self.permits.items()):
            stage.answered(self, permit, late=late, cut=cut)

    def _refused_in_hindsight(self) -> Refused | None:
        verdicts = (stage.admit(self, monotonic()) for stage in self._unanswered if stage in self.permits)
        return next((verdict for verdict in verdicts if isinstance(verdict, Refused)), None)

    def release(self) -> None:
        """Settles every permit. Safe to call twice, and on two threads."""
        self.peer = self.on_wake = None
        for stage in reversed(self.plan.stages):
            if (permit := self.permits.pop(stage, self)) is not self:
                stage.settle(self, permit)
