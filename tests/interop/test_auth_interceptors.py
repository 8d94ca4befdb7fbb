"""An authentication interceptor on either side of a guard, on the server and on the client."""

import itertools
from collections import namedtuple

import grpc
import pytest

from interceptors import (
    Breaker,
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    RateLimit,
    Retry,
    ServerGuard,
    ServerPolicy,
)
from tests.interop.stack import StackedClient, StackedServer
from tests.support.rig import SHAPES, Code, failing

TOKEN = [("authorization", "Bearer good")]
either_order = pytest.mark.parametrize("auth_first", [True, False], ids=["auth-guard", "guard-auth"])


class RequireToken(grpc.ServerInterceptor):
    def intercept_service(self, continuation, details):
        if TOKEN[0] in details.invocation_metadata:
            return continuation(details)
        return grpc.unary_unary_rpc_method_handler(
            lambda _, context: context.abort(Code.UNAUTHENTICATED, "who?")
        )


class AioRequireToken(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation, details):
        async def deny(_, context):
            await context.abort(Code.UNAUTHENTICATED, "who?")

        if TOKEN[0] in details.invocation_metadata:
            return await continuation(details)
        return grpc.unary_unary_rpc_method_handler(deny)


def protected(rig, auth_first, policy, *handler):
    guard = ServerGuard({"*": policy})
    auth = RequireToken() if rig.server_kind == "sync" else AioRequireToken()
    return StackedServer(rig, [auth, guard] if auth_first else [guard, auth], *handler, guard=guard)


@either_order
@pytest.mark.parametrize("shape", SHAPES)
def test_a_denial_reaches_the_caller_and_holds_nothing(any_rig, auth_first, shape):
    server = protected(any_rig, auth_first, ServerPolicy(bulkhead=Bulkhead(1)))
    client = any_rig.client(server, {"*": ClientPolicy(breaker=Breaker(consecutive_failures=2))})
    for _ in range(3):
        denied = client.call(shape, timeout=30)
        assert (denied.code, denied.details, denied.trailers.get("x-refused")) == (
            Code.UNAUTHENTICATED,
            "who?",
            None,
        )
    assert client.call(shape, timeout=30, metadata=TOKEN).messages == [b"ok"]
    (visit,) = server.visits
    assert 0 < visit.remaining <= 30
    server.reaches(0)


@either_order
def test_the_bulkhead_holds(any_rig, auth_first):
    handler, _ = any_rig.holding()
    server = protected(any_rig, auth_first, ServerPolicy(bulkhead=Bulkhead(1, max_queue=0)), handler)
    client = any_rig.client(server, guard=None)
    client.start(metadata=TOKEN)
    server.visited(1)
    assert client.call(metadata=TOKEN).trailers["x-refused"] == "bulkhead_full /rig.Service/UU"


@either_order
def test_strangers_spend_the_rate_limit_only_when_the_guard_is_first(rig, auth_first):
    server = protected(rig, auth_first, ServerPolicy(rate_limit=RateLimit(per_second=0.001, burst=1)))
    client = rig.client(server)
    assert client.call().code is Code.UNAUTHENTICATED
    assert client.call(metadata=TOKEN).code is (Code.OK if auth_first else Code.RESOURCE_EXHAUSTED)


Details = namedtuple("Details", "method timeout metadata credentials wait_for_ready compression")


class AddToken(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Sends a new token each time that it runs."""

    def __init__(self):
        self._tokens = (("authorization", f"Bearer {number}") for number in itertools.count(1))

    def _intercept(self, continuation, details, request):
        metadata = [*(details.metadata or ()), next(self._tokens)]
        return continuation(Details(details.method, details.timeout, metadata, None, None, None), request)

    intercept_unary_unary = intercept_unary_stream = _intercept
    intercept_stream_unary = intercept_stream_stream = _intercept

    def aio(self):
        async def intercept(_, continuation, details, request):
            metadata = grpc.aio.Metadata(*(details.metadata or ()), next(self._tokens))
            return await continuation(details._replace(metadata=metadata), request)

        shapes = itertools.product(("Unary", "Stream"), repeat=2)
        return [
            type(
                "AddToken",
                (getattr(grpc.aio, f"{a}{b}ClientInterceptor"),),
                {f"intercept_{a}_{b}".lower(): intercept},
            )()
            for a, b in shapes
        ]


def signing(rig, server, auth_first):
    guard = ClientGuard({"*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0.001))})
    return StackedClient(
        rig, server.target, [AddToken(), guard] if auth_first else [guard, AddToken()], guard=guard
    )


@either_order
@pytest.mark.parametrize("shape", SHAPES)
def test_the_token_and_the_deadline_both_arrive(any_rig, auth_first, shape):
    server = any_rig.server()
    assert signing(any_rig, server, auth_first).call(shape, timeout=30).messages == [b"ok"]
    assert {"authorization", "x-request-tag"} <= server.visits[0].metadata.keys()
    assert server.visits[0].remaining is not None


@either_order
@pytest.mark.parametrize("shape", ["UU", "US"])
def test_an_interceptor_beneath_the_guard_runs_for_each_attempt(any_rig, auth_first, shape):
    server = any_rig.server(failing(Code.UNAVAILABLE, 2))
    assert signing(any_rig, server, auth_first).call(shape, timeout=30).messages == [b"ok"]
    tokens = [value[-1] for visit in server.visits for key, value in visit.pairs if key == "authorization"]
    assert tokens == (["1", "1", "1"] if auth_first else ["1", "2", "3"])


@either_order
@pytest.mark.parametrize("shape", SHAPES)
def test_a_local_refusal_passes_the_interceptor(any_rig, auth_first, shape):
    server = any_rig.server()
    client = signing(any_rig, server, auth_first)
    client.guard.breaker(f"rig.Service/{shape}").open()
    outcome = client.call(shape)
    assert (outcome.code, server.visits) == (Code.UNAVAILABLE, [])
    assert "breaker" in outcome.error.details()
