"""An interceptor before the guard's may run the handler again, as after a database's deadlock."""

import inspect

import pytest

from interceptors import Bulkhead, ServerGuard, ServerPolicy, deadline
from interceptors._server.handlers import with_behavior
from tests.integration.test_grpcio_facts import AioIntercept, Intercept, call, serve, unary
from tests.support.components import eventually
from tests.support.rig import Rig


def twice(handler):
    def again(*arguments):
        try:
            return handler.unary_unary(*arguments)
        except LookupError:
            return handler.unary_unary(*arguments)

    async def await_again(*arguments):
        try:
            return await handler.unary_unary(*arguments)
        except LookupError:
            return await handler.unary_unary(*arguments)

    return with_behavior(handler, await_again if inspect.iscoroutinefunction(handler.unary_unary) else again)


@pytest.mark.parametrize(
    "policy", [ServerPolicy(), ServerPolicy(bulkhead=Bulkhead(1))], ids=["bare", "bulkhead"]
)
@pytest.mark.parametrize("kind", ["sync", "aio", "plain"])
def test_the_second_run_happens_and_has_the_deadline(kind, policy):
    def store(request, context):
        left.append(deadline.remaining())
        return [b"stored"][2 - len(left)]

    async def async_store(request, context):
        return store(request, context)

    left, guard = [], ServerGuard({"*": policy})
    ours = guard.interceptor() if kind == "sync" else guard.aio_interceptor()
    outer = (Intercept if kind == "sync" else AioIntercept)(twice)
    with Rig() as rig:
        channel = serve(
            rig, unary(async_store if kind == "aio" else store), [outer, ours], aio=kind != "sync"
        )
        assert call(channel, timeout=600) == b"stored"
        assert left == [pytest.approx(600, rel=0.1)] * 2
        eventually(lambda: not ours._intake.calls)
        assert not any(each["in_use"] for each in guard.snapshot()["compartments"].values())
