"""`Resume` through real servers. A request is an offset, and the responses count up from it."""

import asyncio
import contextlib
import gc
import queue
import random
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue, Int32Value

from interceptors import (
    Bulkhead,
    ClientPolicy,
    PolicyError,
    Resume,
    Retry,
    RetryBudget,
    ServerGuard,
    ServerPolicy,
    deadline,
)
from interceptors._client import retrying
from interceptors._client.stages import move
from interceptors._private import grpcio
from tests.replicas.fleet import Fleet
from tests.streams.tools import BIG, IDLE, ROOMY, Rig, handlers, serve
from tests.support.components import ROOT, eventually
from tests.support.rig import WAIT, Abort, Code, aio_interceptors

COUNT = 6
ALL = [b"%d" % number for number in range(COUNT)]
QUICK = Retry(initial_backoff=0.001)
NO_BUDGET = Retry(initial_backoff=0.001, budget=RetryBudget(ratio=0, min_per_second=0, burst=1))


@pytest.fixture(autouse=True)
def short_jitter(monkeypatch):
    monkeypatch.setattr(retrying, "_RESUME_JITTER", 0.002)


@pytest.fixture(params=["sync", "aio"])
def spread(request):
    with Rig(request.param, "sync") as rig:
        yield rig


def by_offset(request, last):
    return request if last is None else b"%d" % (int(last) + 1)


def resuming(function=by_offset, shape="US", **settings):
    return {f"rig.Service/{shape}": ClientPolicy(resume=Resume(function), **{"retry": QUICK, **settings})}


def counting(*each_gives, code=Code.UNAVAILABLE, trailers=()):
    """A handler whose visits give this many messages each and then fail. Later ones finish."""

    def handler(visit):
        rest = ALL[int(visit.requests[0]) :]
        if visit.number > len(each_gives):
            yield from rest
            return
        yield from rest[: each_gives[visit.number - 1]]
        raise Abort(code, f"failure {visit.number}", trailers)

    return handler


def offsets(*servers):
    return [int(visit.requests[0]) for server in servers for visit in server.visits]


class Reader:
    """Reads a call one message at a time."""

    iterates = False  # on aio

    def __init__(self, rig, client, shape="US", request=b"0", **options):
        self._rig, self._aio = rig, client.kind == "aio"
        request = iter([request]) if shape == "SS" and isinstance(request, bytes) else request
        self.call = self.do(lambda: client.stub(shape)(request, **options))

    def do(self, operation):
        async def on_loop():
            return await result if asyncio.iscoroutine(result := operation()) else result

        return self._rig.run(on_loop()) if self._aio else operation()

    def read(self):
        """A message, or the status once there are no more."""

        async def read():
            try:
                message = await (anext(aiter(self.call), None) if self.iterates else self.call.read())
                return message or await self.call.code()
            except (grpc.RpcError, asyncio.CancelledError):
                return await self.call.code()

        if self._aio:
            return self._rig.run(read())
        try:
            return next(self.call)
        except (grpc.RpcError, StopIteration):
            return self.call.code()

    def rest(self):
        messages = []
        while isinstance(message := self.read(), bytes):
            messages.append(message)
        return [*messages, message]


@pytest.mark.parametrize("shape", ["US", "SS"])
def test_the_caller_sees_one_stream(clients, sdk, shape):
    server, asked = clients.server(counting(2, 1, 3)), []

    def function(request, last):
        asked.append((request, last))
        return by_offset(request, last)

    client = clients.client(server, resuming(function, shape), **sdk.providers)
    outcome = client.call(shape, b"0", metadata=[("x-mine", "1")])
    assert (outcome.messages, outcome.code) == (ALL, Code.OK)
    assert asked == [(b"0", b"1"), (b"2", b"2"), (b"3", b"5")]
    assert [visit.metadata["x-mine"] for visit in server.visits] == ["1"] * 4
    assert sdk.point("guard.client.resumes", guard_reason="unavailable").value == 3
    assert sdk.span("CLIENT").attributes["guard.resumes"] == client.state(shape)["resumes"] == 3


@pytest.mark.parametrize("settings", [{"resume": None}, {"resume": Resume(by_offset), "enforce": False}])
def test_nothing_is_resumed_without_the_setting(clients, settings):
    server = clients.server(counting(2))
    outcome = clients.client(server, {"*": ClientPolicy(**settings)}).call("US", b"0")
    assert (outcome.messages, outcome.code, offsets(server)) == (ALL[:2], Code.UNAVAILABLE, [0])


