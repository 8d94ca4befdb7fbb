"""Real SDKs under the launcher: Google's Pub/Sub client against a stand-in, and aetcd against etcd.

Each is given a loopback address and no credentials, so neither looks for any other host.
"""

import contextlib
import importlib.util
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from interceptors import ClientGuard, ClientPolicy, Refusal, ServerPolicy, deadline, priority, refusal
from tests.support.components import eventually, free_port, listening, program
from tests.support.rig import SHAPES, WAIT, Code, failing


def needs(module):
    found = importlib.util.find_spec(module.rpartition(".")[0] or module) and importlib.util.find_spec(module)
    return pytest.mark.skipif(
        not found, reason=f"{module} needs a newer protobuf than the oldest versions have"
    )


@pytest.fixture
def pubsub():
    """The topic `quick` answers, and any other call hangs. `seen` has each call's metadata keys."""
    seen = []

    class Publisher(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(self.answer)

        def answer(self, request, context):
            seen.append({key for key, _ in context.invocation_metadata()})
            if b"quick" not in request:
                eventually(lambda: not context.is_active(), 3 * WAIT)
            return b"\n\x011"  # one message id

    server = grpc.server(ThreadPoolExecutor(4), [Publisher()])
    server.target, server.seen = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", seen
    server.start()
    yield server
    server.stop(0)


@pytest.mark.slow
@needs("google.pubsub_v1")
def test_pubsub(launch, pubsub):
    source = """
import asyncio
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import pubsub_v1
from google.pubsub_v1 import PublisherAsyncClient, PublisherClient
from interceptors import deadline, refusal

options = {"credentials": AnonymousCredentials(), "client_options": {"api_endpoint": sys.argv[1]}}
message = {"topic": "hangs", "messages": [{"data": b"x"}]}

def describe(error):
    kinds = (exceptions.RetryError, deadline.Exceeded, exceptions.DeadlineExceeded)
    return [[isinstance(error, kind) for kind in kinds], refusal(error).reason, refusal(error).may_have_run]

say(pubsub_v1.PublisherClient(**options).publish("quick", b"x").result())
client = PublisherClient(**options)
for seconds, call in [(0.3, lambda: client.publish(message)), (0, lambda: client.delete_topic(topic="t"))]:
    try:
        with deadline.after(seconds):
            call()
    except exceptions.GoogleAPIError as error:
        say(describe(error))

async def main():
    client = PublisherAsyncClient(**options)
    say(list((await client.publish(message | {"topic": "quick"})).message_ids))
    try:
        with deadline.after(0.3):
            await client.publish(message)
    except exceptions.GoogleAPIError as error:
        say(describe(error))

asyncio.run(main())
"""
    run = launch(source, "[client]", pubsub.target, PUBSUB_EMULATOR_HOST=pubsub.target)
    assert run.next() == "1" and "x-request-tag" in pubsub.seen[0]
    # Publish retries DEADLINE_EXCEEDED for ten minutes. DeleteTopic does not, and keeps its usual error.
    ended = [[True, True, False], "expired", True]
    assert [run.next() for _ in range(4)] == [ended, [[False, False, True], "expired", False], ["1"], ended]
    assert run.wait() == 0


@pytest.fixture
def etcd(tmp_path):
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    options = {
        "data-dir": tmp_path / "etcd",
        "listen-client-urls": client,
        "advertise-client-urls": client,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
        "heartbeat-interval": 20,
        "election-timeout": 100,
    }
    command = [program("etcd"), *(f"--{name}={value}" for name, value in options.items())]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        eventually(lambda: listening(int(client.rpartition(":")[2])))
        yield client.rpartition(":")[2]


@pytest.mark.slow
@needs("aetcd")
def test_etcd(launch, etcd):
    source = """
import asyncio, aetcd
from interceptors import deadline, refusal

async def main():
    async with aetcd.Client("127.0.0.1", int(sys.argv[1])) as client:
        await client.put(b"key", b"first")
        with deadline.after(0.3):  # the shared watch stream is opened during this request
            watch = await client.watch(b"key")
            await asyncio.sleep(0.4)
            try:
                await client.get(b"key")
            except aetcd.ClientError as error:
                say(refusal(error).reason)
        await client.put(b"key", b"second")
        say((await anext(aiter(watch))).kv.value.decode())

asyncio.run(main())
"""
    run = launch(source, '[client."etcdserverpb.Watch"]\ninherit = false', etcd)
    assert [run.next(), run.next()] == ["expired", "second"]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_method_can_inherit_nothing(rig, shape):
    server = rig.server()
    client = rig.client(server, {"rig.Free": ClientPolicy(inherit=False)})
    with deadline.after(0), priority("low"):
        assert client.call(shape).code is Code.DEADLINE_EXCEEDED
        assert client.call(f"rig.Free/{shape}").code is Code.OK
    assert server.visits[0].remaining is None and "x-request-priority" not in server.visits[0].metadata


class SdkError(Exception):
    pass


def raised(error, cause=None, during=None):
    error.__cause__, error.__context__ = cause, during
    return error


def test_a_refusal_is_found_in_what_wraps_it_and_nowhere_else(rig):
    client = rig.client(rig.server(failing(Code.INTERNAL)))
    with deadline.after(0):
        ours = client.call().error
    keeper = SdkError()
    keeper.response = ours
    for wrapper in (raised(SdkError(), ours), SdkError("text", ours), keeper, raised(KeyError(), keeper)):
        assert refusal(wrapper) == Refusal("expired", local=True, may_have_run=False)
    assert refusal(type("RetryError", (Exception,), {})(ours)).may_have_run
    loop = SdkError()
    for other in (
        raised(SdkError(), during=ours),
        raised(client.call().error, ours),
        raised(loop, loop),
        None,
    ):
        assert refusal(other) is None


@pytest.mark.parametrize("code", [Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE])
def test_a_wrapped_outage_leaves_a_handler_as_a_bare_one_does(rig, code):
    below = rig.client(rig.server(failing(code)), guard=ClientGuard(), kind="sync")

    def handler(visit):
        raise SdkError from below.call().error

    assert rig.client(rig.server(handler, {"*": ServerPolicy(idempotent=True)})).call().code is code
