"""Keeps the guarded chain up, for grpcurl and for dashboards."""

from __future__ import annotations

import asyncio
import signal
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import grpc

from interceptors import Bulkhead, ClientPolicy, Fallback, RateLimit, ServerPolicy

from .chain import Chain
from .generated import shop_pb2 as shop
from .generated import shop_pb2_grpc as rpc
from .load import Client, Traffic
from .plan import CAPACITY, CHANNEL_OPTIONS, WORKERS, DemoError, Guarded, Plan, Relayed
from .wiring import stub


def _unknown_stock(request: object, error: object) -> shop.Stock:
    return shop.Stock()


_PLAN = Plan(
    client=Guarded(outbound={"demo.Gateway/Browse": ClientPolicy(fallback=Fallback(_unknown_stock))}),
    a=Guarded(),
    b=Guarded(outbound={"demo.Payments": ClientPolicy(idempotency_key=True)}),
    c=Guarded(
        inbound={
            "demo.Inventory": ServerPolicy(bulkhead=Bulkhead(WORKERS)),
            "demo.Catalog": ServerPolicy(rate_limit=RateLimit(20)),
        },
        deduplicate=("demo.Payments/Charge",),
    ),
)

_SERVICES = {
    "A": "aio   demo.Gateway",
    "B": "sync  demo.Orders",
    "C": "sync  demo.Inventory demo.Catalog demo.Assistant demo.Payments",
}

# Each phase is its name, its seconds and its traffic. The outage outlasts an export of the metrics.
_STEADY = Traffic(0, 0, 20)
_PHASES = [
    ("healthy", 2, [_STEADY, replace(_STEADY, rate=5, method="Pay")]),
    ("no deadline", 1, [replace(_STEADY, deadline=None)]),
    ("a deadline that runs out at B", 1, [_STEADY, replace(_STEADY, rate=4, delay_at_b=0.6)]),
    ("C flaky", 2, [replace(_STEADY, failure_rate=0.2)]),
    (
        "C overloaded",
        5,
        [replace(_STEADY, rate=2.5 * CAPACITY), replace(_STEADY, rate=30, method="Describe")],
    ),
    ("C down, breaker open", 5, [replace(_STEADY, failure_rate=1.0)]),
    ("recovery", 4, [_STEADY]),
]


async def serve(chain: Chain, port: int, load: float | None) -> None:
    plan = replace(_PLAN, port=port, live_status=True)
    if not load:
        return await _serve(chain, plan, None)
    from .events import mock_broker  # slow to load, and only here so that the outbox's metrics move too

    with mock_broker() as broker:
        await _serve(chain, replace(plan, events=Relayed(broker, key="serve")), load)


async def _serve(chain: Chain, plan: Plan, load: float | None) -> None:
    addresses = await chain.start(plan)
    for hop, address in addresses.items():
        print(f"{hop}  {address}  {_SERVICES[hop]}")
    print(f"\nTry:  grpcurl -plaintext -max-time 0.5 {addresses['A']} demo.Gateway/Browse")
    print(f"      python -m interceptors status {addresses['B']}")
    print("Ctrl-C stops the chain, and SIGTERM drains it.", flush=True)
    try:
        await asyncio.gather(chain.watch(), *([_send_load(addresses, load)] if load else []))
    except asyncio.CancelledError as cancelled:
        if cancelled.args == (signal.SIGTERM,):
            with suppress(DemoError):  # a hop that got the signal too may have gone already
                await chain.drain()
        raise


async def _send_load(addresses: dict[str, str], seconds: float) -> None:
    async with AsyncExitStack() as stack:
        client = await Client.connect(stack, _PLAN.client, addresses)
        while seconds > 0:
            await _send_bad_deadline(addresses["A"])
            for name, length, traffic in _PHASES:
                if seconds <= 0:
                    break
                phase = [replace(kind, end=min(length, seconds)) for kind in traffic]
                calls = await client.send(phase, time.time())
                good = sum(call.answered and not call.degraded for call in calls)
                print(f"load: {name}: {good} of {len(calls)} calls answered in full", flush=True)
                seconds -= length
    print("load: finished; the chain is still up", flush=True)


async def _send_bad_deadline(address: str) -> None:
    """A caller that sends its absolute deadline in the wrong unit."""
    async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        metadata = [("x-request-deadline", str(int(time.time()) + 5))]
        with suppress(grpc.aio.AioRpcError):
            await stub(rpc.GatewayStub, channel).Browse(shop.Item(), timeout=5, metadata=metadata)
