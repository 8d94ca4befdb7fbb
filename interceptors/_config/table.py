"""A guard's policies by key, and which of them a method gets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import _checks as checks
from .._policies.retry import safe_codes
from . import protos, targets
from .policy import ClientPolicy, Policy, defaults, given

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
    patterns: tuple[str, ...] = ()  # of the keys that apply only because of the target

    @property
    def service(self) -> str:
        return self.method.partition("/")[0]

    def own(self, field: str) -> bool:
        """Whether the method's own key set the field."""
        return name_of(self.keys.get(field, "")) == self.method

    def for_targets(self, field: str) -> str:
        """The `@pattern` of the key that set the field, or nothing."""
        return "".join(self.keys.get(field, "").partition("@")[1:])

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


def name_of(key: str) -> str:
    """A key without its `@pattern`."""
    return key.partition("@")[0]


def checked_table_key(kind: type[Policy], written: object) -> str:
    """Like `checked_key`, but a client's key may end in `@pattern`, which limits it to some targets."""
    if not isinstance(written, str) or "@" not in written:
        return checked_key(written)
    name, _, pattern = written.partition("@")
    if kind is not ClientPolicy:
        raise checks.wrong("a server's key", written, "a name with no @target, as only channels have targets")
    if not targets.is_pattern(pattern):
        raise checks.wrong("what follows the @ of a key", pattern, targets.ALLOWED)
    return f"{checked_key(name)}@{pattern.lower()}"


class Table:
    def __init__(self, kind: type[Policy], policies: Mapping[str, Policy] | None) -> None:
        self.kind = kind
        self.policies: dict[str, Policy] = {}
        if policies is not None and not isinstance(policies, Mapping):
            raise checks.wrong("policies", policies, f'a mapping such as {{"*": {kind.__name__}(...)}}')
        for written, policy in (policies or {}).items():
            key = checked_table_key(kind, written)
            if key in self.policies:
                raise checks.PolicyError(f"the key {key!r} is given twice, in two spellings")
            if not isinstance(policy, kind):
                raise checks.wrong(f"the policy under {written!r}", policy, f"a {kind.__name__}")
            if "/" not in name_of(key) and getattr(given(policy).get("fallback"), "last_good", False):
                setting = "the key of a Fallback with last_good=True"
                raise checks.wrong(setting, written, '"pkg.Service/Method", as only reads may be answered so')
            self.policies[key] = policy
        self.patterns: dict[str, list[str]] = {name_of(key): [] for key in self.policies}
        """For each name that has a key, the patterns of its keys, from the least specific up."""
        for name, _, pattern in (key.partition("@") for key in self.policies if "@" in key):
            self.patterns[name].append(pattern)
        for patterns in self.patterns.values():
            patterns.sort(key=targets.specificity)

    def over(self, base: Table) -> Table:
        """These policies, with the fields that they leave out taken from the same key of `base`."""
        merged = dict(base.policies)
        for key, policy in self.policies.items():
            merged[key] = self.kind(**given(merged[key]) | given(policy)) if key in merged else policy
        return Table(self.kind, merged)

    def limited_keys(self, method: str) -> list[str]:
        """The keys that apply to a method on some targets only."""
        names = _names(method.removeprefix("/"))
        return [f"{name}@{pattern}" for name in names for pattern in self.patterns.get(name, ())]

    def wider_keys(self, key: str) -> list[str]:
        """The keys that `key` beats: those of wider names, and that of its own name with no pattern."""
        name = name_of(key)
        wider = [*_names(name), *(each for each in self.limited_keys(name) if name_of(each) != name)]
        return [each for each in wider if each != key and each in self.policies]

    def resolve(self, method: str, target: str | None = None) -> Resolved:
        """Field by field, the most specific name wins, and for one name the most specific pattern."""
        method = method.removeprefix("/")
        values, keys = defaults(self.kind), {}
        used: set[str] = set()
        for name in _names(method):
            patterns = [
                each for each in self.patterns.get(name, ()) if target and targets.matches(each, target)
            ]
            used.update(patterns)
            for key in (name, *(f"{name}@{pattern}" for pattern in patterns)):
                if key in self.policies:
                    fields = given(self.policies[key])
                    values.update(fields)
                    keys.update(dict.fromkeys(fields, key))
            if name == EVERYTHING and method.partition("/")[0] in _EXEMPT_SERVICES:
                for field in values.keys() & _LIMITS:
                    values[field] = None
                    keys.pop(field, None)
        return Resolved(method, values, keys, tuple(sorted(used)))


def _names(method: str) -> list[str]:
    return list(dict.fromkeys((EVERYTHING, method.partition("/")[0], method)))