@pytest.mark.parametrize("shape", ["UU", "SU"])
def test_a_single_response_is_never_resumed(clients, shape):
    server = clients.server(counting(0))
    outcome = clients.client(server, resuming(shape=shape)).call(shape, b"0")
    assert (outcome.code, offsets(server)) == (Code.UNAVAILABLE, [0])


@pytest.mark.parametrize("code", [Code.INTERNAL, Code.DEADLINE_EXCEEDED, Code.CANCELLED, Code.ABORTED])
def test_other_errors_end_the_stream(clients, code):
    server = clients.server(counting(2, code=code))
    outcome = clients.client(server, resuming(retry=Retry(codes=["ABORTED"]))).call("US", b"0")
    assert (outcome.messages, outcome.code, offsets(server)) == (ALL[:2], code, [0])


@pytest.mark.parametrize("gives", [0, 2])
@pytest.mark.parametrize("function", [lambda request, last: None, lambda request, last: 1 / 0])
def test_with_no_request_for_the_rest_the_caller_gets_the_original_error(clients, function, gives):
    server = clients.server(counting(gives, trailers=[("x-why", "this")]))
    client = clients.client(server, resuming(function, bulkhead=Bulkhead(1), retry=NO_BUDGET))
    outcome = client.call("US", b"0")
    assert (outcome.messages, outcome.code, outcome.details) == (ALL[:gives], Code.UNAVAILABLE, "failure 1")
    assert (outcome.error.code(), outcome.trailers["x-why"], offsets(server)) == (
        Code.UNAVAILABLE,
        "this",
        [0],
    )
    assert (client.state("US")["retry_budget"], client.state("US")["resumes"]) == (1, 0)
    assert client.call("US", b"0").messages == ALL


@pytest.mark.parametrize("rest", [2, False, Int32Value(value=2)])
def test_what_is_no_request_is_not_sent_for_the_rest(spread, caplog, rest):
    def handler(visit):
        yield ALL[0]
        raise Abort(Code.UNAVAILABLE)

    server = spread.server(handler)
    client = spread.client(server, resuming(lambda request, last: rest))
    stub = client.channel.unary_stream("/rig.Service/US", BytesValue.SerializeToString)
    client.stub = lambda shape: stub
    reader = Reader(spread, client, request=BytesValue(value=b"0"))
    assert (reader.read(), reader.read(), len(server.visits)) == (ALL[0], Code.UNAVAILABLE, 1)
    eventually(lambda: f"must return a BytesValue or None, not a {type(rest).__name__}" in caplog.text)


@pytest.mark.parametrize("function", [None, asyncio.sleep, lambda last: 0, lambda request, last, more: 0])
def test_a_function_that_could_never_be_called_is_refused_at_once(function):
    with pytest.raises(PolicyError, match="a plain function of the request and the last response"):
        Resume(function)


def test_a_retry_that_is_safe_anyway_does_not_ask_the_function(clients):
    server = clients.server(counting(0))
    policies = resuming(lambda request, last: None, retry=Retry(codes=["UNAVAILABLE"]))
    assert clients.client(server, policies).call("US", b"0").messages == ALL


