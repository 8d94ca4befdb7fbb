"""On HTTP/2, one request's deadline is not its neighbour's."""

import asyncio
import contextlib
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import h2.config
import h2.connection
import h2.events
import httpcore
import httpx
import pytest

from interceptors import deadline
from interceptors.httpx import obey_deadline
from tests.support.components import eventually
from tests.support.rig import WAIT, Rig


class Handler(socketserver.BaseRequestHandler):
    """Notes each request's connection, and a function that answers it."""

    def handle(self):
        state = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        state.initiate_connection()
        lock = threading.RLock()

        def respond(stream):
            with lock:
                state.send_headers(stream, [(":status", "200")], end_stream=True)
                self.request.sendall(state.data_to_send())

        with contextlib.suppress(OSError):
            while data := self.request.recv(65536):
                with lock:
                    for event in state.receive_data(data):
                        if isinstance(event, h2.events.RequestReceived):
                            path = dict(event.headers)[b":path"].decode()
                            self.server.seen[path] = self, lambda stream=event.stream_id: respond(stream)
                    self.request.sendall(state.data_to_send())


@pytest.fixture
def site():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.seen = True, {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class Wrapper(httpx.BaseTransport):
    def __init__(self, inner):
        self.inner, self.handle_request, self.close = inner, inner.handle_request, inner.close


@pytest.fixture(params=["sync", "wrapped", "async"])
def start(request, site):
    """Gives the future of a request that has arrived, or has ended."""
    http2 = {"http1": False, "http2": True}
    options = {"base_url": f"http://127.0.0.1:{site.server_address[1]}", "timeout": WAIT, "trust_env": False}
    options |= {"transport": Wrapper(httpx.HTTPTransport(**http2))} if request.param == "wrapped" else http2
    client = obey_deadline((httpx.AsyncClient if request.param == "async" else httpx.Client)(**options))

    def get(path, seconds):
        async def get_async():
            with deadline.detached(seconds):
                return await client.get(path)

        with deadline.detached(seconds):
            return rig.run(get_async()) if request.param == "async" else client.get(path)

    def start(path, seconds):
        future = pool.submit(get, path, seconds)
        eventually(lambda: path in site.seen or future.done())
        return future

    with Rig() as rig, ThreadPoolExecutor() as pool:
        rig.run(asyncio.sleep(0))
        yield start
        rig.run(client.aclose()) if request.param == "async" else client.close()


@pytest.mark.parametrize("other", [100, None])
@pytest.mark.parametrize("order", [("/short", "/long"), ("/long", "/short")])
def test_each_request_has_its_own_deadline(site, start, order, other):
    calls = {path: start(path, 0.3 if path == "/short" else other) for path in order}
    error = calls["/short"].exception(WAIT)
    assert isinstance(error, deadline.Exceeded) and isinstance(error, httpx.TimeoutException)
    site.seen["/long"][1]()
    assert calls["/long"].result(WAIT).http_version == "HTTP/2"


def test_a_connection_is_used_again_and_shared_by_requests_with_no_deadline(site, start):
    for batch in ({"/a": 100}, {"/b": 100}, {"/c": None, "/d": None}):
        calls = {path: start(path, seconds) for path, seconds in batch.items()}
        for path in calls:
            site.seen[path][1]()
        assert all(call.result(WAIT).status_code == 200 for call in calls.values())
    assert len({connection for connection, _ in site.seen.values()}) == 1


def test_a_connection_that_timed_out_after_it_was_chosen_sends_a_request_back_to_the_pool(site):
    url = f"http://127.0.0.1:{site.server_address[1]}/"
    transport = httpx.HTTPTransport(http1=False, http2=True)
    with obey_deadline(httpx.Client(transport=transport)) as client:
        with deadline.after(100), pytest.raises(httpx.ReadTimeout):
            client.get(url, timeout=httpx.Timeout(WAIT, read=0.01))
        with pytest.raises(httpcore.ConnectionNotAvailable):
            transport._pool.connections[0].handle_request(httpcore.Request("GET", url, headers={"host": "a"}))
