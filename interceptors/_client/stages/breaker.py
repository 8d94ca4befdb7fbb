"""Asks a method's circuit breaker for each attempt, and judges what each ending says about the server."""

from __future__ import annotations

import logging
import math
import random
from enum import Enum, auto
from typing import Any, Self

from ... import _log as log
from ... import _wire
from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies.breaker import CLOSED, HALF_OPEN, OPEN, STAYS_OPEN, Circuit, Failed, Permit
from ..._policies.latency import Latency
from ..._private import grpcio
from ..._refusals import Refused
from ..attempt import REQUEST_STREAM, Attempt, Stage

_CLIENTS_REFUSALS = (_wire.BREAKER_OPEN, _wire.THROTTLED)  # from another guard beneath this one
_HANDLERS_ERRORS = ("INTERNAL", "DATA_LOSS")  # if quick, they cost little and may be one caller's doing
_ASK_AGAIN = 0.2  # seconds, for a `wait_for_ready` call


class _Ending(Enum):
    ALIVE = auto()
    FAILED = auto()
    SAYS_NOTHING = auto()


class BreakerStage(Stage):
    def __init__(self, circuit: Circuit, latency: Latency) -> None:
        self.circuit = circuit
        self._latency = latency

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        name, policy, clock = plan.name, resolved.values["breaker"], states.clock
        if policy is None:
            if (resting := states.keep("circuit", name)) is not None:  # for its listeners, should it return
                resting.configure(resting.policy)
                if resting.current_state != CLOSED:
                    resting.close()
            return None
        owner, backend = states.telemetry.log_owner, states.telemetry.labels.get("guard.name")
        where = "" if backend is None else f" on {backend}"

        def on_change(state: str) -> None:
            level = logging.WARNING if state == OPEN else logging.INFO
            log.sparingly((owner, name, state), level, "The breaker of %r%s is now %s", name, where, state)

        # One object for good, whatever its settings: users hold it and add listeners to it.
        circuit = states.get(
            "circuit", name, None, lambda: Circuit(name, policy, clock, random.random, on_change)
        )
        if circuit.policy != policy:
            circuit.configure(policy)
        return cls(circuit, plan.latency)

    def admit(self, attempt: Attempt, now: float) -> Refused | float | None:
        circuit = self.circuit
        if (held := attempt.permits.get(self)) is not None:  # it has waited for a later stage since
            if circuit.renew(held):
                return None
            attempt.give_back((self,))
        if (permit := circuit.healthy) is None:
            return self._ask(attempt, now)
        attempt.permits[self] = permit
        return None

    def _ask(self, attempt: Attempt, now: float) -> Refused | float | None:
        circuit, call = self.circuit, attempt.call
        timeout = math.inf if call.at is None else call.at - now
        # A unary call that waits for a connection stays open on a dead backend too.
        is_sent = None if call.wait_for_ready and not call.shape else lambda: attempt.number > 0
        if (permit := circuit.admit(timeout, is_sent, stream=bool(call.shape))) is None:
            if call.wait_for_ready:
                return _ASK_AGAIN
            why = f"the circuit breaker is open; next probe in {circuit.reopens_in():.1f} s"
            return Refused(_wire.BREAKER_OPEN, why)
        attempt.permits[self] = permit
        if permit.probe:
            attempt.wants_headers |= circuit.adaptive
            _report(attempt, HALF_OPEN)
        return None

    def heard(self, attempt: Attempt, permit: Permit | None) -> None:
        if permit is not None and permit.probe and self.circuit.adaptive:
            self._judge_early(attempt, permit)

    def answered(self, attempt: Attempt, permit: Permit | None) -> None:
        """Under thresholds a stream is judged at its end, unless other calls are waiting for the verdict."""
        if attempt.call.shape and permit is not None and (permit.probe or self.circuit.adaptive):
            self._judge_early(attempt, permit)

    def _judge_early(self, attempt: Attempt, permit: Permit) -> None:
        attempt.permits[self] = None  # how the stream ends says nothing more
        self._judge_good(attempt, permit)

    def settle(self, attempt: Attempt, permit: Permit | None) -> None:
        if permit is None or (permit is self.circuit.healthy and attempt.code == "OK"):
            return
        ending = _Ending.ALIVE if attempt.code == "OK" else self._ending(attempt, permit)
        if ending is _Ending.ALIVE:
            self._judge_good(attempt, permit)
        elif ending is _Ending.SAYS_NOTHING or attempt.error is None or attempt.call.others_answer(attempt):
            self.circuit.release(permit)
        else:
            in_run, timed_out = attempt.code != "UNKNOWN", attempt.code == "DEADLINE_EXCEEDED"
            failed = Failed(_age(attempt), timed_out, in_run, _reach(attempt))
            _report(attempt, self.circuit.failed(permit, attempt.error, failed))

    def _ending(self, attempt: Attempt, permit: Permit) -> _Ending:
        """The table of endings in docs/breakers.md."""
        circuit, failure = self.circuit, attempt.failure
        if failure is None or failure.code == "CANCELLED" or grpcio.is_callers_fault(attempt.error):
            return _Ending.SAYS_NOTHING
        if attempt.draining or failure.trailers.get(_wire.IDLE) == "client":
            return _Ending.SAYS_NOTHING
        if (refusal := failure.refused or failure.downstream) is not None:
            if refusal in _wire.OVERLOADS:
                circuit.note_overload()
            from_server = failure.refused not in _CLIENTS_REFUSALS
            return _Ending.ALIVE if from_server and circuit.adaptive else _Ending.SAYS_NOTHING
        stream = attempt.call.shape and circuit.adaptive
        if failure.code == "DEADLINE_EXCEEDED":
            usual = self._latency.quantiles(attempt.call.clock())[1]
            # A probe's timeout must count, or callers in a hurry could keep every probe to themselves.
            hurried = attempt.timeout is not None and attempt.timeout < usual and not permit.probe
            if stream or attempt.latency is not None or hurried or circuit.overloaded():
                return _Ending.SAYS_NOTHING
        if failure.code not in circuit.failure_codes:
            return _Ending.ALIVE
        if _age(attempt) >= STAYS_OPEN:
            return _Ending.SAYS_NOTHING if stream else _Ending.FAILED
        is_answer = failure.code in _HANDLERS_ERRORS and circuit.adaptive and circuit.policy.codes is None
        return _Ending.ALIVE if is_answer else _Ending.FAILED

    def _judge_good(self, attempt: Attempt, permit: Permit) -> None:
        circuit = self.circuit
        if (slow := circuit.policy.slow_call) is not None and attempt.call.shape != REQUEST_STREAM:
            took = _age(attempt) if attempt.latency is None else attempt.latency
            if took > slow:
                error = TimeoutError(f"a slow call: {took:.3f} s")
                _report(attempt, circuit.failed(permit, error, Failed(took)))
                return
        if (changed := circuit.succeeded(permit)) is not None:
            _report(attempt, changed)

    def snapshot(self) -> dict[str, Any]:
        return {"breaker": self.circuit.current_state}


def _age(attempt: Attempt) -> float:
    return attempt.call.clock() - attempt.sent_at


def _reach(attempt: Attempt) -> float:
    """The time that it had, if it ran out of that. A policy's own cuts are the same for every caller."""
    stalled = attempt.failure is not None and _wire.IDLE in attempt.failure.trailers
    if attempt.code != "DEADLINE_EXCEEDED" or attempt.timeout is None or attempt.cut_short or stalled:
        return math.inf
    return attempt.timeout


def _report(attempt: Attempt, state: str | None) -> None:
    if state is not None and attempt.call.report is not None:
        attempt.call.report.event("guard.breaker", {"guard.breaker.state": state})
