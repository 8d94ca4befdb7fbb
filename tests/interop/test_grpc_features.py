"""Rich errors, TLS, compression and wait_for_ready work through guards as they do without."""

import contextlib
import socket
import subprocess
import threading
import time

import grpc
import pytest
from google.protobuf.any_pb2 import Any
from google.rpc import code_pb2, error_details_pb2, status_pb2
from grpc_status import rpc_status

from interceptors import ClientGuard, ClientPolicy, RateLimit, Retry, ServerGuard, ServerPolicy
from tests.interop.stack import StackedClient, StackedServer
from tests.support.components import free_port, program
from tests.support.rig import SHAPES, Abort, Code, failing

RETRY = {"*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0.001))}


def rich(code):
    detail = Any()
    detail.Pack(error_details_pb2.ErrorInfo(reason="SOLD_OUT", domain="shop"))
    return status_pb2.Status(code=code, message="sold out", details=[detail])


@pytest.mark.parametrize("code", [code_pb2.FAILED_PRECONDITION, code_pb2.UNAVAILABLE])
def test_abort_with_status_keeps_its_details_over_retries(rig, code):
    def plain(request, context):
        context.abort_with_status(rpc_status.to_status(rich(code)))

    async def coroutine(request, context):
        await context.abort_with_status(rpc_status.to_status(rich(code)))

    handler = grpc.unary_unary_rpc_method_handler(plain if rig.server_kind == "sync" else coroutine)
    service = grpc.method_handlers_generic_handler("shop.Stock", {"Buy": handler})
    guard = ServerGuard()
    server = StackedServer(
        rig, [guard], guard=guard, add=lambda native: native.add_generic_rpc_handlers([service])
    )
    buy = rig.client(server, RETRY).channel.unary_unary("/shop.Stock/Buy")

    async def ask():
        return await rpc_status.aio.from_call(buy(b"", timeout=30))

    if rig.client_kind == "aio":
        assert rig.run(ask()) == rich(code)
    else:
        with pytest.raises(grpc.RpcError) as raised:
            buy(b"", timeout=30)
        assert rpc_status.from_call(raised.value) == rich(code)
        assert rpc_status.from_call(buy.future(b"", timeout=30)) == rich(code)


@pytest.mark.parametrize("shape", SHAPES)
def test_rich_details_stand_beside_the_guards_trailers(any_rig, shape):
    onward = any_rig.client(any_rig.server(failing(Code.UNAVAILABLE)))

    def handler(visit):
        onward.call()
        raise Abort(*rpc_status.to_status(rich(code_pb2.UNAVAILABLE)))

    outcome = any_rig.client(any_rig.server(handler), RETRY).call(shape)
    assert rpc_status.from_call(outcome.error) == rich(code_pb2.UNAVAILABLE)
    assert outcome.trailers["grpc-retry-pushback-ms"] == "-1"


def test_a_refusal_has_no_rich_status(any_rig):
    assert rpc_status.from_call(any_rig.client(any_rig.server()).call(timeout=0).error) is None


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A key and a self-signed certificate, which both sides use and trust."""
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -keyout key -out cert"
    names = "-subj /CN=shop -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [program("openssl"), *f"{request} {names}".split()], cwd=folder, check=True, capture_output=True
    )
    return (folder / "key").read_bytes(), (folder / "cert").read_bytes()


@pytest.mark.parametrize("shape", SHAPES)
def test_mutual_tls_with_call_credentials_on_every_attempt(any_rig, keys, shape):
    key, certificate = keys
    failures = 1 if shape[0] == "U" else 0

    def handler(visit):
        assert list(visit.context.auth_context()["x509_common_name"]) == [b"shop"]
        return failing(Code.UNAVAILABLE, failures)(visit)

    limit = RateLimit(per_second=0.001, burst=1 + failures, per="peer")
    inbound, outbound = ServerGuard({"*": ServerPolicy(rate_limit=limit)}), ClientGuard(RETRY)
    credentials = grpc.ssl_server_credentials([keys], certificate, require_client_auth=True)
    server = StackedServer(any_rig, [inbound], handler, guard=inbound, credentials=credentials)
    credentials = grpc.ssl_channel_credentials(certificate, key, certificate)
    client = StackedClient(any_rig, server.target, [outbound], guard=outbound, credentials=credentials)

    token = grpc.access_token_call_credentials("secret")
    assert client.call(shape, timeout=30, credentials=token).messages == [b"ok"]
    assert [visit.metadata["authorization"] for visit in server.visits] == ["Bearer secret"] * (1 + failures)
    assert client.call(shape, timeout=30).trailers["x-refused"].startswith("rate_limited")


class Relay:
    """Listens once opened, passes one connection on to a server, and counts the bytes each way."""

    def __init__(self, rig, server):
        self._rig, self._port, self._to = rig, free_port(), int(server.target.rpartition(":")[2])
        self.target, self.carried = f"127.0.0.1:{self._port}", [0, 0]

    def open(self):
        listener = self._rig.stack.enter_context(socket.create_server(("127.0.0.1", self._port)))
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        return self

    def _accept(self, listener):
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", self._to)) as far:
            threading.Thread(target=self._pump, args=(far, near, 1), daemon=True).start()
            self._pump(near, far, 0)

    def _pump(self, source, sink, way):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.carried[way] += len(data)
                sink.sendall(data)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.NoCompression], ids=str)
def test_compression_shows_on_the_wire(any_rig, shape, compression):
    large = b"a" * 200_000

    def handler(visit):
        failing(Code.UNAVAILABLE, 1 if shape[0] == "U" else 0)(visit)
        return visit.requests[0]

    inbound, outbound = ServerGuard(), ClientGuard(RETRY)
    server = StackedServer(any_rig, [inbound], handler, guard=inbound, compression=compression)
    relay = Relay(any_rig, server).open()
    client = StackedClient(any_rig, relay.target, [outbound], guard=outbound)
    assert client.call(shape, large, timeout=30, compression=compression).messages == [large]
    assert [size < len(large) for size in relay.carried] == [compression is grpc.Compression.Gzip] * 2


@pytest.mark.parametrize("shape", SHAPES)
def test_wait_for_ready_waits_and_the_wait_comes_off_the_deadline(any_rig, shape):
    server, guard = any_rig.server(), ClientGuard()
    relay = Relay(any_rig, server)
    options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
    client = StackedClient(any_rig, relay.target, [guard], guard=guard, options=options)
    assert client.call(shape, timeout=30).code is Code.UNAVAILABLE

    pending = client.start(shape, timeout=30, wait_for_ready=True)
    time.sleep(0.1)
    assert not pending.done()
    relay.open()
    assert pending.result().messages == [b"ok"]
    assert server.visits[0].remaining < 30


def test_wait_for_ready_ends_at_the_policys_timeout(any_rig):
    guard = ClientGuard({"*": ClientPolicy(timeout=0.1)})
    client = StackedClient(any_rig, f"127.0.0.1:{free_port()}", [guard], guard=guard)
    assert client.call(wait_for_ready=True).code is Code.DEADLINE_EXCEEDED
