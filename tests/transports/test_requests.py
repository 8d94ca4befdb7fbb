import contextlib
import itertools
import json
import pickle
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx
import pytest
import requests
import urllib3
from requests.adapters import HTTPAdapter
from urllib3 import Retry, Timeout

from interceptors import PolicyError, deadline, priority
from interceptors.httpx import DeadlineTransport, obey_deadline
from interceptors.requests import DeadlineAdapter
from tests.support.rig import WAIT, Rig

OURS = {"grpc-timeout", "x-request-deadline", "x-request-priority"}


class Handler(BaseHTTPRequestHandler):
    """It serves as a proxy too, since it reads only the path of a URL."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def head(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_GET(self):
        seen = {name.lower(): value for name, value in self.headers.items()} | {"url": self.path}
        self.server.seen.append(seen)
        _, name, detail = f"{urlsplit(self.path).path}/".split("/")[:3]
        with contextlib.suppress(OSError):
            if name == "echo":
                self.head(200, content_length=len(body := json.dumps(seen).encode()))
                self.wfile.write(body)
            elif name == "away":
                self.head(302, content_length=0, location=f"http://localhost:{self.server.server_port}/echo")
            elif name == "busy":
                self.head(503, content_length=0, **({"retry_after": detail} if detail else {}))
            elif name == "drip":
                framing = {"length": {"content_length": 10**6}, "chunked": {"transfer_encoding": "chunked"}}
                self.head(200, **framing.get(detail, {"connection": "close"}))
                while not self.server.over.wait(0.02):
                    self.wfile.write(b"1\r\nx\r\n")
            else:
                self.server.over.wait(3 * WAIT)
                self.close_connection = True


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.over, server.url = [], threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def session(*adapter, hosts=("127.0.0.1",), **options):
    made = requests.Session()
    made.trust_env = False
    made.mount("http://", DeadlineAdapter(*adapter, hosts=hosts, **options))
    return made


def milliseconds(seen):
    return int(seen["grpc-timeout"].removesuffix("m"))


def test_only_a_named_host_gets_the_headers(site):
    with session() as http:
        assert not http.get(f"{site.url}/echo").json().keys() & OURS
        with priority("high"):
            assert http.get(f"{site.url}/echo").json()["x-request-priority"] == "high"
        with deadline.after(100), priority("high"):
            assert 50_000 < milliseconds(http.get(f"{site.url}/echo").json()) <= 99_995
            elsewhere = http.get(f"{site.url}/away").json()
    assert elsewhere["host"].startswith("localhost") and not elsewhere.keys() & OURS


def test_with_no_time_left_nothing_is_sent(site):
    with deadline.after(0), pytest.raises(deadline.Exceeded, match="not sent") as caught:
        session().get(f"{site.url}/echo")
    assert isinstance(caught.value, requests.ConnectTimeout) and site.seen == []


@pytest.mark.parametrize("path", ["silent", "drip/length", "drip/chunked", "drip/unframed"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_wait_ends_at_the_deadline(site, path, stream):
    with deadline.after(0.2), pytest.raises(deadline.Exceeded) as caught:
        session().get(f"{site.url}/{path}", stream=stream).raw.read()
    assert isinstance(caught.value, requests.Timeout)


@pytest.mark.parametrize("own", [(30, 0.02), Timeout(connect=30, read=0.02), Timeout(total=0.2)])
def test_a_shorter_timeout_of_the_callers_stays_its_own(site, own):
    with deadline.after(100), pytest.raises(requests.Timeout) as caught:
        session().get(f"{site.url}/silent", timeout=own)
    assert not isinstance(caught.value, deadline.Exceeded)


def test_a_connection_outlives_the_deadline_of_a_request_that_is_over(site):
    with session() as http:
        with deadline.after(1):
            first = http.get(f"{site.url}/echo", stream=True)
            connection = first.raw.connection
            assert first.json()
            later = time.monotonic() + deadline.remaining() + 0.1
        second = http.get(f"{site.url}/drip/length", stream=True)
        assert second.raw.connection is connection
        assert all(itertools.takewhile(lambda _: time.monotonic() < later, second.iter_content(1)))
        assert second.raw.read(12)


def test_retries_of_a_silent_server_end_at_the_deadline(site):
    with deadline.after(0.3), pytest.raises(deadline.Exceeded):
        session(max_retries=Retry(total=10**6)).get(f"{site.url}/silent", timeout=0.1)
    assert len(site.seen) <= 3


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("path", "backoff", "sent"), [("busy", 100, 2), ("busy/100", 0, 1)])
def test_a_retry_whose_wait_would_pass_the_deadline_is_not_made(site, wrapped, path, backoff, sent):
    retry = Retry(total=10, status_forcelist=[503], backoff_factor=backoff, raise_on_status=False)
    http = session(HTTPAdapter(max_retries=retry)) if wrapped else session(max_retries=retry)
    with deadline.after(60):
        assert http.get(f"{site.url}/{path}").status_code == 503
        assert deadline.remaining() > 0
    assert len(site.seen) == sent


def test_retries_that_fit_are_made_and_tell_the_time_then_left(site):
    http = session(max_retries=Retry(total=2, status_forcelist=[503], backoff_factor=0.02))
    with deadline.after(100), pytest.raises(requests.exceptions.RetryError):
        http.get(f"{site.url}/busy")
    first, _, last = site.seen
    assert abs(int(last["x-request-deadline"]) - int(first["x-request-deadline"])) < 1e6
    if tuple(map(int, urllib3.__version__.split(".")[:2])) >= (2, 8):  # an older one retries with a copy
        assert milliseconds(last) <= milliseconds(first) - 39
    for same in (http, pickle.loads(pickle.dumps(http))):
        with pytest.raises(requests.exceptions.RetryError):
            same.get(f"{site.url}/busy")
    assert len(site.seen) == 9


def test_a_guarded_handler_passes_its_deadline_on(site):
    with Rig() as rig:
        server = rig.server(lambda visit: session().get(f"{site.url}/echo").content)
        assert milliseconds(json.loads(rig.client(server).call(timeout=30).unwrap())) < 30_000


def test_bad_settings():
    with pytest.raises(PolicyError, match=r"DeadlineAdapter\.hosts must be"):
        DeadlineAdapter(hosts="stock.test")
    with pytest.raises(PolicyError, match="given to the adapter that it wraps"):
        DeadlineAdapter(HTTPAdapter(), max_retries=3)
    with pytest.raises(PolicyError, match=r"httpx\.Client"):
        obey_deadline(requests.Session())


def through_proxy(way, proxy, monkeypatch):
    hosts = ["localhost"]
    if way == "requests":
        http = session(hosts=hosts)
        http.proxies = {"http": proxy}
        return http
    if way == "httpx transport":
        return httpx.Client(transport=DeadlineTransport(httpx.HTTPTransport(proxy=proxy), hosts=hosts))
    if way == "httpx environment":
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy)
        return obey_deadline(httpx.Client(timeout=None), hosts=hosts)
    mounts = {"http://": httpx.HTTPTransport(proxy=proxy)}
    options = (
        {"mounts": mounts} if way == "httpx mount" else {"proxy": proxy, "transport": DeadlineTransport()}
    )
    return obey_deadline(httpx.Client(timeout=None, **options), hosts=hosts)


@pytest.mark.parametrize(
    "way", ["requests", "httpx transport", "httpx proxy", "httpx mount", "httpx environment"]
)
def test_through_a_proxy(site, way, monkeypatch):
    behind = f"http://localhost:{site.server_port}"
    with through_proxy(way, site.url, monkeypatch) as http:
        with deadline.after(100):
            seen = http.get(f"{behind}/echo").json()
        assert seen["url"] == f"{behind}/echo" and milliseconds(seen) < 100_000
        with deadline.after(0.1), pytest.raises(deadline.Exceeded):
            http.get(f"{behind}/silent")


def test_an_async_httpx_client_through_a_proxy(site):
    async def fetch():
        async with obey_deadline(httpx.AsyncClient(proxy=site.url), hosts=["127.0.0.1"]) as http:
            return (await http.get(f"{site.url}/echo")).json()

    with Rig() as rig, deadline.after(100):
        seen = rig.run(fetch())
    assert seen["url"].startswith("http://") and milliseconds(seen) < 100_000