def test_progress_resets_the_attempts(clients):
    server = clients.server(counting(1, 0, 0, 1, 0, 0, 1, 0, 0, 0))
    outcome = clients.client(server, resuming()).call("US", b"0")
    assert (outcome.messages, outcome.details) == (ALL[:3], "failure 10")
    assert offsets(server) == [0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_only_attempts_with_no_progress_cost_retry_budget(clients):
    server = clients.server(counting(1, 1, 0, 1, 1, 0))
    client = clients.client(server, resuming(retry=NO_BUDGET))
    outcome = client.call("US", b"0")
    assert (outcome.messages, outcome.details) == (ALL[:4], "failure 6")
    assert (client.state("US")["retry_budget"], client.state("US")["retries"]) == (0, 1)


def test_with_no_retry_each_progress_earns_one_attempt(clients):
    server = clients.server(counting(1, 1, 0))
    outcome = clients.client(server, resuming(retry=None)).call("US", b"0")
    assert (outcome.messages, outcome.details) == (ALL[:2], "failure 3")


def test_all_attempts_share_one_deadline(clients):
    def handler(visit):
        yield visit.requests[0]
        time.sleep(0.05)
        raise Abort(Code.UNAVAILABLE)

    server = clients.server(handler)
    with deadline.after(1):
        outcome = clients.client(server, resuming()).call("US", b"0")
    assert outcome.code in (Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE)
    assert 2 <= len(outcome.messages) <= 20 and server.visits[1].remaining < 0.96


@pytest.mark.parametrize("side", ["client", "server"])
def test_an_idle_stream_goes_on_at_another_replica(spread, side):
    never = spread.event()

    def handler(visit):
        yield from ALL[2:] if int(visit.requests[0]) else ALL[:2]
        int(visit.requests[0]) or never.wait(3 * WAIT)

    fleet = Fleet(spread)
    servers = fleet.servers(2, handler, {"*": ServerPolicy(idle_timeout=0.4 if side == "server" else None)})
    client = fleet.client(servers, resuming(idle_timeout=0.4 if side == "client" else None))
    assert client.call("US", b"0").messages == ALL
    assert sorted(offsets(server) for server in servers) == [[0], [2]]


def interrupt(fail):
    """Lets a handler fail, and waits until the client has planned the rest."""
    planned, delay = threading.Event(), retrying.Retries.delay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retrying.Retries, "delay", lambda *a, **k: (delay(*a, **k), planned.set())[0])
        fail.set()
        assert planned.wait(WAIT)


def interrupted(rig, policies, **options):
    """A stream that has given one message and then failed, while its caller is not reading."""
    fail = rig.event()

    def handler(visit):
        if visit.number > 1:
            yield from ALL[int(visit.requests[0]) :]
            return
        visit.context.send_initial_metadata([("x-visit", "1")])
        yield ALL[0]
        fail.wait(WAIT)
        raise Abort(Code.UNAVAILABLE)

    server = rig.server(handler)
    client = rig.client(server, {"*": ClientPolicy(bulkhead=Bulkhead(1)), **policies})
    reader = Reader(rig, client, **options)
    assert reader.read() == ALL[0]
    interrupt(fail)
    return server, client, reader


def test_a_stream_waits_for_its_reader_and_ends_once(clients):
    server, _, reader = interrupted(clients, resuming())
    ends = []
    reader.do(lambda: reader.call.add_done_callback(ends.append))
    assert dict(iter(reader.do(reader.call.initial_metadata)))["x-visit"] == "1"
    assert (reader.do(reader.call.done), ends, offsets(server)) == (False, [], [0])
    assert reader.rest() == [*ALL[1:], Code.OK]
    assert dict(iter(reader.do(reader.call.initial_metadata)))["x-visit"] == "1"
    assert len(eventually(lambda: ends)) == 1


def test_an_interrupted_stream_keeps_its_slot(clients):
    _, client, reader = interrupted(clients, resuming(bulkhead=Bulkhead(1, max_queue=0)))
    assert client.call("US", b"0").code == Code.RESOURCE_EXHAUSTED
    assert reader.rest() == [*ALL[1:], Code.OK]
    eventually(lambda: client.guard.snapshot()["compartments"]["rig.Service/US"]["in_use"] == 0)


def test_a_stream_that_has_given_nothing_keeps_its_slot_too(clients):
    """A quiet watch would else wait behind streams that its caller reads only after it."""
    fail = clients.event()

    def handler(visit):
        if visit.number == 1:
            fail.wait(WAIT)
            raise Abort(Code.UNAVAILABLE)
        yield from ALL[int(visit.requests[0]) :]

    server = clients.server(handler)
    client = clients.client(server, resuming(bulkhead=Bulkhead(1)))
    quiet = client.start("US", b"0")
    server.visited(1)
    client.start("US", b"5")
    eventually(lambda: client.guard.snapshot()["compartments"]["rig.Service/US"]["waiting"])
    fail.set()
    assert quiet.result().messages == ALL
    server.visited(3)
    assert offsets(server) == [0, 0, 5]


def test_a_stream_that_waits_for_its_reader_can_be_cancelled(clients):
    server, _, reader = interrupted(clients, resuming())
    assert reader.do(reader.call.cancel)
    assert (reader.rest(), offsets(server)) == ([Code.CANCELLED], [0])


