"""Asks a method's circuit breaker for each attempt, and judges what each ending says about the server."""

from __future__ import annotations

import logging
import random
from typing import Any, Self

from ... import _grpcio, _wire
from ... import _log as log
from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies.breaker import CLOSED, HALF_OPEN, OPEN, Circuit, Permit
from ..._policies.latency import Latency
from ..._refusals import Refused
from ..attempt import REQUEST_STREAM, Attempt, Stage

_SHEDDING = (_wire.BULKHEAD_FULL, _wire.SHED, _wire.CANNOT_FINISH)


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
            if held is circuit.closed_permit or (held.probe and circuit.current_state == HALF_OPEN):
                return None
            attempt.give_back((self,))
        if (permit := circuit.admit()) is None:
            why = f"the circuit breaker is open; next probe in {circuit.reopens_in():.1f} s"
            return Refused(_wire.BREAKER_OPEN, why)
        attempt.permits[self] = permit
        if permit.probe:
            _report(attempt, HALF_OPEN)
        return None

    def answered(self, attempt: Attempt, permit: Permit) -> None:
        """A stream is judged at its end, unless it is a probe: other calls are waiting for the verdict."""
        if permit.probe and attempt.call.shape:
            self._judge_good(attempt, permit)

    def settle(self, attempt: Attempt, permit: Permit) -> None:
        if attempt.code == "OK":
            self._judge_good(attempt, permit)
        elif attempt.error is None or not self._tells_of_the_server(attempt):
            self.circuit.release(permit)
        elif attempt.code in self.circuit.policy.codes:
            _report(attempt, self.circuit.failed(permit, attempt.error, in_run=attempt.code != "UNKNOWN"))
        else:
            self._judge_good(attempt, permit)

    def _tells_of_the_server(self, attempt: Attempt) -> bool:
        if (failure := attempt.failure) is None or failure.code == "CANCELLED":
            return False
        if (refusal := failure.refused or failure.downstream) is not None:
            if refusal in _SHEDDING:
                self.circuit.note_overload()
            return False
        if failure.code == "DEADLINE_EXCEEDED":
            usual = self._latency.quantiles(attempt.call.clock())[1]
            hurried = attempt.timeout is not None and attempt.timeout < usual
            # Not a stream that ran until its deadline, nor a call that had little chance.
            return not (attempt.latency is not None or hurried or self.circuit.overloaded())
        return not (failure.code in ("INTERNAL", "UNKNOWN") and _grpcio.is_callers_fault(attempt.error))

    def _judge_good(self, attempt: Attempt, permit: Permit) -> None:
        circuit = self.circuit
        if (slow := circuit.policy.slow_call) is not None and attempt.call.shape != REQUEST_STREAM:
            took = attempt.call.clock() - attempt.sent_at if attempt.latency is None else attempt.latency
            if took > slow:
                _report(attempt, circuit.failed(permit, TimeoutError(f"a slow call: {took:.3f} s")))
                return
        if (changed := circuit.succeeded(permit)) is not None:
            _report(attempt, changed)

    def snapshot(self) -> dict[str, Any]:
        return {"breaker": self.circuit.current_state}


def _report(attempt: Attempt, state: str | None) -> None:
    if state is not None and attempt.call.report is not None:
        attempt.call.report.event("guard.breaker", {"guard.breaker.state": state})
