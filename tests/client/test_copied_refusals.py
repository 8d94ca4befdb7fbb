"""A service writes, calls the same method of a follower that refuses, and passes that error on whole."""

import copy

import pytest

from interceptors import ClientPolicy, RateLimit, Refusal, Retry, ServerGuard, ServerPolicy, deadline, refusal
from tests.support.rig import SHAPES, WAIT, Abort, Code, failing, path

OBSERVING = {"*": ClientPolicy(enforce=False)}
NO_RETRY = {"*": ClientPolicy(retry=None)}


@pytest.fixture
def follower(rig):
    limit = RateLimit(per_second=100, burst=1)
    server = rig.server(policies={"*": ServerPolicy(rate_limit=limit)}, clock=lambda: 0.0)
    assert rig.client(server).call().code is Code.OK
    return server


def copying(onward, *, forwards=False, **options):
    def handler(visit):
        outcome = onward.call(visit.method[-2:], metadata=visit.pairs if forwards else None, **options)
        assert "x-refused" in outcome.trailers
        raise Abort(outcome.code, outcome.details, tuple(outcome.trailers.items()))

    return handler


def check_is_not_believed(rig, primary, shapes=SHAPES):
    client = rig.client(primary)
    for shape in shapes:
        for timeout in (None, WAIT, WAIT):
            before, outcome = len(primary.visits), client.call(shape, timeout=timeout)
            assert outcome.trailers["x-refused"].endswith(path(shape)) and len(primary.visits) == before + 1
            assert refusal(outcome.error) is None
            if client.kind == "aio":  # grpcio's sync errors cannot be copied
                assert refusal(copy.copy(outcome.error)) is None


def test_through_a_service_with_no_guard(rig, follower):
    onward = rig.client(follower, kind="sync", guard=None)
    check_is_not_believed(rig, rig.server(copying(onward), guard=None))


def test_through_an_observing_service_that_forwards_its_metadata(rig, follower):
    onward, guard = (
        rig.client(follower, kind="sync", guard=None),
        ServerGuard({"*": ServerPolicy(enforce=False)}),
    )
    check_is_not_believed(rig, rig.server(copying(onward, forwards=True), guard=guard))


@pytest.mark.parametrize("policies", [NO_RETRY, OBSERVING], ids=["enforcing", "observing"])
def test_through_a_guarded_channel_that_is_given_the_inbound_metadata(rig, follower, policies):
    onward = rig.client(follower, policies, kind="sync")
    check_is_not_believed(rig, rig.server(copying(onward, forwards=True), guard=None))


def test_a_refusal_by_the_services_own_client_guard(rig):
    onward = rig.client(rig.server(), kind="sync")
    check_is_not_believed(rig, rig.server(copying(onward, timeout=0), guard=None))


def test_a_true_refusal_after_a_copy_may_have_run(rig, follower):
    copies = copying(rig.client(follower, kind="sync", guard=None))
    refuses = failing(Code.RESOURCE_EXHAUSTED, trailers=(("x-refused", f"shed {path('UU')}"),))
    primary = rig.server(lambda visit: (copies if visit.number == 1 else refuses)(visit), guard=None)
    client = rig.client(primary, {"*": ClientPolicy(retry=Retry(codes=["RESOURCE_EXHAUSTED"]))})
    assert refusal(client.call().error) == Refusal("shed", local=False, may_have_run=True)


def test_a_true_refusal_is_believed_however_the_attempt_is_named(rig):
    server = rig.server()
    client = rig.client(server, NO_RETRY)
    fresh, observing = rig.client(server, NO_RETRY), rig.client(server, OBSERVING)
    client.compare_clocks(server)
    server.guard.update({"*": ServerPolicy(rate_limit=RateLimit(per_second=0.001, burst=1))})
    client.call()
    for each in (client, fresh, observing):
        for shape in SHAPES:
            with deadline.after(WAIT):
                bound = each.call(shape)
            for outcome in (bound, each.call(shape)):
                assert refusal(outcome.error) == Refusal("rate_limited", local=False, may_have_run=False)


def test_of_a_repeated_trailer_the_first_counts(rig):
    trailers = [("x-refused", f"{reason} {path('UU')}") for reason in ("first", "second")]
    server = rig.server(failing(Code.RESOURCE_EXHAUSTED, trailers=trailers), guard=None)
    assert refusal(rig.client(server, NO_RETRY).call().error).reason == "first"
