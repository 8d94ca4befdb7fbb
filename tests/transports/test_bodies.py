"""A reader gets the true bytes or an error, however it reads, and the error is its library's own."""

import asyncio
import contextlib
import gc
import gzip
import io
import pickle
import shutil
import socketserver
import ssl
import threading
import time

import httpx
import pytest
import requests
import urllib3
from urllib3.exceptions import ReadTimeoutError

from interceptors import _private, deadline
from interceptors.httpx import AsyncDeadlineTransport, DeadlineTransport
from interceptors.requests import DeadlineAdapter
from tests.support.certificates import certificates  # noqa: F401
from tests.support.rig import WAIT

pytestmark = pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")

BODY = b"".join(b"row %d\n" % n for n in range(5000))
PACKED = gzip.compress(BODY)
FRAMINGS = {
    "length": b"content-length: %d\r\n\r\n%s" % (len(BODY), BODY),
    "chunked": b"transfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY),
    "unframed": b"connection: close\r\n\r\n" + BODY,
    "gzip": b"connection: close\r\ncontent-encoding: gzip\r\n\r\n" + PACKED,
}


class Handler(socketserver.BaseRequestHandler):
    """`/FRAMING/whole` is answered in full. `/FRAMING/part` stops short until the client leaves."""

    def handle(self):
        tls = self.server.tls
        with (
            contextlib.suppress(OSError),
            tls.wrap_socket(self.request, True) if tls else self.request as peer,
        ):
            _, framing, extent = peer.recv(65536).split()[1].decode().split("/")
            peer.sendall(b"HTTP/1.1 200 OK\r\n" + FRAMINGS[framing][: None if extent == "whole" else -100])
            if extent == "part":
                with contextlib.suppress(OSError):
                    peer.recv(1)
                self.server.left.release()


@pytest.fixture(scope="module", params=["http", "https"])
def site(request, certificates):  # noqa: F811
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.tls, server.left = True, None, threading.Semaphore(0)
        if request.param == "https":
            server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            server.tls.load_cert_chain(certificates / "own.pem", certificates / "own.key")
        server.url = f"{request.param}://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def get(url, **options):
    session = requests.Session()
    session.trust_env = False
    session.mount(url, DeadlineAdapter())
    response = session.get(url, stream=True, verify=False, **options)
    response.raw.auto_close, response.raw.decode_content = False, True
    return response


def copied(response):
    shutil.copyfileobj(response.raw, target := io.BytesIO())
    return target.getvalue()


READERS = {
    "content": lambda response: response.content,
    "iter_lines": lambda response: b"".join(line + b"\n" for line in response.iter_lines()),
    "read": lambda response: response.raw.read(),
    "read1": lambda response: b"".join(iter(response.raw.read1, b"")),
    "readinto": lambda response: b"".join(io.BufferedReader(response.raw)),
    "stream": lambda response: b"".join(response.raw.stream()),
    "lines": lambda response: b"".join(response.raw),
    "text": lambda response: "".join(io.TextIOWrapper(response.raw, "latin-1")).encode("latin-1"),
    "copy": copied,
}


def in_time(start):
    """What `start` returns under the shortest deadline that lets it, however busy the machine is."""
    for seconds in (0.03, 0.3, WAIT):
        with contextlib.suppress(deadline.Exceeded), deadline.after(seconds):
            return start(), time.monotonic() + deadline.remaining()
    pytest.fail("it never started in time")


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("reader", READERS)
def test_requests_gives_the_whole_body_or_an_error(site, framing, reader):
    with deadline.after(100):
        assert READERS[reader](get(f"{site.url}/{framing}/whole")) == BODY
    response, _ = in_time(lambda: get(f"{site.url}/{framing}/part"))
    for read in (READERS[reader], READERS["read"]):  # a second try must not find a clean end
        with pytest.raises(deadline.Exceeded) as caught:
            read(response)
        for own in (requests.Timeout, requests.ConnectionError, ReadTimeoutError):
            assert isinstance(caught.value, own)


def test_bytes_that_wait_while_the_deadline_passes_are_never_garbled(site):
    response, at = in_time(lambda: get(f"{site.url}/length/whole"))
    time.sleep(max(0, at - time.monotonic()) + 0.02)
    got = b""
    with pytest.raises(deadline.Exceeded):
        while piece := response.raw.read1(4000):
            got += piece
    assert BODY.startswith(got)


def test_a_bodys_own_timeout_stays_its_own(site):
    with deadline.after(100), pytest.raises(requests.ConnectionError) as caught:
        READERS["content"](get(f"{site.url}/length/part", timeout=(WAIT, 0.5)))
    assert not isinstance(caught.value, deadline.Exceeded)


def test_a_response_can_be_pickled(site):
    with deadline.after(100):
        again = pickle.loads(pickle.dumps(get(f"{site.url}/length/whole")))
    assert type(again) is requests.Response and again.content == BODY


def test_without_urllib3s_private_parts_a_body_is_still_read(site, monkeypatch):
    monkeypatch.setattr(_private, "LOST", {})
    with deadline.after(100):
        assert get(f"{site.url}/length/whole").content == BODY and not _private.LOST
        hidden = property(lambda raw: None, lambda raw, value: None)
        monkeypatch.setattr(urllib3.HTTPResponse, "_original_response", hidden, raising=False)
        assert get(f"{site.url}/length/whole").content == BODY
    assert list(_private.LOST.values()) == ["a slow body can outlast its deadline"]


def test_a_dropped_response_frees_its_socket_at_once(site):
    gc.collect()
    while site.left.acquire(timeout=0.1):
        pass
    gc.disable()
    try:
        with deadline.after(3600):
            assert get(f"{site.url}/length/part").ok
        assert site.left.acquire(timeout=WAIT)
    finally:
        gc.enable()


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("reader", ["read", "iter_raw", "iter_lines"])
def test_httpx_gives_an_error_for_part_of_a_body(site, framing, reader):
    url = f"{site.url}/{framing}/part"

    def fetch():
        transport = DeadlineTransport(httpx.HTTPTransport(verify=False))
        with (
            httpx.Client(transport=transport) as client,
            deadline.after(0.05),
            client.stream("GET", url) as got,
        ):
            list(getattr(got, reader)())

    async def fetch_async():
        transport = AsyncDeadlineTransport(httpx.AsyncHTTPTransport(verify=False))
        async with httpx.AsyncClient(transport=transport) as client:
            with deadline.after(0.05):
                async with client.stream("GET", url) as got:
                    reading = getattr(got, f"a{reader}")()
                    await reading if reader == "read" else [each async for each in reading]

    for way in (fetch, lambda: asyncio.run(fetch_async())):
        with pytest.raises(deadline.Exceeded) as caught:
            way()
        assert isinstance(caught.value, httpx.TimeoutException)
