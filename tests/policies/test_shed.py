"""Shed against a simulated service: a pool of workers, with Poisson arrivals and a fake clock."""

import heapq
import itertools
import random
from collections import deque

import pytest

from interceptors import Shed
from interceptors._policies.gate import Gate
from interceptors._policies.line import Place, Ticket


class Service:
    def __init__(self, workers, handler_time, sigma=0.0, shed=None, seed=1):
        self.workers, self.handler_time, self.sigma = workers, handler_time, sigma
        self.deadline = 7.5 * handler_time
        self.now, self.events, self.order, self.dice = 0.0, [], itertools.count(), random.Random(seed)
        self.gate = Gate(lambda: self.now, lambda: 0.0)
        self.gate.configure(None, shed or Shed())
        self.busy, self.pool_queue = 0, deque()

    def later(self, delay, job):
        heapq.heappush(self.events, (self.now + delay, next(self.order), job))

    def arrive(self):
        at = self.now + self.deadline

        def woken():
            if ticket.place is Place.HOLDING:
                self.pool_queue.append((ticket, at))
                self.work()
            else:
                self.refused += 1

        ticket = Ticket(2, None, woken)
        if self.gate.enter(ticket) is Place.WAITING:
            patience = min(self.gate.max_wait(2), self.deadline / 2)
            self.later(patience, lambda: self.gate.give_up(ticket) and woken())
        else:
            woken()

    def work(self):
        while self.pool_queue and self.busy < self.workers:
            self.busy += 1
            spread = self.dice.lognormvariate(-(self.sigma**2) / 2, self.sigma)
            self.later(self.handler_time * spread, lambda job=self.pool_queue.popleft(): self.done(*job))  # noqa: B008

    def done(self, ticket, at):
        self.busy -= 1
        self.in_time += self.now < at
        self.gate.answered(ticket, late=self.now >= at)
        self.gate.leave(ticket)
        self.work()

    def run(self, load, seconds):
        """Returns goodput as a share of capacity, and the share of calls refused."""
        capacity, end, sent = self.workers / self.handler_time, self.now + seconds, 0
        self.in_time = self.refused = 0
        at = 0.0
        while (at := at + self.dice.expovariate(load * capacity)) < seconds:
            self.later(at, self.arrive)
            sent += 1
        while self.events and self.events[0][0] < end:
            self.now, _, job = heapq.heappop(self.events)
            job()
        self.now = end
        return self.in_time / seconds / capacity, self.refused / sent


SERVICES = [(1, 0.02, 0), (4, 0.04, 0), (4, 0.04, 0.5), (50, 0.1, 0.3), (2, 0.003, 0)]


@pytest.mark.parametrize("shape", SERVICES, ids=str)
@pytest.mark.parametrize("load", [2, 5])
def test_it_finds_the_limit_under_overload(shape, load):
    service = Service(*shape)
    service.run(load, 4)
    goodput, _ = service.run(load, 8)
    assert goodput > 0.9 and service.gate.limit <= 3.5 * service.workers


@pytest.mark.parametrize("shape", SERVICES[1:4], ids=str)
def test_it_refuses_next_to_nothing_below_capacity(shape):
    service = Service(*shape)
    service.run(0.7, 2)
    assert service.run(0.7, 20)[1] < 0.01
    service.run(5, 5)
    service.run(0.7, 1)
    assert service.run(0.7, 10)[1] < 0.01


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("workers", "handler_time"), [(2, 0.04), (4, 0.08), (16, 0.04), (4, 0.01)])
def test_it_follows_a_change_of_capacity(workers, handler_time, seed):
    service = Service(4, 0.04, 0.2, seed=seed)
    service.run(3, 5 + seed)
    service.workers, service.handler_time = workers, handler_time
    service.run(3, 3)
    assert service.run(3, 4)[0] > 0.85


@pytest.mark.parametrize("shape", [(50, 0.1, 0.3), (200, 0.1, 0), (100, 5, 0.3)], ids=str)
def test_a_large_service_that_starts_under_load_loses_few_calls(shape):
    assert Service(*shape).run(0.7, 10)[1] < 0.03


def test_calls_that_never_end_do_not_keep_the_limit_dipped():
    service = Service(4, 0.04)
    service.run(3, 2)
    while service.gate.limit > 4:
        service.run(3, 0.05)
    service.handler_time, service.workers = 4e4, 4e6  # the same rate of arrivals
    service.run(3, 1.5)
    assert service.gate.limit >= 7


def test_the_limit_stays_within_its_bounds():
    low, high = Service(50, 0.04, shed=Shed(max_limit=20)), Service(1, 0.04, shed=Shed(min_limit=5))
    for _ in range(30):
        low.run(2, 0.2), high.run(9, 0.4)
        assert low.gate.limit <= 20 and high.gate.limit >= 5
