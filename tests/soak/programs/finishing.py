"""Exits while a user's code runs under a guard, and prints what then happens, in order."""

import atexit
import itertools
import multiprocessing
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures import thread as pools

import grpc

from interceptors import Bulkhead, ClientGuard, ClientPolicy, Fallback, ServerGuard, ServerPolicy, Shed
from tests.support.components import eventually

case = sys.argv[1]
LIMITED = ServerPolicy(shed=Shed()) if "shed" in sys.argv else ServerPolicy(bulkhead=Bulkhead(1, 2000))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
handlers_run = itertools.count(1)
inside, exiting = threading.Event(), threading.Event()
atexit.register(print, "atexit\n", end="")  # one write, so that no other thread's line splits it
threading._register_atexit(exiting.set)  # the last to be registered is the first to run


def outlive(request=None, context=None):
    inside.set()
    exiting.wait()
    time.sleep(0.3)  # an exit that does not wait is over by then
    print("finished")
    return b""


def brief(request, context):
    inside.set()
    print("began\n", end="")
    time.sleep(0.05)
    print("ended\n", end="")
    return b""


def after_exit(request, context):
    exiting.wait()
    return brief(request, context)


def stuck_after_the_first(request, context):
    if inside.is_set():
        eventually(lambda: pools._shutdown)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Event().wait()
    return after_exit(request, context)


def calling_its_service(request, context):
    """Once the exit has begun, the second handler calls its own service."""
    eventually(lambda: pools._shutdown)
    if next(handlers_run) == 2:
        print(channel.unary_unary("/a.B/C").future(b"", timeout=20).code().name)
    return brief(request, context)


def keep_calling(method):
    while method.future(b"").code() is grpc.StatusCode.OK:
        pass


def serve(method, behavior, policy):
    global guard, server, channel
    service, name = method.split("/")
    guard = ServerGuard({service: policy})
    handlers = {name: grpc.unary_unary_rpc_method_handler(behavior)}
    services = [grpc.method_handlers_generic_handler(service, handlers)]
    server = grpc.server(ThreadPoolExecutor(1), services, [guard.interceptor()])
    channel = grpc.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    return channel.unary_unary(f"/{method}")


def queue_up(behavior):
    global calls
    method = serve("a.B/C", behavior, LIMITED)
    calls = [method.future(b"") for _ in range(6)]
    eventually(lambda: guard.snapshot()["compartments"].get("a.B", {}).get("waiting") == 5)
    return method


def child():
    queue_up(lambda *call: (eventually(lambda: pools._shutdown), brief(*call))[1])


if case in ("bulkhead", "shed", "health"):
    method = serve("grpc.health.v1.Health/Check" if case == "health" else "a.B/C", outlive, LIMITED)
    call = method.future(b"")
    inside.wait()
    call.cancel()
    server.stop(0)
elif case == "traffic":
    method = serve("a.B/C", brief, LIMITED)
    for _ in range(8):
        threading.Thread(target=keep_calling, args=(method,), daemon=True).start()
    inside.wait()
elif case in ("queue", "queue_and_thread"):
    method = queue_up(after_exit)
    atexit.register(lambda: print(*(call.code().name for call in [*calls, method.future(b"")])))
    if case == "queue_and_thread":
        threading.Thread(target=threading.main_thread().join).start()
elif case == "interrupted":
    queue_up(stuck_after_the_first)
elif case in ("late_calls", "late_calls_and_process_pool"):
    if case == "late_calls_and_process_pool":  # its manager thread is no daemon
        processes = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        processes.submit(int).result()
    queue_up(calling_its_service)
elif case == "forked":
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
elif case == "client_callback":
    policy = ClientPolicy(fallback=Fallback(lambda *_: (inside.set(), threading.Event().wait())))
    serve("a.B/C", lambda _, c: c.abort(grpc.StatusCode.UNAVAILABLE, ""), ServerPolicy())
    call = ClientGuard({"a.B/C": policy}).intercept(channel).unary_unary("/a.B/C").future(b"")
    inside.wait()
