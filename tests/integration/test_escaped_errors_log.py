"""An escaped downstream error is logged in place of a traceback, so one kind must not hide another."""

from tests.support.rig import Abort, Code, Rig


def test_a_timeout_does_not_silence_the_outage_that_follows(caplog):
    def backend(visit):
        raise Abort(Code.DEADLINE_EXCEEDED if visit.number == 1 else Code.UNAVAILABLE)

    with Rig() as rig:
        downstream = rig.client(rig.server(backend))
        client = rig.client(rig.server(lambda visit: downstream.call().unwrap()), guard=None)
        for _ in range(3):
            client.call()
    assert caplog.text.count("failed with DEADLINE_EXCEEDED") == 1
    assert caplog.text.count("failed with UNAVAILABLE") == 1
