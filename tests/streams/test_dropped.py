"""A stream that its caller drops ends, whatever became of its earlier attempts."""

import gc

import pytest

from interceptors import Bulkhead, ClientPolicy, Resume, Retry
from interceptors._private import grpcio
from tests.streams.tools import ROOMY
from tests.support.components import eventually
from tests.support.rig import WAIT, Abort, Code

ENDINGS = {
    "failure": {},
    "idle": {"idle_timeout": ROOMY},
    "first message": {"first_message_timeout": ROOMY},
}


async def find_new(stream):
    while (message := await stream.read()) == b"old":
        pass
    return message == b"new"


def read_and_drop(rig, client, *, while_handling):
    """Like most programs, it keeps the stream in a local variable, which a traceback would keep too."""

    def read():
        try:
            raise ValueError("the program's own")
        except ValueError:
            stream = client.stub("US")(b"")
            if while_handling:
                return b"new" in stream
        return b"new" in stream

    async def read_aio():
        try:
            raise ValueError("the program's own")
        except ValueError:
            stream = client.stub("US")(b"")
            if while_handling:
                return await find_new(stream)
        return await find_new(stream)

    return rig.run(read_aio()) if client.kind == "aio" else read()


@pytest.mark.parametrize("while_handling", [False, True])
@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
def test_after_an_attempt_that_failed_under_its_reader(clients, ending, resumed, while_handling):
    if clients.client_kind == "aio_interceptors" and (resumed or not grpcio.DROPPING_CANCELS):
        pytest.skip("grpcio keeps an intercepted stream, or an interceptor does to send the rest")
    sent = [b"old"] * (resumed and ending != "first message")

    def handler(visit):
        yield from sent if visit.number == 1 else [b"new"]
        if visit.number == 1 and ending == "failure":
            visit.ended.wait(0.1)  # so that it is the reader who meets the error
            raise Abort(Code.UNAVAILABLE)
        visit.ended.wait(3 * WAIT)

    policy = ClientPolicy(
        retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0.01),
        bulkhead=Bulkhead(1),
        resume=Resume(lambda request, last: request) if resumed else None,
        **ENDINGS[ending],
    )
    server = clients.server(handler)
    client = clients.client(server, {"rig.Service/US": policy})
    assert read_and_drop(clients, client, while_handling=while_handling)
    eventually(lambda: gc.collect() + 1 and server.visits[-1].ended.is_set())
    eventually(lambda: not client.guard.snapshot()["compartments"]["rig.Service/US"]["in_use"])