def test_a_stream_that_waits_for_its_reader_ends_at_its_deadline(clients):
    server, _, reader = interrupted(clients, resuming(), timeout=1)
    eventually(lambda: reader.do(reader.call.done))
    assert (reader.do(reader.call.code), offsets(server)) == (Code.DEADLINE_EXCEEDED, [0])


@pytest.mark.parametrize("ask", ["code", "details", "trailing_metadata"])
@pytest.mark.parametrize("asks_first", [True, False])
def test_a_caller_that_has_read_its_last_message_gets_a_status(clients, ask, asks_first):
    fail = clients.event()

    def handler(visit):
        yield from ALL[int(visit.requests[0]) : 1]
        if visit.number < 3 and fail.wait(WAIT):
            raise Abort(Code.UNAVAILABLE)

    server = clients.server(handler)
    client = clients.client(server, resuming(bulkhead=Bulkhead(1)))
    reader = Reader(clients, client)
    assert reader.read() == ALL[0]
    if asks_first:
        threading.Timer(0.05, fail.set).start()
    else:
        interrupt(fail)
    clients.threads.submit(reader.do, getattr(reader.call, ask)).result(WAIT)
    assert (reader.do(reader.call.code), offsets(server)) == (Code.OK, [0, 1, 1])


def test_a_stream_that_waits_for_its_reader_ends_with_its_channel(clients):
    server, client, reader = interrupted(clients, resuming())
    client.close()
    if clients.client_kind in ("sync", "aio"):  # an interceptor does not see the channel
        eventually(lambda: reader.do(reader.call.done))
    assert (reader.read() in (Code.CANCELLED, Code.UNAVAILABLE), offsets(server)) == (True, [0])


def test_a_stream_that_is_dropped_between_attempts_ends(spread, sdk):
    server = spread.server(counting(1))
    reader = Reader(spread, spread.client(server, resuming(), **sdk.providers))
    assert reader.read() == ALL[0]
    assert server.visits[0].ended.wait(WAIT)
    del reader
    eventually(lambda: gc.collect() + 1 and sdk.ended("CLIENT"))
    assert offsets(server) == [0]


@pytest.mark.parametrize("shape", ["US", "SS"])
@pytest.mark.parametrize("cause", ["idle", "no progress"])
def test_a_stream_that_is_dropped_after_it_was_resumed_ends(spread, shape, cause):
    """Where grpcio leaves an aio two-way stream open, it keeps its slot until the server ends it."""
    stays_open = (spread.client_kind, shape) == ("aio", "SS") and not grpcio.DROPPING_CANCELS
    finish = spread.event()

    def handler(visit):
        if cause == "no progress" and visit.number == 2:
            raise Abort(Code.UNAVAILABLE)
        yield visit.requests[0]
        if cause == "no progress" and visit.number == 1:
            raise Abort(Code.UNAVAILABLE)
        (finish if stays_open else visit.ended).wait(3 * WAIT)

    server = spread.server(handler)
    idle_timeout = ROOMY if cause == "idle" else None
    client = spread.client(server, resuming(shape=shape, bulkhead=Bulkhead(1), idle_timeout=idle_timeout))
    reader = Reader(spread, client, shape)
    assert [reader.read(), reader.read()] == ALL[:2]
    dropped = weakref.ref(reader.call)
    del reader
    if stays_open:
        eventually(lambda: gc.collect() + 1 and dropped() is None)
        if cause != "idle":  # which may have ended it by now
            assert client.guard.snapshot()["compartments"]["rig.Service/SS"]["in_use"] == 1
        finish.set()
    eventually(lambda: gc.collect() + 1 and server.visits[-1].ended.is_set())
    eventually(lambda: client.guard.snapshot()["compartments"][f"rig.Service/{shape}"]["in_use"] == 0)


def test_an_aio_stream_that_is_dropped_unread_runs_on_and_is_not_resumed():
    with Rig("aio", "sync") as rig:
        fail, ran_on = rig.event(), rig.event()

        def handler(visit):
            if fail.wait(WAIT) and visit.context.is_active():
                ran_on.set()
            raise Abort(Code.UNAVAILABLE)

        server = rig.server(handler)
        client = rig.client(server, resuming(bulkhead=Bulkhead(1)))
        reader = Reader(rig, client)
        server.visited(1)
        dropped = weakref.ref(reader.call)
        del reader
        eventually(lambda: gc.collect() + 1 and dropped() is None)
        fail.set()
        assert ran_on.wait(WAIT)
        eventually(lambda: client.guard.snapshot()["compartments"]["rig.Service/US"]["in_use"] == 0)
        assert (client.state("US")["retries"], offsets(server)) == (0, [0])


