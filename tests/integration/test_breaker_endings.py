"""Each row of the table of endings in docs/breakers.md, for each call shape, with the default breaker."""

import re
import time

import grpc
import pybreaker
import pytest

from interceptors import ClientGuard, ClientPolicy, RateLimit
from interceptors._policies.breaker import STAYS_OPEN
from interceptors.testing import ManualClock
from tests.support.components import ROOT, eventually
from tests.support.rig import SHAPES, Abort, Code, failing, path

ROWS = {
    row: {"UU": unary, "US": stream, "SU": stream, "SS": stream}
    for row, unary, stream in re.findall(
        r"^\| (.+?) \| (life|failure|nothing|-) \| (life|failure|nothing) \|",
        (ROOT / "docs/breakers.md").read_text(),
        re.MULTILINE,
    )
}
ENDINGS = {}


def ending(row):
    return lambda play: ENDINGS.setdefault(row, play)


class Verdicts(pybreaker.CircuitBreakerListener):
    def __init__(self):
        self.heard = []

    def success(self, cb):
        self.heard.append("life")

    def failure(self, cb, exc):
        self.heard.append("failure")


class Scene:
    def __init__(self, rig, shape):
        self.rig, self.shape, self.server = rig, shape, rig.server(guard=None)
        self.verdicts, self.expected = Verdicts(), 0
        self.connect()

    def connect(self, policy=None, options=()):
        policies = {"*": policy or ClientPolicy(retry=None)}
        self.client = self.rig.client(self.server, policies, options=options, clock=ManualClock())
        self.client.guard.breaker(path(self.shape)).add_listener(self.verdicts)

    def call(self, handler, code, **options):
        self.server.handler = handler
        assert self.client.call(self.shape, **options).code is code
        self.expected += 1

    def prepared(self):
        """What has been heard so far is no part of the ending."""
        eventually(lambda: len(self.verdicts.heard) == self.expected)
        self.verdicts.heard.clear()
        self.expected = 0


def after(seconds, handler):
    return lambda visit: time.sleep(seconds) or handler(visit)


@ending("OK")
def ok(scene):
    scene.call(lambda visit: b"ok", Code.OK)


@ending("Anything, after a first message")
def broken_stream(scene):
    def handler(visit):
        yield b"first"
        raise Abort(Code.UNAVAILABLE)

    scene.call(handler, Code.UNAVAILABLE)


@ending("UNAVAILABLE")
def unavailable(scene):
    scene.call(failing(Code.UNAVAILABLE), Code.UNAVAILABLE)


@ending("INTERNAL or DATA_LOSS")
def handlers_errors(scene):
    for code in (Code.INTERNAL, Code.DATA_LOSS):
        scene.call(failing(code), code)


@ending("One of those three after half a second")
def late_failure(scene):
    for code in (Code.UNAVAILABLE, Code.INTERNAL):
        scene.call(after(STAYS_OPEN, failing(code)), code)


@ending("No connection")
def no_connection(scene):
    scene.server.stop()
    scene.call(None, Code.UNAVAILABLE)


@ending("UNKNOWN")
def handler_raises(scene):
    scene.call(lambda visit: 1 / 0, Code.UNKNOWN)


@ending("Any other status from the server")
def answers(scene):
    others = {
        Code.OK,
        Code.CANCELLED,
        Code.DEADLINE_EXCEEDED,
        Code.UNAVAILABLE,
        Code.INTERNAL,
        Code.DATA_LOSS,
    }
    for code in set(Code) - others:
        scene.call(failing(code), code)


@ending("A guarded server's refusal, direct or from further down")
def refusals(scene):
    for trailer in (("x-refused", f"expired {path(scene.shape)}"), ("x-refused-downstream", "breaker_open")):
        scene.call(failing(Code.DEADLINE_EXCEEDED, trailers=(trailer,)), Code.DEADLINE_EXCEEDED)


@ending("The deadline passes")
def hang(scene):
    scene.call(scene.rig.holding()[0], Code.DEADLINE_EXCEEDED, timeout=0.1)


@ending("A deadline under the method's 95th percentile passes")
def hurried(scene):
    for seconds in (0.15, 0, 0, 0, 0):
        scene.call(after(seconds, lambda visit: b"ok"), Code.OK)
    scene.prepared()
    hang(scene)


@ending("The deadline passes within a second of a refusal for overload")
def overloaded(scene):
    scene.call(failing(Code.UNKNOWN, trailers=(("x-refused-downstream", "shed"),)), Code.UNKNOWN)
    scene.prepared()
    hang(scene)


@ending("An error from a [draining](kubernetes.md) server")
def draining(scene):
    scene.call(failing(Code.UNAVAILABLE, trailers=(("x-draining", "1"),)), Code.UNAVAILABLE)


@ending("An idle timeout while the caller was awaited")
def caller_stalled(scene):
    """UNAVAILABLE, since a stream's DEADLINE_EXCEEDED would say nothing without the trailer too."""
    scene.call(failing(Code.UNAVAILABLE, trailers=(("x-idle", "client"),)), Code.UNAVAILABLE)


@ending("Cancelled, or the channel closes")
def cancelled(scene):
    scene.server.handler = scene.rig.holding()[0]
    first, second = scene.client.start(scene.shape), scene.client.start(scene.shape)
    scene.server.visited(2)
    first.cancel()
    assert first.result().code is Code.CANCELLED
    scene.client.close()
    assert second.result().code is Code.CANCELLED


@ending("Refused by the client's own guard")
def refused_here(scene):
    scene.connect(ClientPolicy(rate_limit=RateLimit(0.001, burst=1), retry=None))
    ok(scene)
    scene.prepared()
    scene.call(None, Code.RESOURCE_EXHAUSTED, timeout=10)


@ending("The caller's fault")
def too_large(scene):
    scene.connect(options=[("grpc.max_send_message_length", 1)])
    assert scene.client.call(scene.shape, timeout=10).code is not Code.OK


def test_every_row_has_a_test():
    assert list(ROWS) == list(ENDINGS)


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        (row, shape)
        for row in ENDINGS
        for shape in SHAPES
        if ROWS[row][shape] != "-" and ("first message" not in row or shape[1] == "S")
    ],
)
def test_an_ending_counts_as_the_docs_say(rig, row, shape):
    scene, verdict = Scene(rig, shape), ROWS[row][shape]
    ENDINGS[row](scene)
    expected = [] if verdict == "nothing" else [verdict] * scene.expected
    eventually(lambda: len(scene.verdicts.heard) >= len(expected))
    assert scene.verdicts.heard == expected


def unparsable(data):
    raise ValueError("does not parse")


def test_messages_that_do_not_parse_and_credentials_that_raise_are_the_callers_faults(rig):
    server, guard, verdicts = rig.server(kind="sync"), ClientGuard(), Verdicts()
    guard.breaker(path("UU")).add_listener(verdicts)
    broken = grpc.metadata_call_credentials(lambda context, give: give((), ValueError("no token")))
    with (
        guard.intercept(grpc.insecure_channel(server.target)) as plain,
        guard.intercept(grpc.secure_channel(server.target, grpc.local_channel_credentials())) as secure,
    ):
        codes = [
            plain.unary_unary(path("UU")).future(b"garbage").code(),
            plain.unary_unary(path("UU"), response_deserializer=unparsable).future(b"").code(),
            secure.unary_unary(path("UU")).future(b"", credentials=broken).code(),
        ]
    assert (codes, verdicts.heard) == ([Code.INTERNAL, Code.INTERNAL, Code.UNAVAILABLE], [])
