"""Many guarded servers in this process, each of which reports as a process of its own."""

import contextlib
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.wrappers_pb2 import StringValue

from interceptors import ClientGuard, ClientPolicy, ServerGuard
from interceptors.status import _service
from tests.support.components import eventually


def row(table, start):
    """The cells of the row that starts so, by the heading above it."""
    lines = [re.split(r" {2,}", line.strip()) for line in table.splitlines()]
    at = next(number for number, cells in enumerate(lines) if cells[0].startswith(start))
    heading = next(cells for cells in reversed(lines[:at]) if cells[0] in ("METHOD", "REPLICA"))
    return dict(zip(heading, lines[at], strict=True))


class Member(grpc.GenericRpcHandler):
    """Serves every method of its service with `handler(member, context)`, which by default calls `below`."""

    def __init__(self, fleet, name, below, handler, inbound, outbound, listen, credentials):
        self.name, self.below, self.pid = name, list(below), len(fleet.members) + 1
        self.inbound, self.outbound = ServerGuard(inbound), ClientGuard(outbound)
        self.edit = lambda report: report
        self._fleet, self._handler, self._channels = fleet, handler or Member.call_all, {}
        self.server = grpc.server(ThreadPoolExecutor(4), [self], [self.inbound.interceptor()])
        port = (
            self.server.add_secure_port(listen, credentials)
            if credentials
            else self.server.add_insecure_port(listen)
        )
        self.address = f"{listen.rpartition(':')[0]}:{port}"
        self.server.start()
        fleet.callback(self.server.stop, 0)

    def report(self):
        return _service.report([self.inbound, self.outbound]) | {"pid": self.pid, "id": str(self.pid)}

    def service(self, details):
        def status(request, context):
            return StringValue(value=json.dumps(self.edit(self.report()))).SerializeToString()

        def work(request, context):
            self._handler(self, context)
            return b""

        return grpc.unary_unary_rpc_method_handler(status if _service.METHOD in details.method else work)

    def call(self, other, **options):
        if other not in self._channels:
            channel = self._fleet.enter_context(grpc.insecure_channel(other.address))
            self._channels[other] = self.outbound.intercept(channel)
        return self._channels[other].unary_unary(f"/{other.name}/Get")(b"", **options)

    def call_all(self, context=None):
        for other in self.below:
            self.call(other)


class Fleet(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.members = []
        _service.count_calls()

    def add(self, name, *below, handler=None, inbound=None, outbound=None, listen="127.0.0.1:0", tls=None):
        self.members.append(Member(self, name, below, handler, inbound, outbound, listen, tls))
        return self.members[-1]

    @property
    def addresses(self):
        return [member.address for member in self.members]

    def send(self, member, times=6, method="Get", timeout=20):
        """From a caller with no guard. Returns once every server has counted its calls."""
        with grpc.insecure_channel(member.address) as channel:
            for _ in range(times):
                with contextlib.suppress(grpc.RpcError):
                    channel.unary_unary(f"/{member.name}/{method}")(b"", timeout=timeout)
        eventually(self._is_idle)

    def _is_idle(self):
        reports = [member.report()["guards"][0]["methods"] for member in self.members]
        return not any(method["traffic"]["running"] for each in reports for method in each.values())

    def grow(self, tiers=(8, 14, 16, 9, 3), seed=1):
        """Tiers of services, from the deepest. Some call past the next tier, and two lose a deadline."""
        chance, made = random.Random(seed), []
        for depth, size in enumerate(tiers):
            last, deeper = (made[-1] if made else []), [each for tier in made for each in tier]
            made.append([])
            for number in range(size):
                below = {*last[number::size], *chance.sample(deeper, min(len(deeper), chance.randint(0, 1)))}
                below |= set(chance.sample(last, 1)) if last and not below else set()
                outbound = {"*": ClientPolicy(inherit=False)} if depth == 1 and number in (2, 9) else None
                name = f"shop.tier{len(tiers) - depth}.Service{number}"
                made[-1].append(self.add(name, *sorted(below, key=lambda each: each.pid), outbound=outbound))
        for entry in made[-1]:
            self.send(entry, 5)
