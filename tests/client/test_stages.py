"""What the adapters do for a stage: attempts that overlap, news of headers, and waits."""

import pytest

from interceptors import Bulkhead, ClientPolicy
from interceptors._client.attempt import Stage
from tests.support.components import eventually
from tests.support.rig import WAIT, Abort, Code, failing, path


class Recorder(Stage):
    def __init__(self, on_admit=lambda attempt: None):
        self.news, self._on_admit = [], on_admit

    def admit(self, attempt, now):
        attempt.permits[self] = None
        return self._on_admit(attempt)

    def heard(self, attempt, permit):
        self.news.append("headers")

    def answered(self, attempt, permit):
        self.news.append("message")

    def settle(self, attempt, permit):
        self.news.append((attempt.number, attempt.code))


def staged(rig, server, shape, stage):
    client = rig.client(server, {"*": ClientPolicy(bulkhead=Bulkhead(2))})
    client.guard._plans[path(shape)].stages += (stage,)
    return client


def one_more(attempt):
    if not attempt.call.attempts:
        attempt.call.overlap(0.01)


def by_attempt(rig, *handlers):
    """A server that answers neither attempt until both have come."""
    both = rig.event()

    def handler(visit):
        both.set() if visit.number == 2 else both.wait(WAIT)
        return handlers[int(visit.metadata.get("x-request-attempt", 0))](visit)

    return rig.server(handler)


def hangs(visit):
    visit.ended.wait(2 * WAIT)
    return b"too late"


@pytest.mark.parametrize("winner", [1, 2])
def test_the_first_of_two_attempts_to_answer_wins_and_the_other_is_cancelled(rig, winner):
    handlers = [lambda visit: b"won", hangs]
    server, stage = by_attempt(rig, *(handlers if winner == 1 else reversed(handlers))), Recorder(one_more)
    client = staged(rig, server, "UU", stage)
    outcome = client.start().result()
    assert (outcome.messages, outcome.code) == ([b"won"], Code.OK)
    assert stage.news == [(winner, "OK"), (3 - winner, None)]
    assert all(visit.ended.wait(WAIT) for visit in server.visits)
    assert client.guard.snapshot()["compartments"]["rig.Service"]["in_use"] == 0


@pytest.mark.parametrize("loser", [1, 2])
def test_an_error_waits_for_the_other_attempt(rig, loser):
    def wins_later(visit):
        eventually(lambda: stage.news)
        return b"won"

    stage, handlers = Recorder(one_more), [failing(Code.INTERNAL), wins_later]
    server = by_attempt(rig, *(handlers if loser == 1 else reversed(handlers)))
    assert staged(rig, server, "UU", stage).start().result().messages == [b"won"]
    assert stage.news == [(loser, "INTERNAL"), (3 - loser, "OK")]


def test_cancelling_the_call_cancels_both_attempts(rig):
    server, stage = by_attempt(rig, hangs, hangs), Recorder(one_more)
    pending = staged(rig, server, "UU", stage).start()
    server.visited(2)
    pending.cancel()
    assert pending.result().code is Code.CANCELLED
    assert all(visit.ended.wait(WAIT) for visit in server.visits)
    eventually(lambda: sorted(stage.news) == [(1, None), (2, None)])


def listening():
    return Recorder(lambda attempt: setattr(attempt, "wants_headers", True))


@pytest.mark.parametrize("shape", ["US", "SU", "SS"])
def test_a_stage_hears_of_headers_the_first_message_and_the_end(rig, shape):
    def handler(visit):
        visit.context.send_initial_metadata(())
        eventually(lambda: stage.news)
        yield from (b"one", b"two")

    stage = listening()
    assert staged(rig, rig.server(handler), shape, stage).start(shape).result().code is Code.OK
    assert stage.news == ["headers", "message", (1, "OK")]


def test_a_status_alone_is_not_taken_for_headers(rig, monkeypatch):
    def handler(visit):
        raise Abort(Code.INTERNAL)

    monkeypatch.setattr("interceptors._private.grpcio.STATUS_LAG", WAIT)  # however busy the machine is
    stage = listening()
    assert staged(rig, rig.server(handler), "US", stage).start("US").result().code is Code.INTERNAL
    assert stage.news == [(1, "INTERNAL")]


@pytest.mark.parametrize("style", ["call", "start"])
def test_a_stage_that_waits_is_asked_again_when_it_wakes_the_call(rig, style):
    asked = []

    def wait_until_told(attempt):
        asked.append(attempt)
        return None if told.is_set() else 1000.0

    told, server = rig.event(), rig.server()
    client = staged(rig, server, "UU", Recorder(wait_until_told))
    outcome = rig.threads.submit(client.call) if style == "call" else client.start()
    eventually(lambda: asked)
    assert not server.visits
    told.set()
    asked[0].call.wake()
    assert outcome.result().code is Code.OK
