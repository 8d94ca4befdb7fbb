"""A channel for each client contender."""

from __future__ import annotations

import importlib.util
import json
from typing import Any

import grpc

from interceptors import ClientGuard, ClientPolicy, Retry, Throttle

from .retry_settings import ATTEMPTS, BACKOFF, RETRIED
from .tables import HAND, KIT, NAIVE, NATIVE

GUARDS, THROTTLE = "`ClientGuard`", "`ClientGuard`, `Throttle()`"

_SERVICE_CONFIG = {
    "methodConfig": [
        {
            "name": [{}],
            "retryPolicy": {
                "maxAttempts": ATTEMPTS,
                "initialBackoff": f"{BACKOFF}s",
                "maxBackoff": "2s",
                "backoffMultiplier": 2,
                "retryableStatusCodes": [code.name for code in RETRIED],
            },
        }
    ],
    "retryThrottling": {"maxTokens": 10, "tokenRatio": 0.1},
}


def available(*contenders: str) -> list[str]:
    """Leaves out grpc-client-kit where it is not installed, since it needs Python 3.12."""
    return [name for name in contenders if name != KIT or importlib.util.find_spec("grpc_client_kit")]


def address(port: int) -> str:
    return f"127.0.0.1:{port}"


def sync_channel(client: str, port: int, *, breakers: bool = True) -> grpc.Channel:
    channel = grpc.insecure_channel(address(port), _options(client))
    if client in (GUARDS, THROTTLE):
        return _guard(client, breakers).intercept(channel)
    if client == HAND:
        from . import hand

        return grpc.intercept_channel(channel, hand.SyncClient(breakers))
    return channel


def aio_channel(client: str, port: int, *, breakers: bool = True) -> grpc.aio.Channel:
    interceptors: Any = None
    if client in (GUARDS, THROTTLE):
        return _guard(client, breakers).intercept(grpc.aio.insecure_channel(address(port)))
    if client == NAIVE:
        interceptors = [_Naive()]
    elif client == HAND:
        from . import hand

        interceptors = [hand.AioClient(breakers)]
    elif client == KIT:
        kit = importlib.import_module("grpc_client_kit")
        interceptors = kit.build_interceptors(
            retry=kit.RetryConfig(ATTEMPTS, BACKOFF, retryable_codes=set(RETRIED)),
            circuit_breaker=kit.CircuitBreakerConfig(10, recovery_timeout=5) if breakers else None,
            observability=kit.ObservabilityConfig(logging=False),
        )
    return grpc.aio.insecure_channel(address(port), _options(client), interceptors=interceptors)


def _options(client: str) -> list[tuple[str, Any]]:
    return [("grpc.service_config", json.dumps(_SERVICE_CONFIG))] if client == NATIVE else []


def _guard(client: str, breakers: bool) -> ClientGuard:
    settings: dict[str, Any] = {"retry": Retry(ATTEMPTS, ["UNAVAILABLE"], BACKOFF)}
    if client == THROTTLE:
        settings["throttle"] = Throttle()
    if not breakers:
        settings["breaker"] = None
    return ClientGuard({"*": ClientPolicy(**settings)})


class _Naive(grpc.aio.UnaryUnaryClientInterceptor):
    """Tries again at once after any failure, each time with the whole timeout."""

    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        for _ in range(ATTEMPTS):
            call = await continuation(client_call_details, request)
            if await call.code() is grpc.StatusCode.OK:
                break
        return call
