"""A gateway and its backends on a virtual clock, with the real queues and limiters, or with no guard."""

import math
import random
from collections import deque
from functools import partial
from typing import NamedTuple

from interceptors._policies.compartment.limiter import Limiter
from interceptors._policies.compartment.queue import Place
from interceptors._policies.compartment.slots import Compartment
from interceptors._policies.compartment.threads import Threads
from interceptors._policies.shed.limiter import QUIET_AFTER, ShedLimiter
from interceptors._policies.shed.ticket import ShedTicket
from interceptors._request import Habits, Request
from tests.simulator.clock import VirtualClock

HOP, MARGIN = 0.0005, 0.005
OK, REFUSED, LATE = "ok", "refused", "late"


class Tenant(NamedTuple):
    name: str | None
    rate: float  # requests a second
    seconds: float  # of each call
    deadline: float | None = None  # if not the graph's


class Graph(NamedTuple):
    stages: tuple[int, ...]  # how many calls are made at once, in turn. With none there is no gateway
    tenants: tuple[Tenant, ...]
    deadline: float
    seconds: float  # for which requests arrive
    kind: str = "aio"
    backends: int = 1
    replicas: int = 1
    size: int = 4  # of each replica's pool
    threads: int = 64  # of a sync replica
    spread: float = 0.0
    logs_in: object = None  # each request is first answered at once by this backend: "other", or its number


class Call(Request):
    """One call at one server. At the gateway it is the request too."""

    ticket = outcome = None
    refused_below = False

    def __init__(self, tenant, deadline, reply, stamp=None):
        self.tenant, self.deadline, self.reply, self.stamped = tenant, deadline, reply, stamp


class Node:
    def __init__(self, chain, handler, threads, shed=None, bulkhead=None, trusts=False):
        self.clock, self.handler, self.trusts, self.compartment = chain.clock, handler, trusts, None
        self.threads, self.pool = threads, Threads(threads) if threads and shed else None
        self.habits, self.queue, self.changes = Habits(), deque(), []
        self.running = self.in_flight = 0
        self.reviewing = False
        if shed or bulkhead:
            note = lambda change: self.changes.append((self.clock(), change))  # noqa: E731
            self.limiter = ShedLimiter(shed, bulkhead, note) if shed else Limiter(bulkhead.max_concurrent)
            self.compartment = Compartment(self.clock)
            self.compartment.configure(self.limiter, bulkhead)

    def arrive(self, call):
        call.arrived, call.habits = (now := self.clock()), self.habits
        if self.trusts:
            call.inherit(call.stamped)
        if self.compartment is None or call.deadline <= now:
            self.queue.append(call)
            return self._serve()
        call.ticket = ticket = ShedTicket(
            self.limiter, 2, None, partial(self.clock.later, 0, partial(self._woken, call))
        )
        ticket.timeout, ticket.threads, ticket.digest = call.deadline - now, self.pool, call.tenant.name
        ticket.age = call.age
        ticket.began, ticket.draw = now - call.age if call.begun else None, call.draw
        ticket.request_timeout = ticket.timeout + call.age
        if self.compartment.enter(ticket) is not Place.WAITING:
            return self._woken(call)
        sheds = isinstance(self.limiter, ShedLimiter)
        wait = self.limiter.useful_wait(ticket) if sheds else ticket.timeout - 1.25 * call.tenant.seconds
        self.clock.later(max(0, wait), lambda: self.compartment.give_up(ticket) and self._woken(call))
        if sheds and not self.reviewing:
            self._review()

    def _review(self):
        self.compartment.change(self.limiter.review)
        self.reviewing = self.compartment.waiting.size > 0
        if self.reviewing:
            self.clock.later(QUIET_AFTER / 4, self._review)

    def _woken(self, call):
        if call.ticket.place is Place.HOLDING:
            return self._start(call)
        self.compartment.leave(call.ticket)
        call.reply(REFUSED)

    def _serve(self):
        while self.queue and (self.compartment or self.running < (self.threads or math.inf)):
            call = self.queue.popleft()
            self._start(call) if call.deadline > self.clock() else call.reply(LATE)

    def _start(self, call):
        self.running += 1
        self.handler(call, partial(self._done, call))
        if not self.threads:  # grpcio cancels an async handler at the deadline
            self.clock.later(max(0, call.deadline - self.clock()), partial(self._done, call, LATE))

    def _done(self, call, outcome):
        if call.outcome is None:
            ran_out = self.clock() > call.deadline - (0 if outcome == OK else 4 * MARGIN)
            call.outcome = LATE if ran_out else outcome
            self.running -= 1
            if (ticket := call.ticket) is not None:
                ticket.late, ticket.cut = ran_out, ran_out and outcome != OK
                ticket.refused_below = outcome == REFUSED and call.calls_made > 1
                self.compartment.answered(ticket)
                self.compartment.leave(ticket)
            self._serve()
            call.reply(call.outcome)


