"""The contenders, each in a `Host` of its own. Their load is open-loop."""

from __future__ import annotations

import asyncio
import gc
import importlib
import importlib.util
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from types import SimpleNamespace
from typing import Any

import grpc

from interceptors import ClientGuard, ClientPolicy, Hedge, Retry

from ..clients import address
from ..host import on_loop
from ..stats import Call
from ..tables import KIT
from . import haproxy
from .replica import SERVICE

SYNC, AIO = "`guard.channel`", "`guard.aio_channel`"
SYNC_HEDGED, AIO_HEDGED = f"{SYNC}, `Hedge()`", f"{AIO}, `Hedge()`"
ROUND_ROBIN, OUTLIERS, HAPROXY, HEDGE_PYTHON = "round robin", "outlier detection", "HAProxy", "hedge-python"
ALL = (SYNC, AIO, SYNC_HEDGED, AIO_HEDGED, ROUND_ROBIN, OUTLIERS, HAPROXY, KIT, HEDGE_PYTHON)
DEADLINE = 1.0

_ATTEMPTS, _BACKOFF = 3, 0.05
_RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)
_RETRY = {
    "maxAttempts": _ATTEMPTS,
    "initialBackoff": f"{_BACKOFF}s",
    "maxBackoff": "2s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": [code.name for code in _RETRIED],
}
_RETRIES = {"methodConfig": [{"name": [{}], "retryPolicy": _RETRY}]}
_EVENLY: list[Any] = [{"round_robin": {}}]
_EJECTING = {
    "interval": "0.5s",
    "maxEjectionPercent": 50,
    "failurePercentageEjection": {
        "threshold": 50, "enforcementPercentage": 100, "minimumHosts": 2, "requestVolume": 5
    },
    "childPolicy": _EVENLY,
}  # fmt: skip
_CONFIGS: dict[str, dict[str, Any]] = {
    ROUND_ROBIN: {"loadBalancingConfig": _EVENLY},
    HEDGE_PYTHON: {"loadBalancingConfig": _EVENLY},
    OUTLIERS: {"loadBalancingConfig": [{"outlier_detection_experimental": _EJECTING}], **_RETRIES},
    HAPROXY: _RETRIES,
}

_Send = Callable[[float], Any]  # takes the timeout
_opened: list[tuple[str, _Send, AsyncExitStack]] = []


def installed(name: str) -> bool:
    modules = {KIT: "grpc_client_kit", HEDGE_PYTHON: "hedge"}
    if name == HAPROXY:
        return haproxy.PROGRAM is not None
    return name not in modules or importlib.util.find_spec(modules[name]) is not None


def method_of(name: str) -> str:
    return f"/{SERVICE}/Do{ALL.index(name)}"


def _guard(name: str) -> ClientGuard:
    hedge = Hedge() if name in (SYNC_HEDGED, AIO_HEDGED) else None
    retry = Retry(_ATTEMPTS, ["UNAVAILABLE"], _BACKOFF)
    return ClientGuard({method_of(name): ClientPolicy(retry=retry, hedge=hedge)})


def _balanced(name: str, addresses: list[str]) -> tuple[str, list[tuple[str, Any]]]:
    return f"ipv4:{','.join(addresses)}", [("grpc.service_config", json.dumps(_CONFIGS[name]))]


async def _open(name: str, addresses: list[str], stack: AsyncExitStack) -> _Send:
    channel: Any
    if name == KIT:
        return await _open_kit(addresses, stack)
    if name.startswith(SYNC):
        channel = stack.enter_context(_guard(name).channel(addresses))
        grpc.channel_ready_future(channel).result(30)
    else:
        if name.startswith(AIO):
            channel = _guard(name).aio_channel(addresses)
        else:
            beneath = []
            if name == HEDGE_PYTHON:
                config = importlib.import_module("hedge").HedgeConfig(estimated_rps=120)
                beneath = [importlib.import_module("hedge.interceptor").HedgedUnaryInterceptor(config)]
            channel = grpc.aio.insecure_channel(*_balanced(name, addresses), interceptors=beneath)
        await stack.enter_async_context(channel)
        await asyncio.wait_for(channel.channel_ready(), 30)
    stub = channel.unary_unary(method_of(name))
    return lambda timeout: stub(b"", timeout=timeout)


async def _open_kit(addresses: list[str], stack: AsyncExitStack) -> _Send:
    """As its factory builds it: round robin, with retries and a quarantine after UNAVAILABLE."""
    kit = importlib.import_module("grpc_client_kit")
    off = ("target", "balancer", "health_checker", "pool", "timeout", "circuit_breaker", "metrics_registry")
    settings = SimpleNamespace(
        **dict.fromkeys((*off, "tracing_enabled", "metrics_enabled", "logging_enabled")),
        targets=addresses,
        insecure=True,
        retry=kit.RetryConfig(_ATTEMPTS, _BACKOFF, retryable_codes=set(_RETRIED)),
    )

    class Stub:
        def __init__(self, channel: Any) -> None:
            self.do = channel.unary_unary(method_of(KIT))

    client = (await stack.enter_async_context(kit.GrpcClientFactory(settings))).create_client(Stub)

    async def send(timeout: float) -> None:
        async with client as stub:
            await stub.do(b"", timeout=timeout)

    return send


def connect(name: str, ports: Sequence[int]) -> None:
    stack = AsyncExitStack()
    _opened.append((name, on_loop(_open(name, [*map(address, ports)], stack)), stack))
    gc.collect()
    gc.freeze()


def run(began: float, planned: Sequence[float]) -> list[Call]:
    """Sends the calls, waits for them all and closes the channel."""
    name, send, stack = _opened.pop()
    try:
        return (
            run_sync(send, began, planned)
            if name.startswith(SYNC)
            else on_loop(run_aio(send, began, planned))
        )
    finally:
        on_loop(stack.aclose())


def _ended(began: float, at: float, late: float, error: Any) -> Call:
    took = time.monotonic() - began - at
    code = error.code().name if hasattr(error, "code") else "UNKNOWN" if error else "OK"
    return Call(
        round(at, 5), round(late, 5), round(took, 5), "LATE" if code == "OK" and took > DEADLINE else code
    )


def run_sync(send: _Send, began: float, planned: Sequence[float]) -> list[Call]:
    def call(at: float) -> Call:
        late = time.monotonic() - began - at
        try:
            send(DEADLINE - late)
        except grpc.RpcError as error:
            return _ended(began, at, late, error)
        return _ended(began, at, late, None)

    with ThreadPoolExecutor(400) as threads:
        futures = []
        for at in planned:
            time.sleep(max(0.0, began + at - time.monotonic()))
            futures.append(threads.submit(call, at))
    return [future.result() for future in futures]


async def run_aio(send: _Send, began: float, planned: Sequence[float]) -> list[Call]:
    async def call(at: float) -> Call:
        late = time.monotonic() - began - at
        try:
            await send(DEADLINE - late)
        except Exception as error:  # grpc-client-kit has errors of its own
            return _ended(began, at, late, error)
        return _ended(began, at, late, None)

    tasks: list[Awaitable[Call]] = []
    for at in planned:
        await asyncio.sleep(began + at - time.monotonic())
        tasks.append(asyncio.create_task(call(at)))
    return list(await asyncio.gather(*tasks))
