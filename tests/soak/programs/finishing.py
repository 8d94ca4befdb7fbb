"""Exits while a user's code runs on one of the guards' threads, and prints what then happens, in order."""

import atexit
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from interceptors import Bulkhead, ClientGuard, ClientPolicy, Fallback, ServerGuard, ServerPolicy, Shed

case = sys.argv[1]
inside, exiting = threading.Event(), threading.Event()
atexit.register(print, "atexit")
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


def serve(method, behavior, policy):
    service, name = method.split("/")
    handlers = {name: grpc.unary_unary_rpc_method_handler(behavior)}
    services = [grpc.method_handlers_generic_handler(service, handlers)]
    server = grpc.server(ThreadPoolExecutor(1), services, [ServerGuard({"*": policy}).interceptor()])
    channel = grpc.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    return server, channel, channel.unary_unary(f"/{method}")


if case in ("bulkhead", "shed", "health"):
    policy = ServerPolicy(shed=Shed()) if case == "shed" else ServerPolicy(bulkhead=Bulkhead(1))
    server, channel, method = serve(
        "grpc.health.v1.Health/Check" if case == "health" else "a.B/C", outlive, policy
    )
    call = method.future(b"")
    inside.wait()
    call.cancel()
    server.stop(0)
elif case == "traffic":
    server, channel, method = serve("a.B/C", brief, ServerPolicy(bulkhead=Bulkhead(2, 2000)))
    calls = [method.future(b"") for _ in range(400)]
    inside.wait()
elif case == "served_by_a_thread":
    server, channel, method = serve("a.B/C", brief, ServerPolicy(bulkhead=Bulkhead(1)))
    threading.Thread(target=lambda: (threading.main_thread().join(), method(b"", timeout=20))).start()
elif case == "client_callback":
    policy = ClientPolicy(fallback=Fallback(lambda *_: (inside.set(), threading.Event().wait())))
    server, channel, _ = serve("a.B/C", lambda _, c: c.abort(grpc.StatusCode.UNAVAILABLE, ""), ServerPolicy())
    call = ClientGuard({"a.B/C": policy}).intercept(channel).unary_unary("/a.B/C").future(b"")
    inside.wait()