def test_a_stream_that_a_handler_opened_is_resumed_after_that_handler(spread):
    client, opened = spread.client(spread.server(counting(1)), resuming()), []
    gateway = spread.server(lambda visit: opened.append(Reader(spread, client)) or b"ok")
    assert spread.client(gateway).call("UU").messages == [b"ok"]
    assert gateway.visits[0].ended.wait(WAIT)
    assert opened[0].rest() == [*ALL, Code.OK]


@pytest.mark.parametrize("shape", ["US", "SS"])
def test_it_works_over_an_interceptor_that_reduces_a_stream_to_its_messages(spread, shape):
    class Reducing(grpc.UnaryStreamClientInterceptor, grpc.StreamStreamClientInterceptor):
        def intercept_unary_stream(self, continuation, details, request):
            yield from continuation(details, request)

        intercept_stream_stream = intercept_unary_stream

    async def reduce(continuation, details, request):
        call = await continuation(details, request)
        return (message async for message in call)

    async def dial():
        return grpc.aio.insecure_channel(server.target, interceptors=aio_interceptors(reduce))

    server = spread.server(counting(2, 0, 2))
    client = spread.client(server, resuming(shape=shape))
    if client.kind == "aio":
        client.close()
        client.channel = client.guard.intercept(spread.run(dial()))
    else:
        client.channel = client.guard.intercept(grpc.intercept_channel(client.channel._channel, Reducing()))
    outcome = client.call(shape, b"0")
    assert (outcome.messages, outcome.code, offsets(server)) == (ALL, Code.OK, [0, 2, 2, 4])


def test_the_function_gets_the_request_as_it_was_sent(spread):
    seen = []

    def function(request, last):
        seen.append(list(request))
        request[0] = int(last) + 1
        return request

    client = spread.client(spread.server(counting(1, 1)), resuming(function))
    stub = client.channel.unary_stream("/rig.Service/US", lambda request: b"%d" % request[0])
    client.stub = lambda shape: stub
    reader = Reader(spread, client, request=(request := [0]))
    assert reader.read() == ALL[0]
    request[0] = 99
    assert (reader.rest(), seen) == ([*ALL[1:], Code.OK], [[0], [1]])


@pytest.mark.parametrize(
    "wrap", [lambda value: BytesValue(value=value), lambda value: SimpleNamespace(value=value)]
)
def test_the_function_gets_the_response_as_it_came(spread, wrap):
    fail = spread.event()

    def handler(visit):
        yield visit.requests[0]
        if visit.number == 1 and fail.wait(WAIT):
            raise Abort(Code.UNAVAILABLE)

    policies = resuming(lambda request, last: by_offset(request, last.value))
    client = spread.client(spread.server(handler), policies)
    stub = client.channel.unary_stream("/rig.Service/US", None, wrap)
    client.stub = lambda shape: stub
    reader = Reader(spread, client)
    reader.read().value = b"99"
    fail.set()
    assert reader.read().value == b"1"


@pytest.mark.parametrize("shape", ["US", "SS"])
@pytest.mark.parametrize("seed", range(3))
def test_the_seam_under_random_failures_moves_slow_readers_and_cancels(spread, monkeypatch, shape, seed):
    """Every replica seems to be leaving, so moves race with messages, failures and the end."""
    calm_at = time.monotonic() + WAIT / 4  # on a busy machine, each move could come before the next message
    monkeypatch.setattr(move, "_LOOK_EVERY", 0.004)
    monkeypatch.setattr(move, "_SPREAD", 0.02)
    monkeypatch.setattr(move._Connection, "should_be_left", lambda self, now: now < calm_at)
    count, rng = 12, random.Random(seed)
    expected = [b"%d" % number for number in range(count)]

    def handler(visit):
        own = random.Random(rng.random())
        for message in [*expected[int(visit.requests[0]) :], None]:
            if own.random() < 0.3:  # otherwise a failure follows the last message at once
                time.sleep(own.random() * 0.01)
            if own.random() < 0.2:
                raise Abort(Code.UNAVAILABLE)
            if message is not None:
                yield message

    fleet = Fleet(spread)
    retry = Retry(max_attempts=100, initial_backoff=0, budget=None)
    policies = resuming(shape=shape, retry=retry, breaker=None, bulkhead=Bulkhead(100))
    client = fleet.client(fleet.servers(2, handler), policies)

    def read(own):
        reader, got, slow = Reader(spread, client, shape), [], own.random() < 0.5
        reader.iterates = own.random() < 0.5
        canceller = threading.Timer(own.random() * 0.1, reader.do, [reader.call.cancel])
        if cancels := own.random() < 0.3:
            canceller.start()
        while isinstance(message := reader.read(), bytes):
            got.append(message)
            time.sleep(slow * own.random() * 0.01)
        if cancels:
            canceller.join()
        assert got == expected[: len(got)]
        assert (got, message) == (expected, Code.OK) or (cancels and message is not Code.OK)

    with ThreadPoolExecutor(4) as readers:
        list(readers.map(read, [random.Random(f"{seed} {number}") for number in range(20)]))
    assert client.state(shape)["resumes"] > 20
    eventually(lambda: client.guard.snapshot()["compartments"]["rig.Service/" + shape]["in_use"] == 0)
    eventually(lambda: not any(client.replicas("in_flight").values()))


