"""Closing a channel: with calls that wait, and in a signal handler."""

import signal
import threading

import grpc
import pytest

from interceptors import Bulkhead, ClientGuard, ClientPolicy, RateLimit, Retry
from tests.support.components import eventually, free_port
from tests.support.rig import SHAPES, WAIT, Abort, Code

METHOD = "/rig.Service/UU"


@pytest.mark.parametrize("shape", SHAPES)
def test_closing_ends_calls_that_wait_for_a_rate_limit(rig, shape):
    client = rig.client(rig.server(), {"*": ClientPolicy(rate_limit=RateLimit(per_second=0.01))})
    assert client.call(shape).code is Code.OK
    waiting = client.start(shape, timeout=600)
    client.close()
    assert waiting.result().code is Code.CANCELLED


def test_closing_ends_a_blocking_call_that_waits_for_a_slot_that_another_channel_holds(rig):
    server = rig.server(rig.holding()[0])
    guard = ClientGuard({"*": ClientPolicy(bulkhead=Bulkhead(1, max_queue=1, max_wait=600))})
    with guard.channel(server.target) as busy, guard.channel(server.target) as channel:
        held = busy.unary_unary(METHOD).future(b"")
        server.visited(1)
        threading.Thread(target=lambda: (eventually(lambda: channel._waiting.calls), channel.close())).start()
        with pytest.raises(grpc.RpcError) as raised:
            channel.unary_unary(METHOD)(b"")
        assert raised.value.code() is Code.CANCELLED and not held.done() and not channel._waiting.calls


def test_closing_ends_a_backoff_with_the_last_error(rig):
    def unavailable(visit):
        raise Abort(Code.UNAVAILABLE, trailers=(("grpc-retry-pushback-ms", "25000"),))

    guard = ClientGuard({"*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"]))})
    with guard.intercept(grpc.insecure_channel(rig.server(unavailable).target)) as channel:
        future = channel.unary_unary(METHOD).future(b"", timeout=600)
        eventually(lambda: channel._waiting.calls)
    assert future.exception(WAIT).code() is Code.UNAVAILABLE


@pytest.mark.parametrize("in_flight", [0, 3])
def test_a_signal_handler_may_close_a_channel_while_its_thread_chooses_a_replica(rig, in_flight):
    server = rig.server(rig.holding()[0])
    channel = ClientGuard().channel(server.target)
    grpc.channel_ready_future(channel).result(WAIT)
    futures = [channel.unary_unary(METHOD).future(b"") for _ in range(in_flight)]
    before = signal.signal(signal.SIGUSR1, lambda *_: channel.close())
    (replica,) = channel._pool.members.replicas
    ask, main = replica.ask_code, threading.current_thread()

    def interrupted():
        if threading.current_thread() is main:
            replica.ask_code = ask
            signal.raise_signal(signal.SIGUSR1)
        return ask()

    replica.ask_code = interrupted
    try:
        with pytest.raises((ValueError, grpc.RpcError), match="closed"):
            channel.unary_unary(METHOD)(b"")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert all(future.code() is Code.CANCELLED for future in futures)
    with pytest.raises(ValueError, match="closed"):
        channel.unary_unary(METHOD)(b"")


def test_futures_that_wake_together_share_a_few_threads():
    before, ended = threading.active_count(), threading.Semaphore(0)
    with ClientGuard().channel(f"127.0.0.1:{free_port()}") as channel:
        for _ in range(1000):
            future = channel.unary_unary(METHOD).future(b"", wait_for_ready=True)
            future.add_done_callback(lambda _: ended.release())
    assert all(ended.acquire(timeout=WAIT) for _ in range(1000))
    assert threading.active_count() < before + 100


def test_a_close_that_interrupts_a_blocking_send_stays_on_its_thread(rig, monkeypatch):
    """That thread may hold a lock of grpcio's, which it alone can take again."""
    inner, threads = grpc.insecure_channel(rig.server().target), []
    channel, close = ClientGuard().intercept(inner), inner.close
    monkeypatch.setattr(inner, "close", lambda: (threads.append(threading.current_thread()), close()))
    with pytest.raises(ValueError, match="closed"):
        channel.unary_unary(METHOD, lambda request: channel.close() or request)(b"")
    assert threads == [threading.current_thread()]
