"""The real client machine, chooser and hedger on a virtual clock, before modelled replicas."""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import tests.support.rig  # noqa: F401 (declares rig.Reads)
from interceptors import ClientGuard, ClientPolicy
from interceptors._client.attempt import UNARY, Attempt
from interceptors._client.call import ClientCall
from interceptors._client.outgoing import Method
from interceptors._client.replicas.stage import ReplicaStage
from interceptors._policies.replicas.chooser import Chooser
from interceptors._policies.replicas.replica import READY, Replica
from interceptors._refusals import Refused
from tests.client.test_machine import Status, refusing

READ, WRITE = "/rig.Reads/UU", "/rig.Service/UU"
TRANSIT = 0.0005


def usual(rng):
    return rng.lognormvariate(math.log(0.02), 0.25)


@dataclass
class Server:
    """`sick` takes the server, an attempt's method and its time, and gives its time and error."""

    sick: object = None
    spell: tuple = (0, math.inf)
    workers: int = 1000  # work goes on after its caller has left
    arrivals: list = field(default_factory=list)

    def __post_init__(self):
        self._free_at = [0.0] * self.workers

    def serve(self, rng, now, method, took):
        self.arrivals.append(now)
        error = None
        if self.sick and self.spell[0] <= now < self.spell[1]:
            took, error = self.sick(rng, method, took)
        if error is None and took < math.inf:
            done = max(now, self._free_at[0]) + took
            heapq.heapreplace(self._free_at, done)
            took = done - now
        return took + TRANSIT, error


def fails(share=1.0, only=None):
    def sick(rng, method, took):
        return (0, Status("UNAVAILABLE")) if rng.random() < share and only in (None, method) else (took, None)

    return sick


def refuses(rng, method, took):
    return 0, refusing(Refused("shed", "overloaded"), method)


def slower(times):
    return lambda rng, method, took: (took * times, None)


class RoundRobin:
    """Plain grpcio: no guard, and one attempt."""

    def __init__(self, world):
        self.world, self._servers = world, itertools.cycle(world.servers)

    def call(self, method):
        world = self.world
        took, error = next(self._servers).serve(world.rng, world.now, method, world.handler(world.rng))
        world.calls.append((world.now, min(took, world.deadline), error is None and took < world.deadline))


class Guarded:
    def __init__(self, world, policy):
        self.world = world
        self.guard = ClientGuard({"*": policy}, clock=world.clock)
        self.changes = Counter()
        self.chooser = Chooser(world.rng.random, lambda _, change: self.changes.update([change]))
        self.chooser.replace([Replica(str(n), lambda: READY, each) for n, each in enumerate(world.servers)])
        pool = SimpleNamespace(chooser=self.chooser, started=True, closed=False, problem=None)
        self._route = ReplicaStage(pool, lambda server: server)

    def call(self, path):
        world, method = self.world, Method(path, UNARY, refusing, route=self._route)
        plan = self.guard._plans[path]
        self._advance(
            ClientCall(plan, method, b"", world.deadline, None, None, world.clock, world.rng.random)
        )

    def _advance(self, call):
        world = self.world
        while not call.finished:
            step = call.next()
            if isinstance(step, BaseException):
                world.calls.append((call.began, world.now - call.began, False))
            elif isinstance(step, Attempt):
                took, error = step.via.serve(world.rng, world.now, call.method.path, world.handler(world.rng))
                if took >= step.timeout:
                    took, error = step.timeout, Status("DEADLINE_EXCEEDED")
                world.after(took, self._ended, call, step, error)
            else:
                if step < math.inf:
                    world.after(step + 1e-9, self._advance, call)
                return

    def _ended(self, call, attempt, error):
        if attempt.settled:
            return
        if error is None:
            call.succeeded(attempt, b"", None)
            self.world.calls.append((call.began, self.world.now - call.began, True))
        else:
            call.failed(attempt, error)
            self._advance(call)


class World:
    """Runs when it is made. With `policy=None`, the clients are plain round robin."""

    def __init__(
        self, seed, servers, policy=ClientPolicy(), *,  # noqa: B008
        seconds=20, rate=120, clients=1, handler=usual, deadline=1.0, methods=(READ,),
    ):  # fmt: skip
        self.servers, self.handler, self.deadline, self.rng = servers, handler, deadline, random.Random(seed)
        self.now, self.calls, self._events, self._order = 0.0, [], [], itertools.count()
        self.clients = [RoundRobin(self) if policy is None else Guarded(self, policy) for _ in range(clients)]
        arrivals, at = random.Random(f"arrivals {seed}"), 0.0
        while (at := at + arrivals.expovariate(rate)) < seconds:
            self.after(at, arrivals.choice(self.clients).call, arrivals.choice(methods))
        while self._events:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def clock(self):
        return self.now

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def success(self, since=0):
        ended = [good for began, _, good in self.calls if began >= since]
        return sum(ended) / len(ended)

    def p99(self, since=0):
        times = sorted(took for began, took, _ in self.calls if began >= since)
        return times[int(len(times) * 0.99)]

    def extra(self):
        return sum(len(server.arrivals) for server in self.servers) / len(self.calls) - 1

    def shares(self, start=0, end=math.inf):
        """As multiples of an even share."""
        counts = [sum(start <= at < end for at in server.arrivals) for server in self.servers]
        return [count * len(counts) / sum(counts) for count in counts]
