"""A handler that does as each request says, on the shared rig, with outcomes that can be compared."""

from typing import NamedTuple

from tests.interop.stack import StackedServer
from tests.support.rig import WAIT, Abort, Code

SERVICE = "rig.Service"
SERVERS = ("sync", "aio", "plain")  # the last is an aio server with plain `def` handlers
CLIENTS = ("sync", "interceptor", "aio")


class Outcome(NamedTuple):
    code: str
    details: str
    responses: tuple
    trailers: dict


class Seen(NamedTuple):
    metadata: dict
    time_left: float | None


class Echo:
    """A request of b"hold" waits for `release`; a status code's name fails with it."""

    def __init__(self, rig):
        self.rig, self.pool, self.release = rig, rig.threads, rig.event()
        self.seen = []
        self.act = lambda context: None

    def _handle(self, visit):
        request, left = b"".join(visit.requests), visit.native_remaining
        self.seen.append(Seen(visit.metadata, None if left is None or left > 1e9 else left))
        visit.context.set_trailing_metadata((("x-own", "kept"),))
        self.act(visit.context)
        if request == b"hold":
            assert self.release.wait(WAIT)
        if code := Code.__members__.get(request.decode()):
            raise Abort(code, "asked for")
        return [request, b"end"] if visit.method.endswith("S") else request

    def serve(self, kind, outer=None, inner=None):
        """Each layer is a guard or a fault injector."""
        if inner is None:
            return self.rig.server(self._handle, kind=kind, guard=outer).target
        self.rig.server_kind = kind
        beneath = inner.interceptor() if kind == "sync" else inner.aio_interceptor()
        return StackedServer(self.rig, [outer, beneath], self._handle, guard=outer).target

    def connect(self, target, guard=None, kind="sync"):
        """Returns call(request, shape, timeout), which gives an Outcome."""
        client = self.rig.client(target, kind=kind, guard=guard)

        def call(request=b"hi", shape="UU", timeout=None):
            ended = client.call(shape, request, timeout=timeout)
            return Outcome(ended.code.name, ended.details or "", tuple(ended.messages), ended.trailers)

        return call
