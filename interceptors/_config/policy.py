"""What one key says about its methods. A field that is left out comes from a less specific key."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import Enum
from functools import partial
from typing import Any, ClassVar

from .. import _checks as checks
from .._policies.breaker import Breaker
from .._policies.compartment.bulkhead import Bulkhead
from .._policies.fallback import Fallback
from .._policies.hedge import Hedge
from .._policies.rate_limit import RateLimit
from .._policies.retry import Retry
from .._policies.shed.settings import Shed
from .._policies.throttle import Throttle


class Inherit(Enum):
    INHERIT = "inherit"

    def __repr__(self) -> str:
        return "INHERIT"


INHERIT = Inherit.INHERIT


def _switch(setting: str, value: object) -> bool:
    return value is not None and checks.flag(setting, value)


def _margin(setting: str, value: object) -> float:
    return checks.optional_seconds(setting, value, zero=True) or 0.0


class Policy:
    # For each field: its check, and its value when no key sets it.
    _FIELDS: ClassVar[dict[str, tuple[Callable[[str, Any], object], object]]]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        for name, value in given(self).items():
            check, _ = self._FIELDS[name]
            checks.freeze(self, **{name: check(f"{type(self).__name__}.{name}", value)})

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in given(self).items())})"
        )


def given(policy: Policy) -> dict[str, Any]:
    """The fields that a policy sets."""
    values = {field.name: getattr(policy, field.name) for field in fields(policy)}
    return {name: value for name, value in values.items() if value is not INHERIT}


def defaults(kind: type[Policy]) -> dict[str, Any]:
    return {name: default for name, (_, default) in kind._FIELDS.items()}


@dataclass(frozen=True, kw_only=True, repr=False)
class ServerPolicy(Policy):
    """How a server treats inbound calls. `None` switches a field off. Times are seconds or `timedelta`."""

    timeout: checks.Duration | Inherit | None = INHERIT
    absolute_deadline: bool | Inherit | None = INHERIT
    max_clock_skew: checks.Duration | Inherit = INHERIT
    idempotent: bool | Inherit | None = INHERIT
    trust_priority: bool | Inherit | None = INHERIT
    rate_limit: RateLimit | Inherit | None = INHERIT
    shed: Shed | Inherit | None = INHERIT
    bulkhead: Bulkhead | Inherit | None = INHERIT
    enforce: bool | Inherit = INHERIT
    idle_timeout: checks.Duration | Inherit | None = INHERIT

    _FIELDS: ClassVar = {
        "timeout": (checks.optional_seconds, None),
        "idle_timeout": (checks.optional_seconds, None),
        "absolute_deadline": (_switch, True),
        "max_clock_skew": (checks.seconds, 60.0),
        "idempotent": (_switch, False),
        "trust_priority": (_switch, False),
        "rate_limit": (partial(checks.optional, kind=RateLimit), None),
        "shed": (partial(checks.optional, kind=Shed), None),
        "bulkhead": (partial(checks.optional, kind=Bulkhead), None),
        "enforce": (checks.flag, True),
    }


@dataclass(frozen=True, kw_only=True, repr=False)
class ClientPolicy(Policy):
    """How a channel treats outgoing calls. `None` switches a field off. Times are seconds or `timedelta`."""

    timeout: checks.Duration | Inherit | None = INHERIT
    margin: checks.Duration | Inherit | None = INHERIT
    retry: Retry | Inherit | None = INHERIT
    breaker: Breaker | Inherit | None = INHERIT
    throttle: Throttle | Inherit | None = INHERIT
    rate_limit: RateLimit | Inherit | None = INHERIT
    bulkhead: Bulkhead | Inherit | None = INHERIT
    fallback: Fallback | Inherit | None = INHERIT
    idempotency_key: bool | Inherit | None = INHERIT
    enforce: bool | Inherit = INHERIT
    idle_timeout: checks.Duration | Inherit | None = INHERIT
    hedge: Hedge | Inherit | None = INHERIT
    inherit: bool | Inherit | None = INHERIT

    _FIELDS: ClassVar = {
        "timeout": (checks.optional_seconds, None),
        "idle_timeout": (checks.optional_seconds, None),
        "margin": (_margin, 0.005),
        "retry": (partial(checks.optional, kind=Retry), Retry()),
        "hedge": (partial(checks.optional, kind=Hedge), None),
        "breaker": (partial(checks.optional, kind=Breaker), Breaker()),
        "throttle": (partial(checks.optional, kind=Throttle), None),
        "rate_limit": (partial(checks.optional, kind=RateLimit), None),
        "bulkhead": (partial(checks.optional, kind=Bulkhead), None),
        "fallback": (partial(checks.optional, kind=Fallback), None),
        "idempotency_key": (_switch, False),
        "inherit": (_switch, True),
        "enforce": (checks.flag, True),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        limit = self.rate_limit
        if isinstance(limit, RateLimit) and (limit.per is not None or limit.redis is not None):
            allowed = "a RateLimit without `per` or `redis`, which are for servers"
            raise checks.wrong("ClientPolicy.rate_limit", limit, allowed)
