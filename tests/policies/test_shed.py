"""Shed against a simulated service: a pool of workers, with Poisson arrivals and a fake clock."""

import heapq
import itertools
import random
from collections import Counter, deque

import pytest

from interceptors import Shed
from interceptors._policies.gate import Gate
from interceptors._policies.line import Place, Ticket


class Service:
    def __init__(self, workers, handler_time, sigma=0.0, shed=None, seed=1):
        self.workers, self.handler_time, self.sigma = workers, handler_time, sigma
        self.deadline = 7.5 * handler_time
        self.now, self.events, self.order, self.dice = 0.0, [], itertools.count(), random.Random(seed)
        self.urgent_share = 0
        self.burns, self.cpu, self.time_at_limit = False, 0.0, Counter()
        self.gate = Gate(lambda: self.now, lambda: self.cpu)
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

        rank = 0 if self.urgent_share and self.dice.random() < self.urgent_share else 2
        ticket = Ticket(rank, None, woken)
        if self.gate.enter(ticket) is Place.WAITING:
            patience = min(self.gate.max_wait(rank), self.deadline / 2)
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

    def pass_time(self, until):
        self.cpu += self.burns * self.busy * (until - self.now)
        self.time_at_limit[self.gate.limit] += until - self.now
        self.now = until

    def run(self, load, seconds):
        """Returns goodput as a share of capacity, and the share of calls refused."""
        capacity, end, sent = self.workers / self.handler_time, self.now + seconds, 0
        self.in_time = self.refused = 0
        self.time_at_limit.clear()
        at = 0.0
        while (at := at + self.dice.expovariate(load * capacity)) < seconds:
            self.later(at, self.arrive)
            sent += 1
        while self.events and self.events[0][0] < end:
            at, _, job = heapq.heappop(self.events)
            self.pass_time(at)
            job()
        self.pass_time(end)
        return self.in_time / seconds / capacity, self.refused / max(sent, 1)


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


def burning(cores, seed):
    service = Service(cores, 0.02, seed=seed)
    service.burns, service.urgent_share = True, 0.2
    return service


@pytest.mark.parametrize("seed", range(3))
def test_a_handler_that_holds_the_interpreter_runs_alone_while_priorities_compete(seed):
    service = burning(1, seed)
    service.run(3, 2)
    assert service.run(3, 30)[0] > 0.95
    assert 25 < service.time_at_limit[1] < 29.5
    service.urgent_share = 0
    service.run(3, 20)
    assert service.time_at_limit[1] < 5


@pytest.mark.parametrize("seed", range(3))
def test_one_slot_is_not_kept_for_a_handler_that_waits_or_uses_several_cores(seed):
    waiting = burning(1, seed)
    waiting.burns = False
    for service in waiting, burning(2, seed), burning(4, seed):
        assert service.run(3, 20)[0] > 0.9
        assert service.time_at_limit[1] < 4


@pytest.mark.parametrize(("burns", "seconds"), [(True, 7), (False, 2)])
def test_one_slot_is_left_when_more_would_help(burns, seconds):
    service = burning(1, seed=1)
    service.run(3, 2)
    assert service.gate.limit == 1
    service.workers, service.burns = 4, burns
    service.run(3, seconds)
    assert service.run(3, 3)[0] > 0.85


def test_a_quiet_hour_at_one_slot_does_not_put_off_the_next_dip():
    service = burning(1, seed=1)
    service.run(3, 2)
    service.run(1e-9, 3600)
    service.run(3, 4)
    assert service.time_at_limit[1] > 3


@pytest.mark.parametrize("seed", range(6))
def test_a_quiet_spell_does_not_make_two_cores_look_like_one(seed):
    service = burning(2, seed)
    for _ in range(8):
        service.run(1e-9, 10)
        assert service.run(3, 4)[0] > 0.85


def test_a_lone_slot_serves_its_chance_queues_in_order():
    service = burning(1, seed=1)
    service.deadline, service.urgent_share = 1.0, 0
    service.gate.configure(None, Shed(max_limit=1))
    assert service.run(0.8, 120)[1] < 0.01
