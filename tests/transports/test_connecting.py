"""Connecting has the time left once in all, however many addresses, retries and handshakes it takes."""

import asyncio
import contextlib
import gc
import socket
import ssl
import time
import weakref

import httpcore
import httpx
import pytest
import requests
import urllib3

from interceptors import deadline
from interceptors.httpx import obey_deadline
from interceptors.requests import DeadlineAdapter
from tests.transports.test_requests import session, site  # noqa: F401

NAME = "several.test"


@pytest.fixture
def ports(monkeypatch):
    """NAME resolves to these ports of loopback, in turn."""
    ports, real = [], socket.getaddrinfo

    def resolve(host, port, *rest, **named):
        if host not in (NAME, NAME.encode()):
            return real(host, port, *rest, **named)
        if not ports:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [entry for each in ports for entry in real("127.0.0.1", each, *rest, **named)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return ports


@pytest.fixture
def port():
    """Makes a port that "refuses", "accepts" and says nothing, or "drops" what is sent to it."""
    with contextlib.ExitStack() as stack:

        def port(kind):
            listener = stack.enter_context(socket.socket())
            listener.bind(("127.0.0.1", 0))
            if kind != "refuses":
                listener.listen(0 if kind == "drops" else 8)
            if kind == "drops":  # its backlog is full
                stack.enter_context(socket.create_connection(listener.getsockname()))
            return listener.getsockname()[1]

        yield port


@pytest.fixture
def dials(monkeypatch):
    """The timeout of each blocking connect."""
    dials, connect = [], socket.socket.connect

    def noted(self, address):
        dials.append(self.gettimeout())
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", noted)
    return dials


def get(kind, url, retries=0, timeout=None):
    if kind == "requests":
        with session(max_retries=retries) as http:
            http.mount("https://", DeadlineAdapter())
            return http.get(url, timeout=(timeout, None))
    settings = {"timeout": httpx.Timeout(None, connect=timeout), "trust_env": False}

    async def get_async():
        transport = httpx.AsyncHTTPTransport(retries=retries, verify=False)
        async with obey_deadline(httpx.AsyncClient(transport=transport, **settings)) as client:
            return await client.get(url)

    if kind == "async":
        return asyncio.run(get_async())
    transport = httpx.HTTPTransport(retries=retries, verify=False)
    with obey_deadline(httpx.Client(transport=transport, **settings)) as client:
        return client.get(url)


blocking = pytest.mark.parametrize("kind", ["requests", "httpx"])


@blocking
def test_no_address_or_retry_is_tried_after_the_deadline(kind, ports, port, dials):
    ports += [port("drops") for _ in range(3)]
    dials.clear()
    with deadline.after(0.5), pytest.raises(deadline.Exceeded):
        get(kind, f"http://{NAME}/", retries=3)
    assert len(dials) <= 1


@blocking
def test_the_next_address_gets_what_is_left_and_the_name_is_still_sent(kind, ports, port, dials, site):  # noqa: F811
    ports += [port("refuses"), site.server_port]
    with deadline.after(100):
        assert get(kind, f"http://{NAME}/echo").json()["host"] == NAME
    assert 100 > dials[0] > dials[1] > 50


@blocking
def test_a_shorter_timeout_of_the_callers_is_for_each_address(kind, ports, port, dials, site):  # noqa: F811
    ports += [port("drops"), site.server_port]
    dials.clear()
    with deadline.after(100):
        assert get(kind, f"http://{NAME}/echo", timeout=0.25).status_code == 200
    assert dials == [0.25, 0.25]


@blocking
def test_a_name_that_is_not_found_is_the_usual_error(kind, ports):
    with deadline.after(100), pytest.raises((httpx.ConnectError, requests.ConnectionError), match="no such"):
        get(kind, f"http://{NAME}/")


@pytest.mark.parametrize(("kind", "module"), [("requests", urllib3.util.connection), ("httpx", socket)])
def test_a_programs_own_way_to_connect_is_given_the_name(kind, module, ports, monkeypatch, site):  # noqa: F811
    real = module.create_connection

    def own(address, *rest, **named):
        return real({NAME: site.server_address}[address[0]], *rest, **named)

    monkeypatch.setattr(module, "create_connection", own)
    with deadline.after(100):
        assert get(kind, f"http://{NAME}/echo").status_code == 200


def test_a_programs_own_adapter_keeps_its_class_and_is_freed_when_dropped(site):  # noqa: F811
    class Own(requests.adapters.HTTPAdapter):
        def send(self, *arguments, **named):
            return super(self.__class__, self).send(*arguments, **named)

    with session() as http, deadline.after(100):
        http.mount("http://", DeadlineAdapter(own := Own()))
        assert http.get(f"{site.url}/echo").status_code == 200
    gc.disable()
    try:
        dropped = weakref.ref(own)
        del http, own
        assert dropped() is None
    finally:
        gc.enable()


def test_a_programs_own_backend_needs_no_base_class(site):  # noqa: F811
    class Own:
        connect_tcp = httpcore.AnyIOBackend().connect_tcp

    (transport := httpx.AsyncHTTPTransport())._pool._network_backend = Own()

    async def main():
        async with obey_deadline(httpx.AsyncClient(transport=transport, trust_env=False)) as client:
            return await client.get(f"{site.url}/echo")

    assert asyncio.run(main()).status_code == 200


def test_a_lookup_that_fails_otherwise_is_still_a_failure_to_connect(monkeypatch):
    def resolve(*arguments, **named):
        raise OSError(24, "Too many open files")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with deadline.after(100), pytest.raises(requests.ConnectionError, match="NewConnectionError"):
        get("requests", f"http://{NAME}/")


@pytest.mark.parametrize("kind", ["httpx", "async"])
def test_a_retry_whose_wait_would_pass_the_deadline_is_not_made(kind, port, monkeypatch):
    monkeypatch.setattr(f"httpcore._{kind.replace('httpx', 'sync')}.connection.RETRIES_BACKOFF_FACTOR", 1000)
    with deadline.after(100), pytest.raises(httpx.ConnectError):
        get(kind, f"http://127.0.0.1:{port('refuses')}/", retries=3)


@blocking
def test_the_handshake_gets_what_connecting_has_left(kind, port, monkeypatch):
    connect, left = socket.socket.connect, []

    def slow(self, address):
        connect(self, address)
        time.sleep(0.1)
        left.append(deadline.remaining())

    def handshake(self):
        left.append(self.gettimeout())
        raise ssl.SSLError("no handshake")

    url = f"https://127.0.0.1:{port('accepts')}/"
    monkeypatch.setattr(socket.socket, "connect", slow)
    monkeypatch.setattr(ssl.SSLSocket, "do_handshake", handshake)
    with deadline.after(100), pytest.raises((httpx.ConnectError, requests.ConnectionError)):
        get(kind, url)
    assert left[1] < left[0]


def test_the_wait_for_a_pooled_connection_ends_at_the_deadline(site):  # noqa: F811
    with session(pool_block=True, pool_maxsize=1) as http, http.get(f"{site.url}/drip", stream=True):
        with deadline.after(0.2), pytest.raises(deadline.Exceeded) as caught:
            http.get(f"{site.url}/echo")
        assert isinstance(caught.value, requests.ConnectTimeout)


@pytest.mark.parametrize("kind", ["requests", "httpx"])
def test_a_connection_keeps_no_deadline_for_its_next_request(kind, site):  # noqa: F811
    with session() if kind == "requests" else obey_deadline(httpx.Client(trust_env=False)) as http:
        with contextlib.suppress(deadline.Exceeded), deadline.after(0.2):
            http.get(f"{site.url}/echo")
            time.sleep(deadline.remaining())
        with (
            http.stream("GET", f"{site.url}/drip")
            if kind == "httpx"
            else http.get(f"{site.url}/drip", stream=True) as response
        ):
            chunks = response.iter_bytes() if kind == "httpx" else response.iter_content(6)
            assert next(chunks) and next(chunks)
