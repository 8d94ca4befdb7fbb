"""Random scripts that a caller and a handler play in step, so that no race decides what either sees."""

import asyncio
import contextlib
import random
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass

import grpc

SERVERS = ("sync", "aio", "plain")
# `aio` is `intercept` on an aio channel. For `aio_above`, that channel has an interceptor, guarded or not.
CLIENTS = ("intercept", "interceptor", "aio", "aio_above", "aio_interceptors")
SHAPES = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
CALLER_ENDINGS = ("cancel", "cancel_at_once", "cancel_waiter", "drop", "close", "bad_iterator", "time_out")
PATIENCE = 20

ERRORS = [code for code in grpc.StatusCode if code is not grpc.StatusCode.OK]
CRASHES = (ValueError("bad"), KeyError("k"), TimeoutError("slow"), grpc.RpcError("bare"), OSError(5, "é"))


@dataclass(frozen=True)
class Script:
    seed: int
    server: str
    client: str
    shape: str
    style: str  # how the caller calls: call, with_call, future, iterate or read_write
    handler_style: str  # iterate or read_write
    options: dict
    steps: tuple  # of (name, value)
    ending: str
    code: grpc.StatusCode
    details: str
    trailers: tuple
    crash: Exception

    @property
    def streams_requests(self):
        return self.shape.startswith("stream")

    @property
    def streams_responses(self):
        return self.shape.endswith("stream")

    @property
    def on_loop(self):
        return self.client.startswith("aio")

    @property
    def caller_ends(self):
        return self.ending in CALLER_ENDINGS


def _metadata(rng):
    def pair():
        key = rng.choice(["a", "b", "x-tenant", "authorization", "a-bin", "b-bin"])
        size = rng.choice([0, 1, 12])
        return key, rng.randbytes(size) if key.endswith("-bin") else "".join(rng.choices("az09,=%", k=size))

    return tuple(pair() for _ in range(rng.choice([0, 1, 2, 6])))


def _message(rng):
    return rng.randbytes(rng.choice([0, 1, 20, 20, 70_000]))


def _steps(rng, shape, client, style):
    names = ["trailers"] * rng.choice([0, 0, 1, 2])
    if shape.startswith("stream"):
        names += ["request"] * rng.randrange(4)
    if shape.endswith("stream"):
        names += ["response"] * rng.randrange(4)
    rng.shuffle(names)
    if rng.random() < 0.5:
        at = rng.randint(0, names.index("response") if "response" in names else len(names))
        early = style not in ("call", "with_call") and shape != "unary_unary"  # these get them at the end
        awaited = rng.random() < 0.6 or client.startswith("aio")  # there a status can overtake them
        names.insert(at, "awaited_headers" if early and awaited else "headers")
    if shape.startswith("stream") and rng.random() < 0.6:
        names.append("half_close")
    return tuple(
        (name, _message(rng) if name in ("request", "response") else _metadata(rng)) for name in names
    )


def _endings(shape, server, client, style, steps):
    endings = ["return"] * 3 + ["abort", "abort", "set_code", "set_details", "crash", "set_code_and_crash"]
    if server != "plain":
        endings += ["abort_with_status", "caught_abort"]
    if server == "aio":
        endings += ["abort_with_trailers"]
    if server == "sync":
        endings += ["unserializable"]
    if style not in ("call", "with_call"):
        endings += ["cancel", "cancel", "cancel_at_once", "cancel_waiter", "close"]
        if client.startswith("aio"):
            endings += ["time_out", "close_with_grace"]
        else:
            endings += ["drop"]  # grpcio's own tasks keep an aio call alive
    if shape.startswith("stream") and style != "read_write" and "half_close" not in dict(steps):
        endings += ["bad_iterator"]
    return endings


def make(seed, server, client, shape):
    rng = random.Random(f"{seed} {server} {client} {shape}")
    if client.startswith("aio"):
        style = rng.choice(["iterate", "read_write"])
    else:
        style = (
            "iterate" if shape.endswith("stream") else rng.choice(["call", "with_call", "future", "future"])
        )
    steps = _steps(rng, shape, client, style)
    ending = rng.choice(_endings(shape, server, client, style, steps))
    if ending in CALLER_ENDINGS:  # headers that nobody waits for would race with the end
        steps = tuple(step for step in steps if step[0] != "headers" and ending != "cancel_at_once")
    elif shape.endswith("stream") and ending in ("return", "set_code"):
        steps += (("unread_response", b"read after the end"),) * rng.randrange(3)
    options = {
        "timeout": rng.choice([None, 600]),
        "metadata": rng.choice([tuple, list])(_metadata(rng)),
        "wait_for_ready": rng.choice([None, True]),
        "compression": rng.choice([None, grpc.Compression.Gzip]),
    }
    return Script(
        seed=seed,
        server=server,
        client=client,
        shape=shape,
        style=style,
        handler_style=rng.choice(["iterate", "read_write"]) if server == "aio" else "iterate",
        options={name: value for name, value in options.items() if rng.random() < 0.7},
        steps=steps,
        ending=ending,
        code=rng.choice([*ERRORS, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNAVAILABLE]),
        details=rng.choice(["", "no", "naïve 100%\n"]),
        trailers=_metadata(rng),
        crash=rng.choice(CRASHES),
    )


class Stuck(Exception):
    """A cue never came."""


class Cue:
    """An event that threads and tasks can both wait for."""

    def __init__(self):
        self._future = Future()

    def give(self, *_):
        with contextlib.suppress(InvalidStateError):
            self._future.set_result(None)

    def block(self):
        if not wait([self._future], PATIENCE).done:
            raise Stuck

    async def wait(self, on_loop):
        if not on_loop:
            self.block()
        elif not (await asyncio.wait([asyncio.wrap_future(self._future)], timeout=PATIENCE))[0]:
            raise Stuck


class Play:
    """One performance of a script, and what each side saw of it."""

    def __init__(self, script):
        self.script = script
        self.caller_saw, self.handler_saw = [], []
        self.caller_ready, self.caller_done = Cue(), Cue()
        self.handler_ready, self.handler_done = Cue(), Cue()


async def settled(value):
    """Lets one coroutine speak both APIs. With the sync one it never suspends, so `finish` can run it."""
    return await value if asyncio.iscoroutine(value) else value


def finish(awaitable):
    try:
        awaitable.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a sync script suspended")
