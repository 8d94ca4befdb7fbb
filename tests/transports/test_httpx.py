import asyncio
import socket

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, StreamingResponse
from starlette.routing import Route

from interceptors import PolicyError, deadline, priority
from interceptors.httpx import AsyncDeadlineTransport, DeadlineTransport
from tests.transports.web import serve_http


async def echo(request):
    return JSONResponse({**request.headers, "body": (await request.body()).decode()})


async def away(request):
    return RedirectResponse(str(request.url_for("echo")).replace("127.0.0.1", "localhost"))


async def drip(request):
    async def chunks():
        while True:
            yield b"."
            await asyncio.sleep(0.01)

    return StreamingResponse(chunks())


@pytest.fixture(scope="module")
def url():
    routes = [Route(f"/{each.__name__}", each, methods=["GET", "POST"]) for each in (echo, away, drip)]
    with serve_http(Starlette(routes=routes)) as url:
        yield url


@pytest.fixture
def silent():
    """The URL of a port that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture(params=["sync", "async"])
def fetch(request):
    """`holding` is a URL whose response takes the pool's only connection first."""

    def fetch(url, hosts=("127.0.0.1",), mock=None, holding=None, timeout=100, **options):
        limits = httpx.Limits(max_connections=1)
        settings = {"timeout": timeout, "follow_redirects": True}
        mock = mock and httpx.MockTransport(mock)

        async def fetch_async():
            transport = AsyncDeadlineTransport(mock or httpx.AsyncHTTPTransport(limits=limits), hosts=hosts)
            async with httpx.AsyncClient(transport=transport, **settings) as client:
                with deadline.detached():
                    _held = holding and await client.send(client.build_request("GET", holding), stream=True)
                return await client.post(url, **options)

        if request.param == "async":
            return asyncio.run(fetch_async())
        transport = DeadlineTransport(mock or httpx.HTTPTransport(limits=limits), hosts=hosts)
        with httpx.Client(transport=transport, **settings) as client:
            with deadline.detached():
                _held = holding and client.send(client.build_request("GET", holding), stream=True)
            return client.post(url, **options)

    return fetch


def test_a_named_host_gets_the_headers(fetch, url):
    assert "grpc-timeout" not in fetch(f"{url}/echo").json()
    with priority("high"):
        assert fetch(f"{url}/echo").json()["x-request-priority"] == "high"
    with deadline.after(100):
        got = fetch(f"{url}/echo", content="sent").json()
    assert got["body"] == "sent" and "x-request-deadline" in got
    assert 50_000 < int(got["grpc-timeout"].removesuffix("m")) <= 99_995


def test_a_redirect_does_not_take_them_to_another_host(fetch, url):
    with deadline.after(100), priority("high"):
        got = fetch(f"{url}/away").json()
    assert got["host"].startswith("localhost")
    assert not got.keys() & {"grpc-timeout", "x-request-deadline", "x-request-priority"}


@pytest.mark.parametrize(
    ("host", "target", "named"),
    [
        ("Stock.Test", "http://stock.test:81", True),
        ("stock.test", "http://STOCK.test.", True),
        ("stock.test", "http://stock.test.other.test", False),
        ("stock.test", "http://a.stock.test", False),
        ("stock.test:443", "https://stock.test", True),
        ("stock.test:443", "http://stock.test", False),
        ("*.stock.test", "http://a.b.stock.test", True),
        ("*.stock.test", "http://livestock.test", False),
        ("[::1]:81", "http://[::1]:81", True),
    ],
)
def test_which_hosts_are_named(fetch, host, target, named):
    def mock(request):
        return httpx.Response(200, json=["grpc-timeout" in request.headers, request.extensions["timeout"]])

    with deadline.after(100):
        sent, timeouts = fetch(target, [host], mock, timeout=httpx.Timeout(None, write=1, read=900)).json()
    assert sent == named
    assert timeouts.pop("write") == 1
    assert len(timeouts) == 3 and all(50 < timeout < 100 for timeout in timeouts.values())


def test_with_no_time_left_nothing_is_sent(fetch):
    with deadline.after(0), pytest.raises(deadline.Exceeded, match="not sent"):
        fetch("http://stock.test", mock=lambda request: pytest.fail("sent"))


@pytest.mark.parametrize("wait", ["answer", "body", "pool"])
def test_a_wait_ends_at_the_deadline(fetch, url, silent, wait):
    target, holding = f"{url}/drip" if wait == "body" else silent, f"{url}/drip" if wait == "pool" else None
    with deadline.after(0.4), pytest.raises(deadline.Exceeded) as caught:
        fetch(target, holding=holding, timeout=None)
    # On a busy machine the time may run out before the wait has begun.
    assert isinstance(
        caught.value, (httpx.PoolTimeout if holding else httpx.ReadTimeout, httpx.ConnectTimeout)
    )
    assert caught.value.request.url == target


def test_a_shorter_timeout_of_the_callers_stays_its_own(fetch, silent):
    with deadline.after(100), pytest.raises(httpx.ReadTimeout) as caught:
        fetch(silent, timeout=httpx.Timeout(30, read=0.02))
    assert not isinstance(caught.value, deadline.Exceeded)


@pytest.mark.parametrize("hosts", ["stock.test", ["http://stock.test"], ["*"], [""], [None], None])
def test_bad_hosts(hosts):
    with pytest.raises(PolicyError, match=r"DeadlineTransport\.hosts must be"):
        DeadlineTransport(hosts=hosts)


def test_the_wrapped_transport_can_read_the_content():
    class Signing(httpx.BaseTransport):
        def handle_request(self, request):
            return httpx.Response(200, content=request.content)

    with httpx.Client(transport=DeadlineTransport(Signing())) as client, deadline.after(100):
        assert client.post("http://127.0.0.1/", content=b"signed").content == b"signed"
