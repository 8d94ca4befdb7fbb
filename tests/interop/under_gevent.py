"""A program under real gevent: `python -m tests.interop.under_gevent ORDER`. It prints each check it passes.

ORDER says what comes before gevent's patch: `nothing`, the `imports`, or the `guards` too. With the last, the
process forks and then patches, as a worker of `gunicorn --preload -k gevent` does.
"""

import faulthandler
import importlib
import os
import pkgutil
import sys
import threading
import time

import gevent
import greenlet
from gevent import monkey

order = sys.argv[1]
if order == "nothing":
    monkey.patch_all()

import grpc  # noqa: E402
import grpc.experimental.gevent  # noqa: E402
from google.protobuf.wrappers_pb2 import StringValue  # noqa: E402

held, held_across_a_switch = set(), set()
native_lock = threading.Lock


class WatchedLock:
    """An unpatched lock that is held while greenlets switch freezes the process once another one wants it."""

    def __init__(self, maker):
        self._lock, self.maker = native_lock(), maker
        self.acquire, self.release, self.locked = self._lock.acquire, self._lock.release, self._lock.locked

    def __enter__(self):
        self._lock.acquire()
        held.add(self)

    def __exit__(self, *_):
        held.discard(self)
        self._lock.release()


def watched_if_ours():
    maker = sys._getframe(1).f_globals["__name__"]
    return WatchedLock(maker) if maker.startswith("interceptors") else native_lock()


if order != "nothing":
    threading.Lock = watched_if_ours

import interceptors  # noqa: E402
from interceptors import (  # noqa: E402
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    RateLimit,
    Retry,
    ServerGuard,
    ServerPolicy,
    Shed,
    _threads,
)
from interceptors.idempotency import Deduplicator  # noqa: E402

MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(interceptors.__path__, "interceptors.")
    if not found.name.endswith("__main__") and ".outbox" not in found.name
]
WAIT = 20
Code = grpc.StatusCode


def make_guards():
    retry = Retry(codes=["UNAVAILABLE"], initial_backoff=0.01)
    outbound = ClientGuard(
        {
            "a.Flaky": ClientPolicy(retry=retry),
            "a.Narrow": ClientPolicy(bulkhead=Bulkhead(1, 20)),
            "a.Paced": ClientPolicy(rate_limit=RateLimit(50, burst=1)),
        }
    )
    inbound = ServerGuard(
        {
            "a.Walled": ServerPolicy(bulkhead=Bulkhead(2, 20)),
            "a.Shed": ServerPolicy(shed=Shed()),
            "a.Full": ServerPolicy(bulkhead=Bulkhead(1, 0)),
        }
    )
    return (
        outbound,
        inbound,
        Deduplicator(["a.Keyed/Call"], lease=0.3, scope=lambda _: "me"),
    )


guards = make_guards() if order == "guards" else None
if order == "guards" and (child := os.fork()):
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
faulthandler.dump_traceback_later(2 * WAIT, exit=True)  # from a real thread, so it shows where a freeze is
threading.Lock = native_lock
if order != "nothing":
    monkey.patch_all()
grpc.experimental.gevent.init_gevent()
greenlet.settrace(lambda *_: held_across_a_switch.update(lock.maker for lock in held))
outbound, inbound, deduplicator = guards or make_guards()

visits = []
hold = threading.Event()


def handle(request, context):
    visits.append(request.value)
    if request.value.startswith("flaky") and visits.count(request.value) == 1:
        context.abort(Code.UNAVAILABLE, "")
    if request.value == "hold":
        hold.wait(WAIT)
    time.sleep(0.5 if request.value in ("keyed", "last") else 0.01)
    if request.value == "last":
        print("exit")
    return request


def stream(request, context):
    yield handle(request, context)


CODING = (StringValue.FromString, StringValue.SerializeToString)
handlers = {
    "Call": grpc.unary_unary_rpc_method_handler(handle, *CODING),
    "Stream": grpc.unary_stream_rpc_method_handler(stream, *CODING),
}
services = [
    grpc.method_handlers_generic_handler(f"a.{name}", handlers)
    for name in ("Flaky", "Narrow", "Paced", "Walled", "Shed", "Full", "Keyed")
]
server = grpc.server(
    inbound.executor(max_workers=8), services, [inbound.interceptor(), deduplicator.interceptor()]
)
plain = grpc.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
channel = outbound.intercept(plain)
server.start()


def call(service, through=channel):
    return through.unary_unary(f"/a.{service}/Call", *reversed(CODING))


def start(service, text="", through=channel, timeout=WAIT, **options):
    return call(service, through).future(StringValue(value=text), timeout=timeout, **options)


def check(function):
    function()
    print(function.__name__, flush=True)


@check
def retries():
    assert start("Flaky", "flaky future").result().value == "flaky future"
    assert call("Flaky")(StringValue(value="flaky call"), timeout=WAIT).value == "flaky call"
    responses = channel.unary_stream("/a.Flaky/Stream", *reversed(CODING))(StringValue(value="flaky stream"))
    assert len([*responses]) == 1
    assert len(visits) == 6


@check
def waits():
    for service in ("Narrow", "Paced", "Walled", "Shed"):
        assert {future.code() for future in [start(service) for _ in range(4)]} == {Code.OK}
        blocking = [gevent.spawn(call(service), StringValue(), timeout=WAIT) for _ in range(4)]
        assert [each.get() for each in blocking] == [StringValue()] * 4


@check
def refusals():
    holders = [start(service, "hold") for service in ("Narrow", "Walled", "Walled", "Full")]
    while visits.count("hold") < len(holders):
        time.sleep(0.01)
    for service in ("Narrow", "Walled"):
        assert start(service, timeout=0.1).code() in (Code.DEADLINE_EXCEEDED, Code.RESOURCE_EXHAUSTED)
    assert {future.code() for future in [start("Full", "", plain) for _ in range(50)]} == {
        Code.RESOURCE_EXHAUSTED
    }
    hold.set()
    assert {holder.code() for holder in holders} == {Code.OK}


@check
def deduplication():
    """The handler takes longer than its lease, so that is renewed."""
    twins = [start("Keyed", "keyed", metadata=[("idempotency-key", "k")]) for _ in range(3)]
    assert [twin.result().value for twin in twins] == ["keyed"] * 3
    assert visits.count("keyed") == 1


@check
def thread_locals():
    _threads.local().mark = 1
    assert not gevent.spawn(lambda: hasattr(_threads.local(), "mark")).get()


@check
def bindings():
    """No module keeps anything that gevent has since replaced, nor an instance or a subclass of it."""
    replaced = [
        old
        for name in ("threading", "_thread", "queue", "time", "select", "socket")
        for attribute, old in monkey.saved.get(name, {}).items()
        if old is not getattr(sys.modules[name], attribute, None) and callable(old)
    ]
    kinds = tuple(old for old in replaced if isinstance(old, type) and old is not native_lock)
    for module in MODULES:
        for name, value in vars(module).items():
            stale = any(value is old for old in replaced) or isinstance(value, kinds)
            assert not stale and not (isinstance(value, type) and issubclass(value, kinds)), (module, name)
    assert not held_across_a_switch


last = start("Walled", "last")
while "last" not in visits:
    time.sleep(0.01)
