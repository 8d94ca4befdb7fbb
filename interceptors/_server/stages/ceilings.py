"""Refuses a share of the calls while CPU or memory use is over a `Shed`'s ceiling."""

from __future__ import annotations

import random
import threading
import time
from typing import Self

from ... import _threads, _wire
from ..._checks import PolicyError
from ..._config.policy import given
from ..._config.table import Resolved, Table
from ..._log import harmless
from ..._plans.plans import Plan, States
from ..._policies.shed.ceiling import Ceiling
from ..._policies.shed.settings import Shed
from ..._refusals import Refused
from ..._resources import Resources
from ..admission import Admission, Stage

_READ_EVERY = 0.25


class CeilingsStage(Stage):
    """One serves a whole compartment. Calls prompt the readings, which are taken on another thread."""

    def __init__(self, policy: Shed) -> None:
        self._resources = Resources()
        self._cpu = None if policy.max_cpu is None else Ceiling(policy.max_cpu, random.random)
        self._memory = None if policy.max_memory is None else Ceiling(policy.max_memory, random.random)
        self._read_at = 0.0
        self._reading = threading.Lock()

    @classmethod
    def prepare(cls, table: Table, states: States) -> None:
        for policy in table.policies.values():
            if (shed := given(policy).get("shed")) is not None and shed.max_memory is not None:
                try:
                    Resources().memory()
                except (OSError, AttributeError) as error:
                    raise PolicyError(f"Shed.max_memory ({shed.max_memory}) needs Linux: {error}") from error

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        if (shed := resolved.values["shed"]) is None or not (shed.max_cpu or shed.max_memory):
            return None
        return states.get("ceilings", plan.compartment_name, shed, lambda: cls(shed))

    def admit(self, call: Admission, now: float) -> Refused | None:
        if now >= self._read_at and self._reading.acquire(blocking=False):
            self._read_at = now + _READ_EVERY
            _threads.BACKGROUND.run(self._read)
        # Python seldom gives memory back, so an idle service must still take calls.
        busy = call.plan.compartment is not None and call.plan.compartment.running
        for name, ceiling in (("CPU", self._cpu), ("memory", self._memory if busy else None)):
            if ceiling is not None and ceiling.refuses(call.rank):
                why = f"{name} use is {ceiling.reading:.0%}, ceiling {ceiling.ceiling:.0%}"
                return Refused(_wire.SHED, why)
        return None

    @harmless
    def _read(self) -> None:
        try:
            if self._cpu is not None:
                self._cpu.observe(self._resources.cpu(time.monotonic()))
            if self._memory is not None:
                self._memory.observe(self._resources.memory())
        finally:
            self._reading.release()