# Drains


def held_streams(rig, count, function=by_offset):
    """Replicas whose streams give two messages and then wait, and a caller that has read those two."""
    release = rig.event()

    def handler(visit):
        offset = int(visit.requests[0])
        yield from ALL[offset:2]
        while not (offset or release.is_set() or visit.ended.wait(0.01)):
            pass
        yield from ALL[max(offset, 2) :]

    fleet = Fleet(rig)
    servers = fleet.servers(count, handler)
    client = fleet.client(servers, resuming(function, retry=NO_BUDGET))
    call = client.start("US", b"0")
    eventually(lambda: len(call.messages) == 2)
    return next(server for server in servers if server.visits), client, call, release


def test_a_stream_leaves_a_draining_replica_before_it_is_cut(spread):
    server, client, call, _ = held_streams(spread, 2)
    assert server.guard.drain(server.native, notice=0, grace=WAIT) == 0
    assert (call.result().messages, call.result().code) == (ALL, Code.OK)
    assert (client.state("US")["resumes"], client.state("US")["retry_budget"]) == (1, 1)
    assert not any(client.replicas("failures").values())


def test_a_stream_leaves_during_the_notice_once_another_call_has_seen_the_mark(spread):
    server, client, call, _ = held_streams(spread, 2)
    draining = spread.threads.submit(server.guard.drain, server.native, notice=3 * WAIT, grace=0)
    eventually(lambda: client.call("UU", b"2") and call.done())
    assert (call.result().messages, draining.done()) == (ALL, False)
    server.guard.drain(server.native, notice=0, grace=0)


@pytest.mark.parametrize(("replicas", "function"), [(1, by_offset), (2, lambda request, last: None)])
def test_a_stream_that_cannot_move_may_finish_where_it_is(spread, replicas, function):
    server, client, call, release = held_streams(spread, replicas, function)
    draining = spread.threads.submit(server.guard.drain, server.native, notice=0, grace=WAIT)
    eventually(lambda: client.replicas()[server.target] == "down")
    time.sleep(2 * (move._LOOK_EVERY + move._SPREAD))
    release.set()
    assert (call.result().messages, call.result().code, draining.result(WAIT)) == (ALL, Code.OK, 0)
    assert client.state("US")["resumes"] == 0


def moving(rig, on_trial):
    """A stream on a draining replica, which sends the rest once a trial has reached `on_trial` elsewhere."""
    tried, fleet = rig.event(), Fleet(rig)

    def handler(visit):
        if int(visit.requests[0]):
            tried.set()
            yield from on_trial(visit)
            return
        yield from ALL[:2]
        tried.wait(WAIT)
        yield from ALL[2:]

    servers = fleet.servers(2, handler)
    client = fleet.client(servers, resuming(retry=NO_BUDGET, bulkhead=Bulkhead(2)))
    call = client.start("US", b"0")
    eventually(lambda: len(call.messages) == 2)
    server = next(server for server in servers if server.visits)
    rig.threads.submit(server.guard.drain, server.native, notice=0, grace=WAIT)
    return servers, client, call


