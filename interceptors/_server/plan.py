"""A server's plan for one method: its settings and its stages, made once so that calls only read them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

from .._config import protos
from .._config.table import Resolved, Table
from .._plans.plans import States
from .._policies.compartment.threads import Threads
from .._private import executors
from .._refusals import server_codes
from .._request import Habits
from .admission import StagedPlan
from .stages import STAGES

_T = TypeVar("_T")


class ServerPlan(StagedPlan):
    def __init__(self, resolved: Resolved, states: States) -> None:
        super().__init__(resolved, states)
        values = resolved.values
        self.absolute: bool = values["absolute_deadline"]
        self.max_clock_skew: float = values["max_clock_skew"]
        self.trust_priority = values["trust_priority"]
        self.ignored_claims: set[str] = states.get("claims", "", None, set)  # those that the log has told of
        declared = "idempotent" not in resolved.keys and protos.declared_idempotent(self.name)
        self.idempotent: bool = values["idempotent"] or declared
        self.tenant_key = values["tenant"]
        self.show_tenant_names = values["show_tenant_names"]
        self.habits = states.get("habits", self.name, None, Habits)
        self.refusal_codes = server_codes(values["refusal_code"])
        self.sheds = values["shed"] is not None
        self.has_own_threads = values["bulkhead"] is not None and self.enforce
        self._by_executor: dict[tuple[int, object], Any] = states.get("executors", "", None, dict)
        self.stages = tuple(stage for kind in STAGES if (stage := kind.of(self, resolved, states)))

    @classmethod
    def prepare(cls, table: Table, states: States) -> None:
        for kind in STAGES:
            kind.prepare(table, states)

    def kept_for(self, pool: Executor, kind: Callable[..., _T], *arguments: object) -> _T:
        """The guard's one object of this kind for an executor, which need not be hashable."""
        if (key := (id(pool), kind)) not in self._by_executor:
            self._by_executor.setdefault(key, kind(*arguments))
            with contextlib.suppress(TypeError):  # it takes no weak reference
                weakref.finalize(pool, self._by_executor.pop, key, None).atexit = False
        kept: _T = self._by_executor[key]
        return kept

    def threads_of(self, pool: Executor) -> Threads | None:
        """The count of this executor's threads, if it tells how many it has."""
        return None if (size := executors.size(pool)) is None else self.kept_for(pool, Threads, size)

    def snapshot(self) -> dict[str, Any]:
        return {**super().snapshot(), "ignored_deadlines": self.counts["ignored_deadlines"]}
