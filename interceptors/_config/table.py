"""A guard's policies by key, and which of them a method gets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import _checks as checks
from .._policies.retry import safe_codes
from . import protos
from .policy import Policy, defaults, given

EVERYTHING = "*"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"

_KEY = re.compile(r"[A-Za-z_][\w.-]*(?<!\.)(/[A-Za-z_][\w.-]*(?<!\.))?", re.ASCII)
_EXEMPT_SERVICES = (
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
    "grpc_guards.v1.Status",
)
_LIMITS = ("rate_limit", "shed", "bulkhead", "throttle", "breaker", "fallback", "idle_timeout")


@dataclass(frozen=True)
class Resolved:
    """The policy in effect for one method."""

    method: str  # pkg.Service/Method
    values: dict[str, Any]
    keys: dict[str, str]  # the key that set each field, unless the field has its default

    @property
    def service(self) -> str:
        return self.method.partition("/")[0]

    def own(self, field: str) -> bool:
        """Whether the method's own key set the field."""
        return self.keys.get(field) == self.method

    def may_hedge(self) -> bool:
        """Whether two attempts may run at once. A losing write can land after the caller's next."""
        if protos.has_no_side_effects(self.method):
            return True
        retry = self.values["retry"]
        if not self.own("hedge") or retry is None or retry.max_attempts < 2:
            return False
        return "UNAVAILABLE" in safe_codes(retry, protos.declared_idempotent(self.method))


def checked_key(written: object) -> str:
    key = written.removeprefix("/") if isinstance(written, str) else ""
    if key != EVERYTHING and not _KEY.fullmatch(key):
        raise checks.wrong("a policy's key", written, '"*", "pkg.Service" or "pkg.Service/Method"')
    return key


class Table:
    def __init__(self, kind: type[Policy], policies: Mapping[str, Policy] | None) -> None:
        self.kind = kind
        self.policies: dict[str, Policy] = {}
        if policies is not None and not isinstance(policies, Mapping):
            raise checks.wrong("policies", policies, f'a mapping such as {{"*": {kind.__name__}(...)}}')
        for written, policy in (policies or {}).items():
            key = checked_key(written)
            if key in self.policies:
                raise checks.PolicyError(f"the key {key!r} is given twice, with and without a leading slash")
            if not isinstance(policy, kind):
                raise checks.wrong(f"the policy under {written!r}", policy, f"a {kind.__name__}")
            if "/" not in key and getattr(given(policy).get("fallback"), "last_good", False):
                setting = "the key of a Fallback with last_good=True"
                raise checks.wrong(setting, written, '"pkg.Service/Method", as only reads may be answered so')
            self.policies[key] = policy

    def over(self, base: Table) -> Table:
        """These policies, with the fields that they leave out taken from the same key of `base`."""
        merged = dict(base.policies)
        for key, policy in self.policies.items():
            merged[key] = self.kind(**given(merged[key]) | given(policy)) if key in merged else policy
        return Table(self.kind, merged)

    def resolve(self, method: str) -> Resolved:
        """Field by field, the most specific key wins."""
        method = method.removeprefix("/")
        service = method.partition("/")[0]
        values, keys = defaults(self.kind), {}
        for key in (EVERYTHING, service, method):
            if key in self.policies:
                fields = given(self.policies[key])
                values.update(fields)
                keys.update(dict.fromkeys(fields, key))
            if key == EVERYTHING and service in _EXEMPT_SERVICES:
                for field in values.keys() & _LIMITS:
                    values[field] = None
                    keys.pop(field, None)
        return Resolved(method, values, keys)
