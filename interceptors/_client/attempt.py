"""One attempt of an outgoing call, and the contract of the policies that admit it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol, Self

from .._config.table import Resolved
from .._plans.plans import Plan, States
from .._policies.replicas.replica import Replica
from .._policies.skew import Skew
from .._refusals import Failure, Refused
from .._telemetry.reports import ClientReport

UNARY, RESPONSE_STREAM, REQUEST_STREAM = range(3)  # the last is either shape with a stream of requests


class CallPlan(Protocol):
    name: str
    retries_outages: bool
    affinity: str | None


class Call(Protocol):
    """What a stage may use of the call that an attempt belongs to."""

    shape: int
    priority: int
    metadata: Any
    wait_for_ready: bool | None
    attempts: int
    """How many have been sent."""
    at: float | None
    """The deadline, on `clock`."""
    clock: Callable[[], float]
    """The clock of deadlines and waits. A policy's own state goes by `States.clock`, which tests may stop."""
    report: ClientReport | None
    resumer: Any
    """A stream's `Resumer`, or None."""
    status: str
    """OK as soon as an attempt has succeeded, which is before the others are settled."""
    tried: tuple[Replica, ...]
    """The replicas that its attempts have gone to."""
    same_replica: bool
    """Its next attempt only corrects a deadline for the last replica's clock."""

    @property
    def plan(self) -> CallPlan: ...

    @property
    def may_be_resumed(self) -> bool: ...

    def others_answer(self, attempt: Attempt) -> bool:
        """Whether a replica other than this attempt's is known to serve the method."""

    def wake(self) -> None:
        """Ends the call's wait, so that the stages are asked again. Any thread may call it."""

    def overlap(self, delay: float) -> None:
        """Asks for one more attempt of a unary call after `delay`, beside those that are still running.

        The stage must know that this is safe. It is dropped if a stage would make it wait.
        """


class Attempt:
    """Owns its permits until it is settled. Times are on the call's clock."""

    # Few attempts have their own values for these.
    is_hedge = False  # it began while another was running
    replica: Replica | None = None
    draining = False  # its trailers had the drain mark
    moved = False  # we ended it, to resume its stream on a replica that is not draining
    rest: Any = None  # the request of a trial, which is sent beside a stream's attempt in order to move it
    replaces: Attempt | None = None  # that attempt, until the trial has been taken
    was_tried = False  # a trial has been sent beside it
    cut_short = False  # its timeout is `Retry.attempt_timeout`, which ends before the deadline
    shift = math.inf  # seconds of clock-skew correction in its absolute deadline, if it carries one
    wants_headers = False  # a stage sets it to have `heard` called, which costs a task or a thread
    has_headers = False
    first_message_after: float | None = None
    """Seconds from sending a unary-stream attempt to its first message. Set before `Stage.answered`.

    It stays None where the time says nothing of the server: the caller began to read too late to see the
    message arrive, the stream had no message, or it has a stream of requests, whose pace is the caller's.
    """
    error: BaseException | None = None
    failure: Failure | None = None  # None for an error with no status, whose code is UNKNOWN

    def __init__(self, call: Call, began: float) -> None:
        self.call = call
        self.began = began
        self.permits: dict[Stage, Any] = {}
        self.settled = False

        self.number = 0  # counts from 1, in the order of sending; 0 while it has not been sent
        self.sent_at = 0.0
        self.timeout: float | None = None
        self.metadata: Any = ()
        self.via: Any = None  # its replica's multicallable
        self.skew: Skew | None = None  # of the clock that it went to, if it has a deadline
        self.sent_wall = 0.0  # the wall clock when it was sent, likewise
        self.wants_trailers = False  # of a good answer: fetching them is a large part of our cost

        self.latency: float | None = None  # until the response or a stream's first message, once it has come
        self.code: str | None = None  # of the status that ended it; None if it was unsent or we cancelled it

    def give_back(self, stages: tuple[Stage, ...]) -> None:
        """Returns the permits of these stages before it has been sent."""
        for stage in reversed(stages):
            if stage in self.permits:
                stage.settle(self, self.permits.pop(stage))


class Stage:
    """A client policy's part in each attempt. One object serves all calls of a method, on any thread.

    A stage that wants to hear more of an attempt puts a permit, which may be any object, in
    `attempt.permits[self]`. Each permit is settled exactly once, and nothing is heard after that.
    """

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        """The stage for a method, or None if the policy is off. State from `states` outlives an update."""
        raise NotImplementedError

    def admit(self, attempt: Attempt, now: float) -> Refused | float | None:
        """None lets the attempt go on. A number makes it wait that many seconds, or until `call.wake`.

        A wait may end early, and never outlasts the deadline. After it all stages are asked again, from the
        first, so that each can check the permit that it gave. With `enforce=False` nothing waits.
        """
        raise NotImplementedError

    def heard(self, attempt: Attempt, permit: Any) -> None:
        """A stream's headers have come, and no status with them. Certain only with `wants_headers`."""

    def answered(self, attempt: Attempt, permit: Any) -> None:
        """A streaming call has given its first answer. A unary one is just settled, with its `latency`."""

    def settle(self, attempt: Attempt, permit: Any) -> None:
        """The attempt is over, or will not be sent on this permit. `attempt.code` says how it ended."""

    def snapshot(self) -> dict[str, Any]:
        """What to add to the method's part of `guard.snapshot()`."""
        return {}
