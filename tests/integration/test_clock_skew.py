"""Servers in processes of their own, whose clocks are wrong or which are paused."""

import glob
import json
import os
import signal
import subprocess
import sys
import time

import grpc
import pytest

from interceptors import Bulkhead, ClientGuard, ClientPolicy, ServerPolicy, refusal
from tests.support.components import ROOT, eventually, freeze, missing
from tests.support.rig import SHAPES, WAIT, Code, Rig, failing

BARE = {"*": ClientPolicy(retry=None, breaker=None)}


def serve_until_stdin_closes(kind):
    def handler(visit):
        methods = server.guard.snapshot()["methods"].values()
        ignored = sum(method["ignored_deadlines"] for method in methods)
        seen = {"clock": time.time(), "left": visit.remaining, "ignored": ignored, **visit.metadata}
        return json.dumps(seen).encode()

    with Rig("sync", kind) as rig:
        server = rig.server(handler)
        print(server.target, flush=True)
        sys.stdin.read()


def skewed(rig, seconds):
    library = next(iter(glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")), None) or missing("faketime")
    faked = {"LD_PRELOAD": library, "FAKETIME": f"{seconds:+}s", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    code = f"from tests.integration.test_clock_skew import *; serve_until_stdin_closes({rig.server_kind!r})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=os.environ | faked, **pipes)
    rig.stack.enter_context(process)
    rig.stack.callback(process.kill)
    process.target = process.stdout.readline().strip()
    return process


def seen_by(client, shape="UU"):
    """What the handler saw of a call, which it must have had all the time for."""
    began = time.monotonic()
    seen = json.loads(client.call(shape, timeout=WAIT).unwrap())
    assert WAIT - (time.monotonic() - began) - 0.03 <= seen["left"] <= WAIT * 1.05
    assert seen["ignored"] == 0
    return seen


@pytest.mark.parametrize("skew", [60, 5, -60])
def test_no_call_is_failed_or_shortened_from_the_first(rig, skew):
    server = skewed(rig, skew)
    for shape in SHAPES:
        client = rig.client(server, BARE)
        first = seen_by(client, shape)
        assert "x-request-deadline" not in first and first["clock"] - skew == pytest.approx(
            time.time(), abs=4
        )
        eventually(lambda: "x-request-tag" not in seen_by(client, shape))  # noqa: B023
        assert (client.guard.snapshot()["clock_skew"] > 4) == (skew > 0)


def test_each_channel_and_replica_is_compared_by_itself(rig):
    right, ahead, guard = skewed(rig, 0), skewed(rig, 40), ClientGuard(BARE)
    client = rig.client(right, guard=guard)
    eventually(lambda: "x-request-tag" not in seen_by(client))
    seen_by(rig.client(ahead, guard=guard), "SU")

    async def spread():
        return (guard.aio_channel if client.kind == "aio" else guard.channel)([right.target, ahead.target])

    client.close()
    client.channel, compared = rig.run(spread()), set()
    while len(compared) < 2:
        if "x-request-deadline" in (seen := seen_by(client, "SU")):
            compared.add(seen["clock"] > time.time() + 20)


class Patient(grpc.UnaryUnaryClientInterceptor):
    """Keeps gRPC from ending the call, so that the server's verdict comes back."""

    def intercept_unary_unary(self, continuation, details, request):
        return continuation(details._replace(timeout=WAIT), request)


@pytest.mark.parametrize("skew", [0, 30])
def test_once_compared_a_call_that_expired_in_a_pause_is_refused(rig, skew):
    server, guard = skewed(rig, skew), ClientGuard(BARE)
    client = rig.client(server, kind="sync", guard=None)
    client.channel = guard.intercept(grpc.intercept_channel(client.channel, Patient()))
    eventually(lambda: "x-request-tag" not in seen_by(client))
    freeze(server.pid)
    pending = client.start(timeout=0.3)
    time.sleep(1)
    server.send_signal(signal.SIGCONT)
    assert refusal(pending.result().error).reason == "expired"


def test_a_server_that_does_not_tell_its_time_gets_no_absolute_deadline(rig):
    server = rig.server(guard=None)
    client = rig.client(server)
    assert all(client.call(shape, timeout=WAIT).code is Code.OK for shape in SHAPES)
    assert all("x-request-deadline" not in visit.metadata for visit in server.visits)
    assert all(0 < visit.native_remaining < 2 * WAIT for visit in server.visits)


def test_after_an_outage_the_clocks_are_compared_again(rig):
    server = rig.server(lambda visit: failing(Code.UNAVAILABLE)(visit) if visit.requests[0] == b"" else b"ok")
    client = rig.client(server)
    client.compare_clocks(server)
    server.guard.update({"*": ServerPolicy(absolute_deadline=False)})
    assert client.call(request=b"", timeout=WAIT).code is Code.UNAVAILABLE
    assert client.call(timeout=WAIT).code is Code.OK
    assert "x-request-deadline" not in server.visits[-1].metadata


def test_a_unary_call_survives_a_step_of_the_clock(rig, monkeypatch):
    server = rig.server()
    client = rig.client(server, BARE)
    client.compare_clocks(server)
    monkeypatch.setattr("interceptors._client.outgoing.time", lambda: time.time() - 2 * WAIT)
    assert client.call(timeout=WAIT).code is Code.OK
    assert server.visits[-1].metadata["x-request-attempt"] == "1"


def test_a_first_call_that_waits_for_a_plain_handler_is_refused_by_its_deadline():
    with Rig("sync", "plain") as rig:
        server = rig.server(rig.holding()[0], {"*": ServerPolicy(bulkhead=Bulkhead(1))})
        client = rig.client(server, guard=None)
        client.start()
        server.visited(1)
        outcome = client.call(timeout=0.3, metadata=[("x-request-tag", "a1 290000")])
        server.reaches(1, waiting=0)
        assert outcome.code is Code.DEADLINE_EXCEEDED and len(server.visits) == 1


def test_a_past_deadline_written_by_hand_is_obeyed_on_a_first_call(rig):
    past = [("x-request-deadline", str(int((time.time() - 1) * 1e6)))]
    server = rig.server()
    assert refusal(rig.client(server).call(metadata=past).error).reason == "expired" and not server.visits
