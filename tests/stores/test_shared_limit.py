"""A rate limit in a real Redis: the user's client, clocks that disagree, and earlier releases."""

import hashlib
import signal
import subprocess
import time

import limits
import pytest
import redis
import redis.asyncio

from interceptors import PolicyError, RateLimit, ServerGuard, ServerPolicy, _shared_limit
from interceptors._shared_limit import SharedLimit
from interceptors.testing import ManualClock
from tests.idempotency.serving import KINDS
from tests.idempotency.test_every_store import receipt
from tests.support.components import eventually, free_port, program
from tests.support.failover import Node


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(_shared_limit, "TIMEOUT", 20)


def shared(where, burst=3):
    return SharedLimit(RateLimit(0.01, burst, redis=where), "a.B", ManualClock())


def guard(where):
    return ServerGuard({"*": ServerPolicy(rate_limit=RateLimit(0.01, 4, redis=where))}, clock=ManualClock())


def test_a_url_and_a_client_share_one_limit(served, redis_server, patient):
    with redis.Redis.from_url(redis_server.url, decode_responses=True) as client:
        servers = [served(kind, receipt, guard(client)) for kind in KINDS]
        servers.append(served("sync", receipt, guard(redis_server.url)))
        codes = [server.start().code().name for server in servers * 2]
    assert codes == ["OK"] * 4 + ["RESOURCE_EXHAUSTED"] * 4


def test_a_client_with_tls_and_a_password(stack, tmp_path, patient):
    certificate, key, port = tmp_path / "certificate.pem", tmp_path / "key.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=redis -addext subjectAltName=IP:127.0.0.1"
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([program("openssl"), *request.split(), *files], check=True, capture_output=True)
    tls = [f"tls-port {port}", f"tls-cert-file {certificate}", f"tls-key-file {key}", "tls-auth-clients no"]
    Node(stack, *tls, "requirepass hunter2")
    client = redis.Redis("127.0.0.1", port, password="hunter2", ssl=True, ssl_ca_certs=str(certificate))
    limit = shared(stack.enter_context(client), burst=1)
    eventually(lambda: limit.take(None))
    assert "hunter2" not in repr(RateLimit(1, redis=client))


@pytest.mark.parametrize("kind", KINDS)
def test_a_client_with_no_timeouts_holds_no_call_while_redis_hangs(served, redis_server, kind, caplog):
    client = redis.Redis.from_url(redis_server.url, socket_timeout=None)
    server = served(kind, receipt, guard(client))
    redis_server.process.send_signal(signal.SIGSTOP)
    assert [server.start().code().name for _ in range(5)] == ["OK"] * 4 + ["RESOURCE_EXHAUSTED"]
    assert "is local until it answers" in caplog.text
    redis_server.process.send_signal(signal.SIGCONT)


def test_a_timeout_in_the_url_holds_no_call_either(served, redis_server):
    server = served("sync", receipt, guard(f"{redis_server.url}?socket_timeout=600"))
    redis_server.process.send_signal(signal.SIGSTOP)
    assert server.start().code().name == "OK"
    redis_server.process.send_signal(signal.SIGCONT)


def test_a_socket_may_be_spelt_as_redis_py_spells_it(stack, patient):
    path = Node(stack).folder / "socket"
    assert shared(f"unix://{path}", burst=1).take(None) is None
    assert shared(f"unix://{path}", burst=1).take(None) > 0


def test_threads_that_are_stuck_on_redis_are_bounded(redis_server, monkeypatch):
    monkeypatch.setattr(_shared_limit, "TIMEOUT", 0.001)
    limit = shared(redis.Redis.from_url(redis_server.url, socket_timeout=None))
    redis_server.process.send_signal(signal.SIGSTOP)
    for _ in range(200):
        limit._clock.advance(2)
        assert not limit.worth_asking() or limit.take(None) is None
    assert len(limit._running) == 64
    redis_server.process.send_signal(signal.SIGCONT)
    eventually(limit.worth_asking)


def test_only_the_clock_of_redis_counts(redis_server, monkeypatch, patient):
    limit, real = shared(redis_server.url), time.time
    for skew in 5000, -5000, 0:
        monkeypatch.setattr(time, "time", lambda skew=skew: real() + skew)
        assert limit.take(None) is None
    monkeypatch.setattr(time, "time", lambda: real() + 5000)
    assert 240 < limit.take(None) <= 300


def test_the_window_moves(redis_server, patient):
    limit = SharedLimit(RateLimit(2, redis=redis_server.url), "a.B", time.monotonic)
    began = time.monotonic()
    for _ in range(3):
        eventually(lambda: limit.take(None) is None)
    assert time.monotonic() - began > 0.99


def test_a_limit_is_shared_with_earlier_releases(redis_server, patient):
    """They used the `limits` package, as here."""
    old = limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(redis_server.url))
    item = limits.RateLimitItemPerSecond(3, 300, namespace="grpc-guards")
    names, new = ("a.B", hashlib.sha256(b"'ann'").hexdigest()[:32]), shared(redis_server.url)
    assert [old.hit(item, *names), new.take("ann"), old.hit(item, *names)] == [True, None, True]
    assert new.take("ann") and not old.hit(item, *names)
    assert new.take("bob") is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: redis.asyncio.Redis(password="hunter2"), "a sync client"),
        (lambda: redis.Sentinel([], password="hunter2"), "master_for"),
        (lambda: redis.ConnectionPool(password="hunter2"), "or a redis-py client, not 'ConnectionPool'"),
    ],
)
def test_what_is_not_a_sync_client_is_refused(make, message):
    with pytest.raises(PolicyError, match=message) as caught:
        RateLimit(1, redis=make())
    assert "hunter2" not in str(caught.value)
