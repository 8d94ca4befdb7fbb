import asyncio
import contextlib
import time

import httpx
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from interceptors import PolicyError, deadline
from interceptors.asgi import DeadlineMiddleware
from tests.transports.web import serve_http


@contextlib.contextmanager
def site(**settings):
    seen = []

    def on_thread(request):
        seen.append(request)
        return JSONResponse({"left": deadline.remaining(), **deadline.inject({})})

    async def on_loop(request):
        return on_thread(request)

    async def late(request=None):
        raise deadline.Exceeded

    async def group(request):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(late())

    async def crash(request):
        raise TimeoutError("not the deadline's")

    async def begun(request):
        async def chunks():
            yield b"some"
            await late()

        return StreamingResponse(chunks())

    @contextlib.asynccontextmanager
    async def lifespan(app):
        assert deadline.remaining() is None
        yield

    routes = [Route(f"/{each.__name__}", each) for each in (on_thread, on_loop, late, group, crash, begun)]
    app = Starlette(routes=routes, middleware=[Middleware(DeadlineMiddleware, **settings)], lifespan=lifespan)
    with serve_http(app) as url, httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
        client.seen = seen
        yield client


def ago(seconds):
    return str(int((time.time() - seconds) * 1e6))


@pytest.mark.parametrize("path", ["/on_thread", "/on_loop"])
def test_a_request_gets_the_earlier_of_its_own_deadline_and_ours(path):
    with site(timeout=200) as client:
        assert 50 < client.get(path, headers={"GRPC-Timeout": "100S"}).json()["left"] <= 100
        assert 150 < client.get(path).json()["left"] <= 200
        assert 150 < client.get(path, headers={"grpc-timeout": "1H"}).json()["left"] <= 200


def test_an_expired_request_is_not_run():
    with site() as client:
        for headers in (
            {"grpc-timeout": "0m"},
            {"grpc-timeout": "5S", "x-request-deadline": ago(1)},
            {"x-request-deadline": ago(3600)},
            [("grpc-timeout", "5S"), ("x-request-deadline", ago(1)), ("x-request-deadline", ago(3600))],
        ):
            assert client.get("/on_loop", headers=headers).status_code == 504
        assert not client.seen
        assert client.get("/on_loop").json() == {"left": None}


def test_a_clock_that_is_far_off_is_ignored():
    with site() as client:
        headers = {"x-request-deadline": ago(3600), "grpc-timeout": "100S"}
        assert 50 < client.get("/on_loop", headers=headers).json()["left"] <= 100


def test_whom_to_trust():
    headers = {"grpc-timeout": "1H", "x-request-priority": "critical"}
    with site() as client:
        assert "x-request-priority" not in client.get("/on_loop", headers=headers).json()
    with site(trust_priority=True) as client:
        assert client.get("/on_loop", headers=headers).json()["x-request-priority"] == "critical"
    with site(inherit=False) as client:
        assert client.get("/on_loop", headers=headers).json() == {"left": None}


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("claims", [["low"], ["low", "critical"], ["critical", "low"], ["low, high"]])
def test_a_caller_may_lower_its_priority_and_the_lowest_counts(trust, claims):
    with site(trust_priority=trust) as client:
        got = client.get("/on_loop", headers=[("x-request-priority", claim) for claim in claims]).json()
    assert got["x-request-priority"] == "low"


def test_an_ignored_claim_is_logged_once(caplog):
    with site() as client:
        for claim in ("low", "normal", "high", "critical"):
            client.get("/on_loop", headers={"x-request-priority": claim})
            assert caplog.text.count("DeadlineMiddleware trust_priority=True") == (
                claim in ("high", "critical")
            )


def test_only_the_deadlines_errors_become_504():
    with site(timeout=100) as client:
        assert [client.get(path).status_code for path in ("/late", "/group")] == [504, 504]
        assert client.get("/crash", headers={"connection": "close"}).status_code == 500
        with pytest.raises(httpx.RemoteProtocolError):
            client.get("/begun")


def test_a_bad_setting():
    with pytest.raises(PolicyError, match=r"DeadlineMiddleware\.timeout must be seconds"):
        DeadlineMiddleware(None, timeout="1")


def test_a_request_does_not_get_the_deadline_of_the_last_on_its_connection():
    """asyncio goes on reading a large body, and all that follows, in the context of the app that asked."""

    async def upload(request):
        left = deadline.remaining()
        with deadline.after(50):
            await request.body()
        return JSONResponse(left)

    app = DeadlineMiddleware(Starlette(routes=[Route("/", upload, methods=["POST"])]))
    with serve_http(app) as url, httpx.Client() as client:
        assert client.post(url, content=bytes(1_000_000), headers={"grpc-timeout": "100S"}).json() < 100
        assert [client.post(url).json() for _ in range(2)] == [None, None]


def test_an_inner_middleware_keeps_the_deadline_of_an_outer_one():
    async def tell(request):
        return JSONResponse(deadline.remaining())

    app = DeadlineMiddleware(DeadlineMiddleware(Starlette(routes=[Route("/", tell)]), 500), 100)
    with serve_http(app) as url:
        assert httpx.get(url).json() < 100
