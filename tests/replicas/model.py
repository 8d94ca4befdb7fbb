"""The real client machine, picker, ejector and hedger on a virtual clock, before modelled replicas."""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import tests.support.rig  # noqa: F401 (declares rig.Reads)
from interceptors import ClientGuard, ClientPolicy
from interceptors._client.attempt import RESPONSE_STREAM, UNARY, Attempt
from interceptors._client.call import ClientCall
from interceptors._client.outgoing import Method
from interceptors._client.replicas import targets
from interceptors._client.replicas.stage import ReplicaStage
from interceptors._client.stages import breaker
from interceptors._policies.replicas.ejection import Ejector
from interceptors._policies.replicas.members import Members
from interceptors._policies.replicas.picker import Picker
from interceptors._policies.replicas.replica import READY, Replica
from interceptors._refusals import Refused
from tests.client.test_machine import Status, refusing

READ, WRITE = "/rig.Reads/UU", "/rig.Service/UU"
STREAM = "/rig.Reads/US"
KEY = "x-user"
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
    keys: list = field(default_factory=list)  # of the arrivals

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
    return 0, Refused("shed", "overloaded")


def slower(times):
    return lambda rng, method, took: (took * times, None)


@dataclass
class Neighbour:
    """Another caller on the same channel. It sends `burst` calls at once, `rate` times a second."""

    rate: float
    burst: int = 1
    deadline: float = 1.0
    error: str | None = None  # that any replica gives its requests
    heavy: float = 1  # how many times longer they take


class RoundRobin:
    """Plain grpcio: no guard, and one attempt."""

    def __init__(self, world):
        self.world, self._servers = world, itertools.cycle(world.servers)

    def call(self, method, neighbour=None, key=None):
        world = self.world
        took, error = world.serve(next(self._servers), method, neighbour, key)
        good = error is None and took < world.deadline
        world.note(neighbour, world.now, min(took, world.deadline), good)


class Guarded:
    def __init__(self, world, policy):
        self.world = world
        self.guard = ClientGuard({"*": policy}, clock=world.clock)
        self.changes = Counter()
        rng = world.rng.random
        members = Members(lambda _, change: self.changes.update([change]))
        replicas = [Replica(str(n), lambda: READY, each, rng) for n, each in enumerate(world.servers)]
        members.replace(replicas[1:] if world.joins else replicas)
        if world.joins:
            world.after(world.joins, members.replace, replicas)
        pool = SimpleNamespace(members=members, ejector=Ejector(members, rng), started=True, closed=False)
        pool.picker, pool.problem = Picker(members, pool.ejector, rng), None
        pool.has_keys, pool.has_own_subset, self.members = True, False, members
        pool.unanswered = lambda replica: None
        pool.target = targets.parse("127.0.0.1:1")  # never dialled
        self._route = ReplicaStage(pool, lambda server: server)

    def call(self, path, neighbour=None, key=None):
        method = Method(path, RESPONSE_STREAM if path == STREAM else UNARY, refusing, route=self._route)
        world, plan, metadata = self.world, self.guard._plans[path], key and [(KEY, key)]
        deadline = (neighbour or world).deadline
        call = ClientCall(plan, method, b"", deadline, metadata, None, world.clock, world.rng.random)
        if world.patience:
            world.after(world.patience, call.cancel)
        self._advance(call, neighbour)

    def _advance(self, call, neighbour):
        world = self.world
        while not call.finished:
            step = call.next()
            if isinstance(step, BaseException):
                world.note(neighbour, call.began, world.now - call.began, False)
            elif isinstance(step, Attempt):
                key = dict(step.metadata).get(KEY)
                took, error = world.serve(step.via, call.method.path, neighbour, key)
                if isinstance(error, Refused):
                    error = Status(error.code.name, error.trailers(call.method.path, step.metadata))
                if took >= step.timeout:
                    took, error = step.timeout, Status("DEADLINE_EXCEEDED")
                world.after(took, self._ended, call, neighbour, step, error)
            else:
                if step < math.inf:
                    world.after(step + 1e-9, self._advance, call, neighbour)
                return

    def _ended(self, call, neighbour, attempt, error):
        if attempt.settled:
            return
        if error is None:
            if call.shape:
                call.answered(attempt, attempt.sent_at)
                self.world.after(self.world.lasts, call.succeeded, attempt, None, None)
            else:
                call.succeeded(attempt, b"", None)
            self.world.note(neighbour, call.began, self.world.now - call.began, True)
        else:
            call.failed(attempt, error)
            self._advance(call, neighbour)


class World:
    """Runs when it is made. With `policy=None`, the clients are plain round robin."""

    def __init__(
        self, seed, servers, policy=ClientPolicy(), *,  # noqa: B008
        seconds=20, rate=120, clients=1, handler=usual, deadline=1.0, methods=(READ,),
        neighbour=None, joins=None, patience=None, keys=None, weigh=None, lasts=2.0,
    ):  # fmt: skip
        self.servers, self.handler, self.deadline, self.rng = servers, handler, deadline, random.Random(seed)
        self._work = random.Random(f"work {seed}")  # so that runs which are compared get the same work
        self.now, self.calls, self._events, self._order = 0.0, [], [], itertools.count()
        self.patience = patience  # seconds after which a caller cancels
        self.weigh = weigh  # takes a server and a key, and gives how many times longer the work takes
        self.lasts = lasts  # seconds for which a stream goes on after its first message, whose time is noted
        self.joins = joins  # when the first server is added, if not at the start
        self.clients = [RoundRobin(self) if policy is None else Guarded(self, policy) for _ in range(clients)]
        arrivals, at = random.Random(f"arrivals {seed}"), 0.0
        while (at := at + arrivals.expovariate(rate)) < seconds:
            client, method = arrivals.choice(self.clients), arrivals.choice(methods)
            self.after(at, client.call, method, None, keys and keys(arrivals))
        at = 2.0
        while neighbour and (at := at + arrivals.expovariate(neighbour.rate)) < seconds:
            for _ in range(neighbour.burst):
                self.after(at, self.clients[0].call, methods[0], neighbour)
        with mock.patch.object(breaker, "random", random.Random(f"breaker {seed}")):
            while self._events:
                self.now, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)

    def serve(self, server, method, neighbour, key):
        if neighbour and neighbour.error:
            return TRANSIT, Status(neighbour.error)
        took = self.handler(self._work) * (neighbour.heavy if neighbour else 1)
        took *= self.weigh(server, key) if self.weigh else 1
        server.keys.append(key)
        return server.serve(self.rng, self.now, method, took)

    def note(self, neighbour, began, took, good):
        if neighbour is None:
            self.calls.append((began, took, good))

    def clock(self):
        return self.now

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def success(self, since=0):
        ended = [good for began, _, good in self.calls if began >= since]
        return sum(ended) / len(ended)

    def lost(self):
        return sum(not good for *_, good in self.calls)

    def p99(self, since=0):
        times = sorted(took for began, took, _ in self.calls if began >= since)
        return times[int(len(times) * 0.99)]

    def extra(self):
        return sum(len(server.arrivals) for server in self.servers) / len(self.calls) - 1

    def shares(self, start=0, end=math.inf):
        """As multiples of an even share."""
        counts = [sum(start <= at < end for at in server.arrivals) for server in self.servers]
        return [count * len(counts) / sum(counts) for count in counts]
