"""Random calls, as the load and every hop make them. An order tells each handler what to do."""

import asyncio
import json
import random
import threading

import grpc

from .policies import CALLER, SERVICE

SHAPES = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
# No plain def streams responses: when the caller of one leaves, grpcio can lose a pool thread for good.
AIO_METHODS = (
    *SHAPES,
    "plain_unary_unary",
    "plain_stream_unary",
    "write_unary_stream",
    "write_stream_stream",
)
METHODS = {"a": AIO_METHODS, "b": SHAPES, "c": AIO_METHODS, "d": AIO_METHODS}
REPLICAS = {"a": "a", "b": "b", "c": "cd"}  # the nodes that serve each backend


def nap(seconds):
    threading.Event().wait(seconds)  # libfaketime breaks time.sleep


class Call:
    """A call to the first node of `route`. A `calm` one asks for no fault and is not cancelled."""

    def __init__(self, seed, route, *, calm=False, method=None):
        rng = random.Random(seed)
        self.node = route[0]
        method = method or rng.choice(METHODS[self.node])
        self.method, self.shape = f"/{SERVICE}/{method}", "_".join(method.split("_")[-2:])
        order = {"seed": rng.getrandbits(32), "route": route[1:], "calm": calm}
        self.requests = [json.dumps(order).encode(), *[b"more"] * rng.randrange(3)]
        self.timeout = 5 if calm else rng.choice([None, 0.01, 0.05, 0.3, 1, 1, 1])
        self.metadata = ((CALLER, f"caller-{rng.randrange(4)}"),)
        self.leaves = None if calm or rng.random() < 0.8 else rng.choice(["cancel", "cancel", "drop"])
        self.leaves_after = rng.choice([0, 0.002, 0.01, 0.05])
        self.reads_first = rng.random() < 0.5
        self.style = rng.randrange(6)
        self.spread = rng.random() < 0.4

    def _start(self, start):
        request = iter(self.requests) if self.shape.startswith("stream") else self.requests[0]
        return start(request, timeout=self.timeout, metadata=self.metadata)

    def sync(self, channels):
        """Returns the responses, or None if it left. `channels` are the three kinds that `connect` makes."""
        method = getattr(channels[2 if self.spread else self.style % 2], self.shape)(self.method)
        streams = self.shape.endswith("stream")
        if not streams and not self.leaves and self.style < 4:
            return [self._start(method)]
        call = self._start(method if streams else method.future)
        if not self.leaves:
            return list(call) if streams else [call.result()]
        if streams and self.reads_first:
            next(call, None)
        nap(self.leaves_after)
        if self.leaves == "cancel":
            call.cancel()
        return None

    async def aio(self, channels):
        """`channels` are the three kinds that `connect` makes."""
        wrapped = self.spread or self.style < 4
        call = self._start(getattr(channels[2 if self.spread else not wrapped], self.shape)(self.method))

        async def responses():
            return [response async for response in call] if self.shape.endswith("stream") else [await call]

        if not self.leaves:
            try:
                return await responses()
            except asyncio.CancelledError:
                if asyncio.current_task().cancelling() or not self.shape.startswith("stream"):
                    raise
                # grpcio itself cancels a call that ends just as it sends the last request.
                raise grpc.aio.AioRpcError(grpc.StatusCode.CANCELLED, None, None) from None
            finally:
                if not wrapped:
                    call.cancel()  # with interceptors, grpcio can lose the cancellation of a reader
        reader = asyncio.create_task(responses() if self.reads_first else asyncio.sleep(0))
        try:
            await asyncio.sleep(self.leaves_after)
        finally:
            reader.add_done_callback(lambda done: done.cancelled() or done.exception())
            reader.cancel()
            call.cancel()
        return None


def connect(guard, backend, ports):
    """A backend's sync channels and its aio ones: the wrapper, interceptors, and one over its replicas."""
    targets = [f"127.0.0.1:{ports[node]}" for node in REPLICAS[backend]]
    options = [(f"grpc.{name}_reconnect_backoff_ms", 200) for name in ("initial", "max")]
    plain = grpc.insecure_channel(targets[0], options)
    sync = (
        guard.intercept(plain),
        grpc.intercept_channel(plain, guard.interceptor()),
        guard.channel(targets, options=options, connections=2),
    )
    aio = (
        guard.intercept(grpc.aio.insecure_channel(targets[0], options)),
        grpc.aio.insecure_channel(targets[0], options, interceptors=guard.aio_interceptors()),
        guard.aio_channel(targets, options=options, connections=2),
    )
    return sync, aio
