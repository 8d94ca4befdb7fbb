"""Clocks that disagree cost no HTTP request, and one that expired in a pause is still refused."""

import asyncio
import contextvars
import threading
import time
from wsgiref.simple_server import WSGIRequestHandler, make_server

import httpx
import pytest
import requests
from starlette.responses import JSONResponse

from interceptors import asgi, deadline, wsgi
from interceptors._http import clocks
from interceptors.httpx import AsyncDeadlineTransport, DeadlineTransport
from interceptors.requests import DeadlineAdapter
from tests.transports.web import serve_http

HOSTS = ["127.0.0.1"]
AHEAD = contextvars.ContextVar("ahead", default=(0, 0))


class Site:
    """A server whose wall clock is `skew` ahead. After a `pause`, both of its clocks have moved on."""

    skew = pause = 0
    url = None

    def __init__(self, monkeypatch):
        wall, steady = time.time, time.monotonic
        monkeypatch.setattr(time, "time", lambda: wall() + sum(AHEAD.get()))
        monkeypatch.setattr(time, "monotonic", lambda: steady() + AHEAD.get()[1])

    def wsgi(self, environ, start_response):
        def app(environ, start_response):
            start_response("200 OK", [])
            return [b"%f" % deadline.remaining()]

        AHEAD.set((self.skew, self.pause))
        return wsgi.DeadlineMiddleware(app)(environ, start_response)

    async def asgi(self, scope, receive, send):
        async def app(*arguments):
            await JSONResponse(deadline.remaining())(*arguments)

        if scope["type"] == "http":
            AHEAD.set((self.skew, self.pause))
            await asgi.DeadlineMiddleware(app)(scope, receive, send)


@pytest.fixture(params=["asgi", "wsgi"])
def site(request, monkeypatch):
    clocks.of.cache_clear()  # an earlier site may have had this port, and a pause has moved its clock
    site = Site(monkeypatch)
    if request.param == "asgi":

        async def app(scope, receive, send):
            await site.asgi(scope, receive, send)

        with serve_http(app) as site.url:
            yield site
        return
    monkeypatch.setattr(WSGIRequestHandler, "log_message", lambda *arguments: None)
    with make_server("127.0.0.1", 0, site.wsgi) as server:
        site.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        server.shutdown()


@pytest.fixture(params=["requests", "httpx", "async httpx"])
def left(request, site):
    """The seconds that the server finds left of 30, or None if it refuses."""

    async def get_async():
        transport = AsyncDeadlineTransport(httpx.AsyncHTTPTransport(verify=False), hosts=HOSTS)
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.get(site.url)

    def left():
        with deadline.after(30):
            response = asyncio.run(get_async()) if request.param == "async httpx" else http.get(site.url)
        return None if response.status_code == 504 else response.json()

    if request.param == "requests":
        http = requests.Session()
        http.trust_env = False
        http.mount("http://", DeadlineAdapter(hosts=HOSTS))
    else:
        http = httpx.Client(transport=DeadlineTransport(httpx.HTTPTransport(verify=False), hosts=HOSTS))
    with http:
        yield left


def test_no_request_is_shortened_by_any_replicas_clock(site, left):
    for site.skew in (59, 59, -59, 20, 0, 59, -59, 20, 0):
        assert 20 < left() <= 30


@pytest.mark.parametrize("skew", [-59, 0, 59])
def test_once_clocks_are_compared_a_pause_counts(site, left, skew):
    site.skew = skew
    assert left() > 20
    site.pause = 45
    assert left() is None


def test_the_old_headers_stay_true_for_other_peers():
    seen = []

    def answer(request):
        seen.append(int(stated := request.headers["x-request-deadline"]) / 1e6 - time.time())
        return httpx.Response(200, headers={"x-server-clock": f"{stated} 0123abcd={int(stated) + 10**9}"})

    with httpx.Client(transport=DeadlineTransport(httpx.MockTransport(answer), hosts=HOSTS)) as client:
        for _ in range(2):
            with deadline.after(30):
                client.get("http://127.0.0.1")
    assert len(seen) == 2 and all(20 < each <= 30 for each in seen)


def test_a_translation_that_was_copied_from_another_request_is_ignored():
    past = str(int((time.time() - 1) * 1e6))
    for translated, expired in ((past, False), (str(int(past) + 1), True)):
        with deadline.extract(
            {"grpc-timeout": "9S", "x-request-deadline": past, "x-server-deadline": translated}
        ):
            assert (deadline.remaining() == 0) == expired


def test_cached_and_malformed_answers_teach_nothing():
    known, ours, other = clocks.Clocks(), "1" * 16, "2" * 16
    for answer in (None, "", ours, f"{other} 0123abcd={other}", f"{ours} 0123abcd=1", f"{ours} x={other}"):
        known.compare(ours, time.monotonic(), answer)
    assert known.translate(ours, 0) == ours


def test_few_clocks_are_remembered_and_not_for_long(monkeypatch):
    known, ours = clocks.of("first.test", 80), "1" * 16
    for n in range(100):
        known.compare(ours, time.monotonic(), f"{ours} {n:08x}={ours}")
    assert known.translate(ours, time.monotonic()).count("=") == 8
    monkeypatch.setattr(clocks, "monotonic", lambda: time.monotonic() + 61)
    assert known.translate(ours, 0) == ours
    for n in range(1024):
        clocks.of(f"{n}.test", 80)
    assert clocks.of("first.test", 80) is not known
