"""Keeps the meaning of a gRPC service config in a channel's `options`.

Each replica's channel gets the config, but a call reaches one only once it is connected. So a method's
`timeout` and `waitForReady` are given to each call here. And gRPC can follow a `retryPolicy` only on one
replica, so its codes also let the guard take a call that is safe to repeat to another. The policy stays with
gRPC, which retries where the guard does not, as with a request stream. A config that does not parse is left
to gRPC, which fails every call with its own account.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

from ... import _checks as checks
from .targets import Options

_CONFIG, _BALANCER = "grpc.service_config", "grpc.lb_policy_name"
_HARMLESS = ("round_robin", "pick_first")  # over one address, they do nothing but check its health
_INSTEAD = (
    '"round_robin" or "pick_first", since guard.channel chooses the replica itself. To keep a key\'s calls '
    "together, set ClientPolicy(affinity=). To have gRPC choose, use guard.intercept"
)
_ARGUMENTS = ("timeout", "metadata", "credentials", "wait_for_ready", "compression")


class Defaults(NamedTuple):
    timeout: float | None
    wait_for_ready: bool | None
    retry_codes: frozenset[str]


def read(options: Options) -> dict[tuple[str, str], Defaults]:
    """By service and method, either of which is empty where it stands for all."""
    given = dict(reversed(options))  # the first of a name counts
    balancers, found, retries = {_BALANCER: given.get(_BALANCER)}, {}, given.get("grpc.enable_retries", True)
    try:
        config = json.loads(given.get(_CONFIG, "{}"))
        balancers["loadBalancingPolicy"] = config.get("loadBalancingPolicy")
        for choice in (config.get("loadBalancingConfig") or [])[:1]:
            (balancers["loadBalancingConfig"],) = choice
        for entry in config.get("methodConfig") or []:
            timeout = float((entry.get("timeout") or "0s").removesuffix("s")) or None
            policy = entry.get("retryPolicy") if retries else None
            codes = frozenset((policy or {}).get("retryableStatusCodes") or ())
            for name in entry.get("name") or []:
                key = name.get("service") or "", name.get("method") or ""
                found[key] = Defaults(timeout, entry.get("waitForReady"), codes)
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
        found = {}
    for setting, balancer in balancers.items():
        if balancer and _text(balancer).lower() not in _HARMLESS:
            raise checks.wrong(f"options: {setting}", balancer, _INSTEAD)
    return found


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _with_defaults(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    def sending(self: Any, *arguments: Any, **named: Any) -> Any:
        named = dict(zip(_ARGUMENTS, arguments[1:], strict=False), **named)
        timeout, wait_for_ready, _ = self._defaults
        if timeout is not None and (named.get("timeout") is None or named["timeout"] > timeout):
            named["timeout"] = timeout
        if named.get("wait_for_ready") is None:
            named["wait_for_ready"] = wait_for_ready
        return send(self, *arguments[:1], **named)

    return sending


@cache
def _subclass(kind: type) -> type:
    ways = [name for name in ("__call__", "with_call", "future") if hasattr(kind, name)]
    return type(kind.__name__, (kind,), {name: _with_defaults(getattr(kind, name)) for name in ways})


class Configured:
    """For a sync or an aio channel. Only a method that has defaults pays for them."""

    _guard_defaults: dict[tuple[str, str], Defaults]

    def _configured(self, shape: str, method: str, *arguments: Any, **named: Any) -> Any:
        made = getattr(super(), shape)(method, *arguments, **named)
        service, _, name = _text(method).removeprefix("/").rpartition("/")
        found = self._guard_defaults.get
        if defaults := found((service, name)) or found((service, "")) or found(("", "")):
            made._method.route.retry_codes = defaults.retry_codes
            if defaults.timeout or defaults.wait_for_ready:
                made.__class__, made._defaults = _subclass(made.__class__), defaults
        return made

    def unary_unary(self, method: str, *arguments: Any, **named: Any) -> Any:
        return self._configured("unary_unary", method, *arguments, **named)

    def unary_stream(self, method: str, *arguments: Any, **named: Any) -> Any:
        return self._configured("unary_stream", method, *arguments, **named)

    def stream_unary(self, method: str, *arguments: Any, **named: Any) -> Any:
        return self._configured("stream_unary", method, *arguments, **named)

    def stream_stream(self, method: str, *arguments: Any, **named: Any) -> Any:
        return self._configured("stream_stream", method, *arguments, **named)
