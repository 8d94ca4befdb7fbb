"""The time to a stream's first message, as a client's stages see it."""

import pytest

from interceptors import ClientGuard, ClientPolicy, Retry
from interceptors._client.attempt import RESPONSE_STREAM, Stage
from interceptors._client.call import ClientCall
from interceptors._client.outgoing import Method
from interceptors.testing import ManualClock
from tests.client.test_machine import ERRORS, PATH, refusing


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
