"""Leaves something unfinished in a global, closes nothing, and falls off the end."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from interceptors import Bulkhead, ClientGuard, ClientPolicy, Retry, ServerGuard, ServerPolicy
from tests.support.components import eventually

ending = threading.Event()


def endless(request, context):
    """Exit waits for a running handler, as it does with no guard."""
    yield b"first"
    ending.wait()


handlers = {
    "Fine": grpc.unary_unary_rpc_method_handler(lambda request, context: b"ok"),
    "Down": grpc.unary_unary_rpc_method_handler(
        lambda _, context: context.abort(grpc.StatusCode.UNAVAILABLE, "")
    ),
    "Endless": grpc.unary_stream_rpc_method_handler(endless),
}
inbound = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(1))})
services = [grpc.method_handlers_generic_handler("a.B", handlers)]
server = grpc.server(ThreadPoolExecutor(1), services, [inbound.interceptor()])
port = server.add_insecure_port("127.0.0.1:0")
server.start()
outbound = ClientGuard(
    {"*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"], initial_backoff=600, max_backoff=600))}
)
channel = outbound.intercept(grpc.insecure_channel(f"127.0.0.1:{port}"))

left = sys.argv[1]
assert channel.unary_unary("/a.B/Fine")(b"") == b"ok"
if left == "backoff":
    waiting = channel.unary_unary("/a.B/Down").future(b"")
    eventually(lambda: outbound.snapshot()["methods"]["a.B/Down"]["retries"])
if left in ("open_stream", "queued_calls"):
    stream = channel.unary_stream("/a.B/Endless")(b"")
    assert next(stream) == b"first"
if left == "queued_calls":
    queued = [channel.unary_unary("/a.B/Fine").future(b"", timeout=600) for _ in range(3)]
    eventually(lambda: inbound.snapshot()["compartments"]["a.B"]["waiting"] == 3)
print("done")
threading._register_atexit(ending.set)