@pytest.mark.parametrize("code", [Code.RESOURCE_EXHAUSTED, Code.UNAVAILABLE, Code.NOT_FOUND])
def test_a_stream_whose_move_is_refused_finishes_where_it_is(spread, code):
    def refuse(visit):
        time.sleep(0.1)  # in which the first replica's messages arrive
        raise Abort(code)

    servers, client, call = moving(spread, refuse)
    assert (call.result().messages, call.result().code, sorted(offsets(*servers))) == (ALL, Code.OK, [0, 2])
    assert (client.state("US")["resumes"], client.state("US")["retry_budget"]) == (0, 1)
    eventually(lambda: client.guard.snapshot()["compartments"]["rig.Service/US"]["in_use"] == 0)
    eventually(lambda: not any(client.replicas("in_flight").values()))


@pytest.mark.parametrize("rest", [[b"other", b"words"], []])
def test_messages_that_come_during_a_move_give_way_to_the_rest(spread, rest):
    _, client, call = moving(spread, lambda visit: time.sleep(0.1) or rest)
    assert (call.result().messages, call.result().code) == ([*ALL[:2], *rest], Code.OK)
    assert client.state("US")["resumes"] == 1


def test_a_stream_that_sends_is_not_given_up_for_a_silent_trial(spread):
    never = spread.event()
    servers, _, call = moving(spread, lambda visit: never.wait(3 * WAIT) and [])
    assert (call.result().messages, call.result().code) == (ALL, Code.OK)
    assert all(server.visits[0].ended.wait(WAIT) for server in servers)


def test_a_quiet_stream_moves_if_it_is_not_refused(spread):
    release, fleet = spread.event(), Fleet(spread)

    def handler(visit):
        offset = int(visit.requests[0])
        yield from ALL[offset:2]
        while not (release.is_set() or visit.ended.wait(0.01)):
            pass
        yield from ALL[2:]

    servers = fleet.servers(2, handler)
    call = fleet.client(servers, resuming()).start("US", b"0")
    eventually(lambda: len(call.messages) == 2)
    server = next(server for server in servers if server.visits)
    assert server.guard.drain(server.native, notice=0, grace=WAIT) == 0
    release.set()
    assert (call.result().messages, call.result().code) == (ALL, Code.OK)


def test_a_stream_that_is_cut_during_its_trial_is_resumed(spread):
    tried, never, fleet = spread.event(), spread.event(), Fleet(spread)

    def handler(visit):
        if not int(visit.requests[0]):
            yield from ALL[:2]
            tried.wait(WAIT)
            raise Abort(Code.UNAVAILABLE)
        if not tried.is_set():
            tried.set()
            never.wait(3 * WAIT)
        yield from ALL[2:]

    servers = fleet.servers(2, handler)
    call = fleet.client(servers, resuming(retry=None)).start("US", b"0")
    eventually(lambda: len(call.messages) == 2)
    server, other = sorted(servers, key=lambda each: not each.visits)
    server.guard.drain(server.native, notice=0, grace=WAIT)
    assert (call.result().messages, call.result().code) == (ALL, Code.OK)
    assert other.visits[0].ended.wait(WAIT)


# Streams of requests


def subscription(rig, policies=None):
    """A server that echoes each request, and fails the visit when told to. The caller has sent one."""
    visits, fail = [], queue.SimpleQueue()

    def echo(requests, context):
        visits.append(got := [])
        for request in requests:
            got.append(request)
            yield request
            if fail.get(timeout=WAIT):
                context.abort(Code.UNAVAILABLE, "gone")

    _, target = serve(rig, ServerGuard(), handlers(SS=echo))
    client = rig.client(target, resuming(shape="SS"))
    if client.kind == "aio" and policies == "write":
        reader = Reader(rig, client, "SS", None)

        def send(request):
            reader.do(lambda: reader.call.write(request) if request else reader.call.done_writing())

    elif client.kind == "aio":
        waiting = asyncio.Queue()

        async def requests():
            while request := await waiting.get():
                yield request

        reader = Reader(rig, client, "SS", requests())

        def send(request):
            rig.loop.call_soon_threadsafe(waiting.put_nowait, request)

    else:
        sent = queue.SimpleQueue()
        reader, send = Reader(rig, client, "SS", iter(sent.get, None)), sent.put
        rig.stack.callback(send, None)
    send(b"0")
    return reader, send, fail.put, visits