class _Pool:
    def __init__(self, chain):
        self.chain, self.busy, self.queue = chain, 0, deque()

    def __call__(self, call, done):
        self.queue.append((call, done))
        self._serve()

    def _serve(self):
        graph, clock = self.chain.graph, self.chain.clock
        while self.queue and self.busy < graph.size:
            call, done = self.queue.popleft()
            if call.outcome is None:
                seconds = call.tenant.seconds * self.chain.draw.lognormvariate(
                    -(graph.spread**2) / 2, graph.spread
                )
                self.busy += 1
                seconds = min(seconds, call.deadline - clock() + 1e-9) if graph.kind == "aio" else seconds
                clock.later(seconds, partial(self._done, done))

    def _done(self, done):
        self.busy -= 1
        self._serve()
        done(OK)


class Chain:
    """`backend` and `gateway` are a `Node`'s settings."""

    def __init__(self, graph, seed, backend=None, gateway=None):
        self.graph, self.clock, self.draw = graph, VirtualClock(), random.Random(f"chain {seed}")
        sync, self.tokens, self.ended = graph.kind == "sync", 10.0, []
        self.backends = [
            [Node(self, _Pool(self), sync and graph.threads, **backend or {}) for _ in range(graph.replicas)]
            for _ in range(graph.backends)
        ]
        self.front = self.backends[0][0]
        if graph.stages:
            self.front = Node(self, partial(self._stage, 0, 0), sync and 256, **gateway or {})
        for tenant in graph.tenants:
            arrivals, at = random.Random(f"{tenant.name} {seed}"), 0.0
            while (at := at + arrivals.expovariate(tenant.rate)) < graph.seconds:
                call = Call(
                    tenant, at + (tenant.deadline or graph.deadline), partial(self._ended, tenant, at)
                )
                self.clock.later(at, partial(self.front.arrive, call))
        self.clock.run()

    def _ended(self, tenant, at, outcome):
        self.ended.append((tenant, at, self.clock(), outcome))

    def _stage(self, number, made, request, done):
        if number == len(self.graph.stages):
            return done(OK)
        count, outcomes = self.graph.stages[number], []
        if self.graph.logs_in is not None and not number:
            request.calling(self.graph.logs_in)
            request.called(self.graph.logs_in, answered=True)

        def ended(backend, outcome):
            request.called(backend, answered=outcome == OK)
            outcomes.append(outcome)
            if outcome != OK:
                done(outcome)
            elif outcomes.count(OK) == count and request.outcome is None:
                self._stage(number + 1, made + count, request, done)

        for each in range(made, made + count):
            backend, had_draw = each % len(self.backends), request.draw is not None
            request.calling(backend)
            if request.draw is not None and not had_draw:
                request.draw = self.draw.getrandbits(32)  # the real one is not seeded
            self.tokens = min(10.0, self.tokens + 0.1)
            self._attempt(request, backend, partial(ended, backend), 3)

    def _attempt(self, request, backend, ended, attempts):
        """To the less loaded of two replicas. A refusal is retried within a budget, as by default."""
        replicas = self.backends[backend]
        replica = min(self.draw.sample(replicas, min(2, len(replicas))), key=lambda each: each.in_flight)

        def replied(outcome):
            replica.in_flight -= 1
            if outcome == REFUSED and attempts > 1 and self.tokens >= 1 and request.outcome is None:
                self.tokens -= 1
                backoff = 0 if len(replicas) > 1 else self.draw.uniform(0, 0.1)
                return self.clock.later(
                    backoff, partial(self._attempt, request, backend, ended, attempts - 1)
                )
            ended(outcome)

        replica.in_flight += 1
        reply = lambda outcome: self.clock.later(HOP, partial(replied, outcome))  # noqa: E731
        call = Call(request.tenant, request.deadline - MARGIN, reply, request.stamp(backend, self.clock()))
        self.clock.later(HOP, partial(replica.arrive, call))

    # What came of it, from three deadlines after the start

    def _answers(self, tenant):
        span = 3 * self.graph.deadline, self.graph.seconds
        return [
            (each, end - at)
            for each, at, end, outcome in self.ended
            if outcome == OK and tenant in (None, each) and span[0] <= end < span[1]
        ]

    def used(self, tenant=None):
        """The share of the backends' time that went to requests that finished."""
        graph = self.graph
        seconds = sum(each.seconds for each, _ in self._answers(tenant)) * (sum(graph.stages) or 1)
        return seconds / (graph.seconds - 3 * graph.deadline) / graph.size / graph.backends / graph.replicas

    def success(self, tenant=None, since=0.0):
        outcomes = [
            outcome == OK for each, at, _, outcome in self.ended if tenant in (None, each) and at >= since
        ]
        return sum(outcomes) / len(outcomes)

    def median(self):
        latencies = sorted(latency for _, latency in self._answers(None))
        return latencies[len(latencies) // 2]
