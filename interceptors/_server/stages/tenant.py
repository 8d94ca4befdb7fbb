"""Names a call's tenant from its metadata or its peer. It refuses nothing."""

from __future__ import annotations

from typing import Self

from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._request import Tenant
from ..admission import Admission, Stage
from .rate_limit import key_of


class TenantStage(Stage):
    def __init__(self, per: str) -> None:
        self._per = per

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        return None if (per := resolved.values["tenant"]) is None else cls(per)

    def admit(self, call: Admission, now: float) -> None:
        named_here = call.tenant is not None and call.tenant.name is not None  # by the program's own block
        if not named_here and (name := key_of(call, self._per)):
            call.tenant = Tenant.named(name)
