"""The time to a stream's first message: how it is measured and reported, and a client's limit on it."""

import time

import pytest

from interceptors import Breaker, ClientGuard, ClientPolicy, Retry, ServerPolicy
from interceptors._client.attempt import RESPONSE_STREAM, Stage
from interceptors._client.call import ClientCall
from interceptors._client.outgoing import Method
from interceptors.testing import ManualClock
from tests.client.test_machine import ERRORS, PATH, refusing
from tests.replicas.fleet import Fleet
from tests.streams.test_resume import Reader, resuming
from tests.streams.tools import IDLE, ROOMY, stalling, steady
from tests.support.rig import WAIT, Code, failing


class Listener(Stage):
    heard = "nothing"

    def admit(self, attempt, now):
        attempt.permits[self] = True

    def answered(self, attempt, permit):
        self.heard = attempt.first_message_after


@pytest.mark.parametrize(
    ("asks", "gets", "expected"),
    [
        (0, 0.3, 0.3),
        (0.001, 0.003, 0.003),
        (2, 2.3, 2.3),  # it was late to ask, but the message was later still
        (2, 2.001, None),
    ],
)
def test_it_is_known_only_if_the_reader_saw_the_message_arrive(asks, gets, expected):
    clock, listener = ManualClock(), Listener()
    plan = ClientGuard({"*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"]))})._plans[PATH]
    plan.stages += (listener,)
    call = ClientCall(plan, Method(PATH, RESPONSE_STREAM, refusing), b"", None, (), clock=clock)
    call.failed(call.next(), ERRORS["outage"]())
    clock.advance(1)
    attempt = call.next()
    clock.advance(gets)
    call.answered(attempt, attempt.sent_at + asks)
    assert listener.heard == pytest.approx(expected)
    assert call.first_message_after == pytest.approx(expected and 1 + expected)


def test_both_sides_report_it(rig, sdk):
    def handler(visit):
        time.sleep(0.05)
        yield b"1"
        time.sleep(0.1)
        yield b"2"

    client = rig.client(rig.server(handler, **sdk.providers), **sdk.providers)
    assert client.call("US").messages == [b"1", b"2"]
    for side in ("client", "server"):
        point, span = sdk.point("guard.time_to_first_message", guard_side=side), sdk.span(side.upper())
        assert (point.count, point.sum) == (1, span.attributes["guard.time_to_first_message"])
        assert 0.05 <= point.sum <= (span.end_time - span.start_time) / 1e9 - 0.05
    client.call("UU")
    assert len(sdk.points("guard.time_to_first_message")) == 2


def within(seconds, method="rig.Service/US", **settings):
    return {method: ClientPolicy(first_message_timeout=seconds, **settings)}


@pytest.mark.parametrize("shape", ["US", "SS"])
def test_a_stream_with_no_message_in_time_ends_and_is_not_repeated(clients, shape):
    server = clients.server(stalling(clients)[0])
    outcome = clients.client(server, within(0.3, f"rig.Service/{shape}")).call(shape)
    assert outcome.code == outcome.error.code() == Code.DEADLINE_EXCEEDED
    assert "no message within 0.3 s (the client guard's first_message_timeout)" in outcome.details
    assert server.visited(1).ended.wait(WAIT) and len(server.visits) == 1


def test_one_that_is_safe_to_repeat_goes_to_another_replica(rig):
    never, visits = rig.event(), []

    def handler(visit):
        visits.append(visit)
        return b"ok" if len(visits) > 1 or never.wait(3 * WAIT) else b""

    fleet = Fleet(rig)
    servers = fleet.servers(2, handler)
    assert fleet.client(servers, within(ROOMY, "rig.Reads/US")).call("rig.Reads/US").messages == [b"ok"]
    assert [len(server.visits) for server in servers] == [1, 1]


@pytest.mark.parametrize(
    ("method", "policies", "code"),
    [
        ("rig.Reads/US", {}, Code.OK),
        ("rig.Service/US", resuming(), Code.OK),
        ("rig.Service/US", {}, Code.DEADLINE_EXCEEDED),
    ],
)
def test_a_servers_own_limit_is_taken_as_the_clients_would_be(servers, method, policies, code):
    never = servers.event()

    def handler(visit):
        return b"ok" if visit.number > 1 or never.wait(3 * WAIT) else b""

    server = servers.server(handler, {method: ServerPolicy(first_message_timeout=ROOMY)})
    assert servers.client(server, policies).call(method).code == code


def test_it_says_nothing_of_later_messages(clients):
    server = clients.server(lambda visit: steady())
    assert clients.client(server, within(ROOMY)).call("US").code == Code.OK


@pytest.mark.parametrize(
    ("key", "shape"), [("*", "US"), ("rig.Service", "US"), ("rig.Service/UU", "UU"), ("rig.Service/SU", "SU")]
)
def test_it_covers_only_a_response_stream_under_its_own_key(rig, key, shape):
    server = rig.server(lambda visit: steady(1, 3 * IDLE))
    assert rig.client(server, within(IDLE, key)).call(shape).code == Code.OK


@pytest.mark.parametrize("came", [True, False])
def test_a_caller_that_reads_late_is_cut_only_if_no_message_came(rig, came):
    server = rig.server(stalling(rig, *[b"1"] * came)[0])
    reader = Reader(rig, rig.client(server, within(0.3)))
    server.visited(1)
    time.sleep(0.5)
    assert reader.read() == (b"1" if came else Code.DEADLINE_EXCEEDED)
    reader.do(reader.call.cancel)


def test_observing_reports_it_and_leaves_the_stream_open(rig, sdk):
    handler, release = stalling(rig)
    call = rig.client(rig.server(handler), within(IDLE, enforce=False), **sdk.providers).start("US")
    assert sdk.point("guard.idle_timeouts", guard_idle="first_message", guard_enforced=False).value == 1
    release.set()
    assert call.result().messages == [b"late"]


def test_a_retry_that_is_then_refused_leaves_the_reader_its_error(clients):
    policies = {"*": ClientPolicy(breaker=Breaker(consecutive_failures=1))}
    outcome = clients.client(clients.server(failing(Code.UNAVAILABLE)), policies).call("rig.Reads/US")
    assert (outcome.error.code(), outcome.error.details()) == (Code.UNAVAILABLE, "failure 1")
