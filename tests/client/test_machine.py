"""The client's state machine with no gRPC, in seeded orders of answers, errors, timers and cancels."""

import math
import random
from collections import Counter

import grpc
import pytest

from interceptors import (
    Breaker,
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    Fallback,
    RateLimit,
    Retry,
    RetryBudget,
    Throttle,
    refusal,
)
from interceptors._client.attempt import REQUEST_STREAM, RESPONSE_STREAM, UNARY, Attempt, Stage
from interceptors._client.call import ClientCall
from interceptors._client.outgoing import Method
from interceptors._refusals import Refused
from interceptors.testing import ManualClock

PATH = "/a.B/C"


class Status(grpc.RpcError):
    def __init__(self, code, trailers=()):
        self.code, self.trailing_metadata = lambda: grpc.StatusCode[code], lambda: trailers


def refusing(refused, method):
    return Status(refused.code.name, refused.trailers(method))


ERRORS = {
    "outage": lambda: Status("UNAVAILABLE"),
    "timeout": lambda: Status("DEADLINE_EXCEEDED"),
    "answer": lambda: Status("NOT_FOUND"),
    "refused": lambda: refusing(Refused("shed", "why"), PATH),
    "pushback": lambda: refusing(Refused("rate_limited", "why", 0.3), PATH),
    "refused retry": lambda: Status("RESOURCE_EXHAUSTED", (("x-refused-retry", f"shed {PATH}"),)),
    "crash": RuntimeError,
}
NEVER_RAN = ("refused", "pushback")


class Ledger(Stage):
    """Checks the contract from a stage's side. It also waits, refuses and overlaps at random."""

    def __init__(self, rng, overlaps):
        self.rng, self.overlaps, self.out = rng, overlaps, set()

    def admit(self, attempt, now):
        assert not attempt.settled and not attempt.number
        if self in attempt.permits:
            return None
        attempt.permits[self] = permit = object()
        self.out.add(permit)
        if self.overlaps and attempt.call.attempts < 2:
            attempt.call.overlap(self.rng.choice([0, 0.05]))
        return self.rng.choice([None] * 18 + [0.01, Refused("throttled", "by chance")])

    def heard(self, attempt, permit):
        assert permit in self.out and attempt.number

    answered = heard

    def settle(self, attempt, permit):
        self.out.remove(permit)


