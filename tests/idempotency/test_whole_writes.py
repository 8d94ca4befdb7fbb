"""A keyed handler takes all its steps whatever its caller does, and passes nothing on once it has ended."""

import contextvars
import threading
import time

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue
from grpc import StatusCode

from interceptors import ClientGuard, ServerGuard, ServerPolicy, deadline
from interceptors.idempotency import current_key, nothing_committed
from tests.idempotency.serving import done, stub, wait
from tests.idempotency.test_deduplicator import Between, once
from tests.support.components import eventually

ORDERS = pytest.mark.parametrize(
    "order", ["guard keys", "keys guard", "guard other keys", "keys other guard"]
)


def layers(order, kind, guard):
    known = {"guard": guard, "keys": once(), "other": Between.of(kind)}
    return [known[name] for name in order.split()]


@ORDERS
@pytest.mark.parametrize("leaves", ["cancels", "times out"])
def test_both_steps_are_taken_once_though_the_caller_left_between_them(bank, kind, order, leaves):
    steps, gone = [], threading.Event()

    async def post(request, context):
        steps.append(request.value)
        await wait(gone)
        return request

    ledger = bank(post)

    async def pay(request, context):
        if kind == "aio":
            channel = ClientGuard().intercept(grpc.aio.insecure_channel(ledger.address))
        else:
            channel = ClientGuard().intercept(grpc.insecure_channel(ledger.address))
        for step in "debit", "credit":
            await done(stub(channel)(StringValue(value=step), metadata=tuple(context.invocation_metadata())))
        await done(channel.close())
        return StringValue(value="paid")

    server = bank(pay, *layers(order, kind, ServerGuard()))
    if leaves == "cancels":
        first = server.start()
        eventually(lambda: steps)
        first.cancel()
    else:
        eventually(lambda: server.start(timeout=0.2).code() == StatusCode.DEADLINE_EXCEEDED and steps)
    time.sleep(0.05)  # for the server to hear of it
    gone.set()
    assert (server.pay(), steps) == ("paid", ["debit", "credit"])


@ORDERS
def test_only_the_servers_own_timeout_binds_its_calls(bank, kind, order):
    async def tell(request, context):
        return StringValue(value=str(deadline.remaining()))

    assert bank(tell, *layers(order, kind, ServerGuard())).pay(timeout=30) == "None"
    server = bank(tell, *layers(order, kind, ServerGuard({"*": ServerPolicy(timeout=100)})))
    assert 50 < float(server.pay(timeout=30)) <= 100
    assert float(server.pay(timeout=30, key=None)) < 40


def test_work_that_outlives_the_handler_has_neither_its_key_nor_its_deadline(bank, kind):
    contexts = []

    async def starts_a_worker(request, context):
        contexts.append(contextvars.copy_context())  # as a task does
        assert contexts[0].run(current_key) and contexts[0].run(deadline.remaining)
        await done(context.abort(StatusCode.ABORTED, "after a write"))

    server = bank(starts_a_worker, ServerGuard({"*": ServerPolicy(timeout=100)}), once())
    assert server.start().code() == StatusCode.ABORTED
    eventually(lambda: contexts[0].run(current_key) is None)
    assert contexts[0].run(deadline.remaining) is None
    contexts[0].run(nothing_committed)
    assert (server.start().code(), server.runs) == (StatusCode.ABORTED, 1)
