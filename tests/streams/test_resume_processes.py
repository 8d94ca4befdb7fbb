"""Streams under `Resume` while real processes die: replicas of our own, and etcd."""

import asyncio
import contextlib
import queue
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from benchmarks import tokens
from interceptors import ClientPolicy, Resume
from tests.streams.test_resume import Reader
from tests.streams.tools import Rig
from tests.support.components import eventually, free_port, listening, program
from tests.support.rig import WAIT

pytestmark = pytest.mark.slow


@pytest.mark.timeout(300)
@pytest.mark.alone
@pytest.mark.parametrize("kind", ["sync", "aio"])
def test_a_thousand_streams_outlive_sigkills_and_a_rolling_restart(kind, monkeypatch):
    # grpcio wakes each sync reader ten times a second. On a busy machine a thousand of them jam the GIL.
    monkeypatch.setattr("grpc._common.MAXIMUM_WAIT_TIMEOUT", 10)
    run = asyncio.run(tokens.outlive(kind, 1000, gap=1.0))
    assert [(stream.status, stream.tokens) for stream in run.streams if not stream.whole] == []
    assert (len(run.streams), run.cut) == (1000, 0)
    assert run.resumes >= 2000  # every replica went twice


# The fields of etcd's rpc.proto that a watch by revision needs.
ETCD = """
name: "etcd_watch.proto" syntax: "proto3"
message_type { name: "Put" field { name: "key" number: 1 type: TYPE_BYTES }
                           field { name: "value" number: 2 type: TYPE_BYTES } }
message_type { name: "Create" field { name: "key" number: 1 type: TYPE_BYTES }
                              field { name: "start_revision" number: 3 type: TYPE_INT64 } }
message_type { name: "WatchRequest" field { name: "create_request" number: 1 type_name: "Create" } }
message_type { name: "Header" field { name: "revision" number: 3 type: TYPE_INT64 } }
message_type { name: "KeyValue" field { name: "mod_revision" number: 3 type: TYPE_INT64 }
                                field { name: "value" number: 5 type: TYPE_BYTES } }
message_type { name: "Event" field { name: "kv" number: 2 type_name: "KeyValue" } }
message_type { name: "WatchResponse" field { name: "header" number: 1 type_name: "Header" }
    field { name: "created" number: 3 type: TYPE_BOOL }
    field { name: "events" number: 11 type_name: "Event" label: LABEL_REPEATED } }
"""


def etcd_messages():
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(ETCD, descriptor_pb2.FileDescriptorProto()))
    names = "Put", "WatchRequest", "WatchResponse"
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


class Etcd:
    def __init__(self, folder, stack):
        self._stack, self._port = stack, free_port()
        self.target, peer = f"127.0.0.1:{self._port}", f"http://127.0.0.1:{free_port()}"
        options = {
            "data-dir": folder / "etcd",
            "listen-client-urls": f"http://{self.target}",
            "advertise-client-urls": f"http://{self.target}",
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "heartbeat-interval": 20,
            "election-timeout": 100,
        }
        self._command = [program("etcd"), *(f"--{name}={value}" for name, value in options.items())]
        self.start()

    def start(self):
        self.process = self._stack.enter_context(subprocess.Popen(self._command, stderr=subprocess.DEVNULL))
        self._stack.callback(self.process.kill)
        eventually(lambda: listening(self._port))

    def restart(self):
        self.process.kill()
        self.process.wait()
        self.start()


@pytest.mark.parametrize("kind", ["sync", "aio"])
def test_an_etcd_watch_is_resumed_by_revision(tmp_path, kind):
    put_request, watch_request, watch_response = etcd_messages()

    def from_revision(request, last):
        watch = request.create_request
        if last is not None and last.events:
            watch.start_revision = last.events[-1].kv.mod_revision + 1
        elif last is not None and not watch.start_revision:  # it began "now", and has had no event
            watch.start_revision = last.header.revision + 1
        return request

    policies = {"etcdserverpb.Watch/Watch": ClientPolicy(resume=Resume(from_revision))}
    options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 200)]
    patient = {"timeout": 3 * WAIT, "wait_for_ready": True}
    with Rig(kind) as rig, contextlib.ExitStack() as stack:
        etcd = Etcd(tmp_path, stack)
        writer = stack.enter_context(grpc.insecure_channel(etcd.target, options))
        put = writer.unary_unary("/etcdserverpb.KV/Put", put_request.SerializeToString)
        client = rig.client(etcd.target, policies, options=options)
        coding = watch_request.SerializeToString, watch_response.FromString
        client.stub = lambda shape: client.channel.stream_stream("/etcdserverpb.Watch/Watch", *coding)
        first = watch_request(create_request={"key": b"key"})
        if kind == "aio":
            reader = Reader(rig, client, "SS", None, **patient)
            reader.do(lambda: reader.call.write(first))
        else:
            (requests := queue.SimpleQueue()).put(first)
            stack.callback(requests.put, None)
            reader = Reader(rig, client, "SS", iter(requests.get, None), **patient)
        written, seen = [], []

        def write(count):
            for _ in range(count):
                written.append(b"%d" % len(written))
                put(put_request(key=b"key", value=written[-1]), **patient)

        def read_until(enough):
            while not enough(response := reader.read()):
                seen.extend(event.kv.value for event in response.events)
            seen.extend(event.kv.value for event in response.events)

        assert reader.read().created
        etcd.restart()
        for _ in range(2):
            write(3)
            read_until(lambda response: response.events)
            etcd.restart()
            write(3)  # while nobody watches
            read_until(lambda response: response.created)
            etcd.restart()  # now the last response has no event
            read_until(lambda response: response.created)
        write(1)
        read_until(lambda response: response.events and response.events[-1].kv.value == written[-1])
        assert seen == written
        reader.do(reader.call.cancel)