class Caller:
    """An adapter whose transport is a list."""

    def __init__(self, world):
        self.world, rng = world, world.rng
        method = Method(PATH, rng.choice([UNARY, UNARY, RESPONSE_STREAM, REQUEST_STREAM]), refusing)
        timeout = rng.choice([None, 0, 0.2, 5])
        self.call = ClientCall(world.plan, method, b"", timeout, None, clock=world.clock, random=rng.random)
        self.call.on_wake = self.wake
        self.sent, self.endings, self.error = [], {}, None
        self.wake()

    def wake(self):
        self.ask_at = -math.inf

    def ask(self):
        call, world = self.call, self.world
        while not call.finished and self.error is None:
            self.ask_at = math.inf
            step = call.next()
            if isinstance(step, BaseException):
                self.gave_up(step)
            elif isinstance(step, Attempt):
                self.check_sending(step)
                self.sent.append(step)
            else:
                assert step > 0 and world.plan.enforce | (step == math.inf)
                self.ask_at = min(self.ask_at, world.clock() + step)
                return

    def check_sending(self, attempt):
        call, world = self.call, self.world
        assert attempt.number == len(self.sent) + 1 <= 4
        assert not call.committed
        if world.plan.enforce and call.at is not None:
            assert 0 < attempt.timeout <= call.at - world.clock()
        if self.sent:
            assert world.plan.enforce and call.shape != REQUEST_STREAM
            assert dict(attempt.metadata)["x-request-attempt"] == str(len(self.sent))
            if all(each.settled for each in self.sent):
                world.seen["retry"] += 1
                assert world.safe or all(self.endings[each] in NEVER_RAN for each in self.sent)
            else:
                world.seen["overlap"] += 1

    def gave_up(self, error):
        self.error = error
        assert all(attempt.settled for attempt in self.sent), "an error won while another attempt ran"
        if (refused := refusal(error)) is not None:
            self.world.seen[refused.reason] += 1
            assert refused.local == (not self.sent)
            assert refused.may_have_run == any(self.endings[each] not in NEVER_RAN for each in self.sent)
        assert self.call.finished == (self.call.degrader is None)

    def step(self):
        """News comes for any attempt, also for those that are settled."""
        call, rng = self.call, self.world.rng
        event = rng.choice(["ask", "headers", "message", "succeed", "succeed", *ERRORS, "cancel"])
        before = call.finished and call.status
        if event == "cancel":
            call.cancel()
        elif self.error is not None and call.degrader is not None:
            call.degraded(rng.choice([None, b"fallback"]))
            self.world.seen["fallback"] += 1
        elif event == "ask" or not self.sent:  # a timer may fire early
            self.ask()
        else:
            self.report(event, rng.choice(self.sent[-2:]))
        if before:
            assert call.status == before
        if call.finished:
            assert all(attempt.settled and not attempt.permits for attempt in self.sent)

    def report(self, event, attempt):
        call, running = self.call, not attempt.settled
        if event == "succeed":
            call.succeeded(attempt, b"ok", None)
            assert not running or (call.finished and call.status == "OK")
        elif event in ERRORS:
            self.endings.setdefault(attempt, event)
            call.failed(attempt, ERRORS[event]())
            self.ask()
        elif call.shape:
            call.heard(attempt) if event == "headers" else call.answered(attempt)


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.clock, self.safe, self.seen = ManualClock(), rng.random() < 0.6, Counter()
        budget = RetryBudget(ratio=0, min_per_second=0, burst=30)
        policy = ClientPolicy(
            retry=Retry(4, ["UNAVAILABLE"] if self.safe else None, budget=budget),
            breaker=rng.choice([None, Breaker(consecutive_failures=3, open_for=0.3)]),
            throttle=rng.choice([None, Throttle()]),
            rate_limit=rng.choice([None, RateLimit(20, 2)]),
            bulkhead=Bulkhead(rng.choice([2, 50]), max_queue=3, max_wait=rng.choice([None, 0.1])),
            fallback=rng.choice([None, Fallback(lambda request, error: b"")]),
            enforce=rng.random() < 0.85,
        )
        self.guard = ClientGuard({"*": policy}, clock=self.clock)
        self.plan = self.guard._plans[PATH]
        self.overlaps = self.safe and rng.random() < 0.5
        self.ledgers = Ledger(rng, self.overlaps), Ledger(rng, False)
        self.plan.stages = (self.ledgers[0], *self.plan.stages, self.ledgers[1])
        self.callers = []

    def run_timers(self):
        while due := [each for each in self.open() if each.error is None and each.ask_at <= self.clock()]:
            self.rng.choice(due).ask()

    def open(self):
        return [each for each in self.callers if not each.call.finished]

    def play(self):
        rng = self.rng
        for _ in range(200):
            if rng.random() < 0.2 or not self.callers:
                self.callers.append(Caller(self))
            elif rng.random() < 0.2:
                self.clock.advance(rng.choice([0.001, 0.06, 0.3]))
            else:
                rng.choice(self.open() + self.callers[-1:]).step()
            self.run_timers()
            if self.plan.enforce:
                running = sum(not attempt.settled for each in self.callers for attempt in each.sent)
                assert running <= self.plan.compartment.limiter.most
        self.drain()

    def drain(self):
        """With answers and time alone, and no cancelling, every call must end."""
        for _ in range(50):
            for each in self.open():
                if each.error is not None:
                    each.call.degraded(None)
                for attempt in each.sent:
                    each.report("succeed", attempt)
            self.clock.advance(1)
            self.run_timers()
        assert not self.open()


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_any_order_of_events_keeps_the_rules_and_returns_every_permit(first):
    seen = Counter()
    for seed in range(first, first + 100):
        world = World(seed)
        try:
            world.play()
            snapshot = world.guard.snapshot()
            assert not any(ledger.out for ledger in world.ledgers)
            assert (snapshot["compartments"]["a.B"]["in_use"], world.plan.compartment.waiting.size) == (0, 0)
            method = snapshot["methods"][PATH[1:]]
            assert method["retry_budget"] == 30 - method["retries"] - method["would_retry"]
            if not world.overlaps:
                assert method["retries"] == world.seen["retry"]
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        seen += world.seen
    reached = {
        "retry",
        "overlap",
        "fallback",
        "expired",
        "breaker_open",
        "bulkhead_full",
        "rate_limited",
        "shed",
    }
    assert reached <= seen.keys()


def overlapping():
    """A unary call with two attempts in flight, and its guard."""
    clock, guard = ManualClock(), ClientGuard({"*": ClientPolicy(bulkhead=Bulkhead(2))})
    call = ClientCall(guard._plans[PATH], Method(PATH, UNARY, refusing), b"", None, None, clock=clock)
    first = call.next()
    call.overlap(0.25)
    assert call.next() == 0.25
    clock.advance(0.25)
    second = call.next()
    assert call.next() == math.inf and guard.snapshot()["compartments"]["a.B"]["in_use"] == 2
    return guard, call, first, second


def test_the_first_answer_wins_and_the_loser_has_no_status():
    guard, call, first, second = overlapping()
    call.succeeded(second, b"ok", None)
    call.failed(first, Status("UNAVAILABLE"))
    assert (call.status, first.settled, first.code, second.code) == ("OK", True, None, "OK")
    assert guard.snapshot()["compartments"]["a.B"]["in_use"] == guard.breaker(PATH).fail_counter == 0


def test_an_error_does_not_win_while_another_attempt_runs():
    _, call, first, second = overlapping()
    call.failed(second, Status("INTERNAL"))
    assert call.next() == math.inf
    call.failed(first, last := Status("NOT_FOUND"))
    assert call.next() is last and call.status == "NOT_FOUND"
