"""What one key says about its methods. A field that is left out comes from a less specific key."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import partial
from typing import Any, ClassVar, Literal

from .. import _checks as checks
from .._policies.breaker import Breaker
from .._policies.compartment.bulkhead import Bulkhead
from .._policies.fallback import Fallback
from .._policies.hedge import Hedge
from .._policies.rate_limit import RateLimit
from .._policies.resume import Resume
from .._policies.retry import Retry
from .._policies.shed.settings import Shed
from .._policies.throttle import Throttle
from .._wire import PRIORITIES


class Inherit(Enum):
    INHERIT = "inherit"

    def __repr__(self) -> str:
        return "INHERIT"


INHERIT = Inherit.INHERIT


def _switch(setting: str, value: object) -> bool:
    return value is not None and checks.flag(setting, value)


def _margin(setting: str, value: object) -> float:
    return checks.optional_seconds(setting, value, zero=True) or 0.0


def _priority(setting: str, value: object) -> object:
    if value is not None and value not in PRIORITIES:
        raise checks.wrong(setting, value, f"one of {', '.join(PRIORITIES)}")
    return value


def _tenant(setting: str, value: object) -> str | None:
    allowed = '"peer" or a metadata key such as "x-tenant"'
    return None if value is None else checks.metadata_key(setting, value, allowed)


def _affinity(setting: str, value: object) -> str | None:
    return None if value is None else checks.metadata_key(setting, value, 'a metadata key such as "x-user"')


def _refusal_code(setting: str, value: object) -> str:
    name = value.name if isinstance(value, Enum) else value
    if isinstance(name, str) and name.upper() in ("RESOURCE_EXHAUSTED", "UNAVAILABLE"):
        return name.upper()
    raise checks.wrong(setting, value, '"RESOURCE_EXHAUSTED" or "UNAVAILABLE"')


def _optional(kind: type) -> Callable[[str, Any], object]:
    return partial(checks.optional, kind=kind)


def _setting(check: Callable[[str, Any], object], default: object) -> Any:
    """A policy's field. `default` is its value when no key sets it."""
    return field(default=INHERIT, metadata={"check": check, "default": default})


class Policy:
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        for name, value in given(self).items():
            check = self.__dataclass_fields__[name].metadata["check"]
            checks.freeze(self, **{name: check(f"{type(self).__name__}.{name}", value)})

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in given(self).items())})"
        )


def given(policy: Policy) -> dict[str, Any]:
    """The fields that a policy sets."""
    values = {each.name: getattr(policy, each.name) for each in fields(policy)}
    return {name: value for name, value in values.items() if value is not INHERIT}


def defaults(kind: type[Policy]) -> dict[str, Any]:
    return {each.name: each.metadata["default"] for each in fields(kind)}


@dataclass(frozen=True, kw_only=True, repr=False)
class ServerPolicy(Policy):
    """How a server treats inbound calls. `None` switches a field off. Times are seconds or `timedelta`."""

    timeout: checks.Duration | Inherit | None = _setting(checks.optional_seconds, None)
    absolute_deadline: bool | Inherit | None = _setting(_switch, True)
    max_clock_skew: checks.Duration | Inherit = _setting(checks.seconds, 60.0)
    idempotent: bool | Inherit | None = _setting(_switch, False)
    trust_priority: bool | Inherit | None = _setting(_switch, False)
    rate_limit: RateLimit | Inherit | None = _setting(_optional(RateLimit), None)
    shed: Shed | Inherit | None = _setting(_optional(Shed), None)
    bulkhead: Bulkhead | Inherit | None = _setting(_optional(Bulkhead), None)
    enforce: bool | Inherit = _setting(checks.flag, True)
    idle_timeout: checks.Duration | Inherit | None = _setting(checks.optional_seconds, None)
    priority: Literal["critical", "high", "normal", "low"] | Inherit | None = _setting(_priority, None)
    tenant: str | Inherit | None = _setting(_tenant, None)
    show_tenant_names: bool | Inherit | None = _setting(_switch, False)
    first_message_timeout: checks.Duration | Inherit | None = _setting(checks.optional_seconds, None)
    refusal_code: str | Enum = _setting(_refusal_code, "RESOURCE_EXHAUSTED")


@dataclass(frozen=True, kw_only=True, repr=False)
class ClientPolicy(Policy):
    """How a channel treats outgoing calls. `None` switches a field off. Times are seconds or `timedelta`."""

    timeout: checks.Duration | Inherit | None = _setting(checks.optional_seconds, None)
    margin: checks.Duration | Inherit | None = _setting(_margin, 0.005)
    retry: Retry | Inherit | None = _setting(_optional(Retry), Retry())
    breaker: Breaker | Inherit | None = _setting(_optional(Breaker), Breaker())
    throttle: Throttle | Inherit | None = _setting(_optional(Throttle), None)
    rate_limit: RateLimit | Inherit | None = _setting(_optional(RateLimit), None)
    bulkhead: Bulkhead | Inherit | None = _setting(_optional(Bulkhead), None)
    fallback: Fallback | Inherit | None = _setting(_optional(Fallback), None)
    idempotency_key: bool | Inherit | None = _setting(_switch, False)
    enforce: bool | Inherit = _setting(checks.flag, True)
    idle_timeout: checks.Duration | Inherit | None = _setting(checks.optional_seconds, None)
    hedge: Hedge | Inherit | None = _setting(_optional(Hedge), None)
    inherit: bool | Inherit | None = _setting(_switch, True)
    priority: Literal["critical", "high", "normal", "low"] | Inherit | None = _setting(_priority, None)
    first_message_timeout: checks.Duration | Inherit | None = _setting(checks.optional_seconds, None)
    resume: Resume | Inherit | None = _setting(_optional(Resume), None)
    affinity: str | Inherit | None = _setting(_affinity, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        limit = self.rate_limit
        if isinstance(limit, RateLimit) and (limit.per is not None or limit.redis is not None):
            allowed = "a RateLimit without `per` or `redis`, which are for servers"
            raise checks.wrong("ClientPolicy.rate_limit", limit, allowed)
