"""Forks while the guards hold a slot, a lock and threads. grpcio itself must not have started by then."""

import os
import signal
import sys
import threading
from types import SimpleNamespace

import grpc

from interceptors import Bulkhead, ClientGuard, ClientPolicy, Retry, ServerGuard, ServerPolicy, _threads
from tests.support.components import eventually
from tests.support.rig import Code, Rig, failing

inbound = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(1, 0))})
outbound = ClientGuard({"*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"]))})
outbound.breaker("rig.Service/SS").open()
outbound.breaker("rig.Service/UU")

# A call that holds the only slot, on a thread that the child will not have
details = SimpleNamespace(method="/rig.Service/UU", invocation_metadata=())
stuck = grpc.unary_unary_rpc_method_handler(lambda request, context: threading.Event().wait())
handler = inbound.interceptor().intercept_service(lambda _: stuck, details)
context = SimpleNamespace(is_active=lambda: True, time_remaining=lambda: None, peer=str, add_callback=id)
threading.Thread(target=handler.unary_unary, args=(b"", context), daemon=True).start()
eventually(lambda: inbound.snapshot()["compartments"]["rig.Service"]["in_use"] == 1)

ready = threading.Semaphore(0)
_threads.later(0, ready.release)
_threads.BACKGROUND.run(ready.release)


def hold_locks():
    with inbound._plans._lock, outbound._plans._lock, outbound.breaker("rig.Service/UU")._lock:
        ready.release()
        threading.Event().wait()


threading.Thread(target=hold_locks, daemon=True).start()
for _ in range(3):
    ready.acquire()

if child := os.fork():
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))  # an ordinary exit would wait for the call

signal.alarm(40)  # a child that hangs must not outlive the test
with Rig(sys.argv[1], sys.argv[1]) as rig:
    server = rig.server(failing(Code.UNAVAILABLE, times=1), guard=inbound)
    client = rig.client(server, guard=outbound)
    assert client.start().result().code is Code.OK
    assert len(server.visits) == 2
    assert outbound.breaker("rig.Service/SS").current_state == "open"
    server.reaches(0)
print("done")