@pytest.mark.parametrize("style", ["iterator", "write"])
def test_a_two_way_stream_with_one_request_is_resumed_and_stays_open(clients, style):
    reader, send, fails, visits = subscription(clients, style)
    for number in range(3):
        assert reader.read() == ALL[number]
        fails(number < 2)
    send(b"later")
    assert reader.read() == b"later"
    fails(False)
    send(None)
    assert (reader.read(), visits) == (Code.OK, [[b"0"], [b"1"], [b"2", b"later"]])


@pytest.mark.parametrize("style", ["iterator", "write"])
def test_a_two_way_stream_that_has_sent_more_is_not_resumed(clients, style):
    reader, send, fails, visits = subscription(clients, style)
    assert reader.read() == b"0"
    fails(False)
    send(b"later")
    assert reader.read() == b"later"
    fails(True)
    assert (reader.read(), visits) == (Code.UNAVAILABLE, [[b"0", b"later"]])


@pytest.mark.parametrize("style", ["iterator", "write"])
def test_a_request_that_is_sent_at_the_seam_is_never_silently_lost(clients, style):
    for pause in (0, 0.001, 0.05):
        reader, send, fails, visits = subscription(clients, style)
        assert reader.read() == b"0"
        for fail in (True, False, False):
            fails(fail)
        time.sleep(pause)
        with contextlib.suppress(grpc.RpcError):  # a write gets the stream's error too
            send(b"later")
        if (message := reader.read()) is not Code.UNAVAILABLE:
            assert (message, reader.read(), visits) == (b"1", b"later", [[b"0"], [b"1", b"later"]])
        reader.do(reader.call.cancel)


@pytest.mark.parametrize("end", ["idle", "deadline", "cancel", "task"])
def test_a_write_that_the_server_never_takes_ends_as_with_no_resume(end):
    async def write(client):
        call = client.stub("SS")(timeout=IDLE if end == "deadline" else None)
        stop = {"cancel": call.cancel, "task": asyncio.current_task().cancel}.get(end, bool)
        asyncio.get_running_loop().call_later(IDLE, stop)
        try:
            for _ in range(64):
                await call.write(BIG)
        except (grpc.RpcError, asyncio.CancelledError) as error:
            return isinstance(error, grpc.RpcError) and error.code(), await call.code()

    with Rig("aio", "sync") as rig:
        never = rig.event()
        _, target = serve(rig, ServerGuard(), handlers(SS=lambda *_: never.wait(3 * WAIT)))
        client = rig.client(target, resuming(shape="SS", idle_timeout=IDLE if end == "idle" else None))
        timed_out = end in ("idle", "deadline") and Code.DEADLINE_EXCEEDED
        assert rig.run(write(client)) == (timed_out, timed_out or Code.CANCELLED)


@pytest.mark.parametrize("reads", [False, True])
def test_a_write_that_meets_the_policys_timeout_names_it(reads):
    async def write(client):
        call = client.stub("SS")()
        reader = asyncio.gather(*[call.read()] if reads else [], return_exceptions=True)
        with pytest.raises(grpc.RpcError) as raised:
            for _ in range(64):
                await call.write(BIG)
        await reader
        return raised.value, await call.details()

    with Rig("aio", "sync") as rig:
        never = rig.event()
        _, target = serve(rig, ServerGuard(), handlers(SS=lambda *_: never.wait(3 * WAIT)))
        error, details = rig.run(write(rig.client(target, resuming(shape="SS", timeout=0.5))))
    assert (error.code(), error.details()) == (Code.DEADLINE_EXCEEDED, details)
    assert details.count("(the deadline was set by ClientPolicy.timeout = 0.5 s)") == 1


def test_a_request_iterator_that_raises_ends_the_call_as_with_no_guard(clients):
    def requests():
        yield b"0"
        raise ValueError

    server = clients.server()
    plain, guarded = clients.client(server, guard=None), clients.client(server, resuming(shape="SS"))
    assert guarded.call("SS", requests()).code == plain.call("SS", requests()).code != Code.OK


@pytest.mark.parametrize("value", ["true", '"offset"', '{ function = "tokens.rest" }'])
def test_check_explains_that_a_file_cannot_hold_it(tmp_path, value):
    (file := tmp_path / "guards.toml").write_text(f'[client."a.B/C"]\nresume = {value}\n')
    command = [sys.executable, "-m", "interceptors", "check", file]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 1
    assert "resume: needs a Python function" in run.stderr and "base=" in run.stderr
