"""A server on a virtual clock: with the real `Shed`, or as plain grpcio. Calls themselves cost no CPU."""

import math
from collections import deque
from functools import partial

from benchmarks.workloads import Batcher, Pool
from interceptors._policies.compartment.queue import Place
from interceptors._policies.compartment.slots import Compartment
from interceptors._policies.compartment.threads import Threads
from interceptors._policies.shed.limiter import QUIET_AFTER, ShedLimiter
from interceptors._policies.shed.ticket import ShedTicket
from interceptors._wire import PRIORITIES
from tests.simulator.clock import VirtualClock


class Call:
    def __init__(self, job):
        self.job, self.ticket = job, None
        self.deadline = job.at + (math.inf if job.timeout is None else job.timeout)
        self.started = self.ended = None
        self.outcome = None  # "answered", "late" or "refused"


class _Sleep:
    def __init__(self, server, spec=None):
        self.server, self.spec = server, spec

    def work(self, call):
        self.server.clock.later(call.job.seconds, partial(self.server.done, call))


class _Pool(_Sleep):
    def __init__(self, server, spec):
        super().__init__(server, spec)
        self.busy, self.queue = 0, deque()

    def work(self, call):
        self.queue.append(call)
        self._serve()

    def _serve(self):
        server = self.server
        while self.queue and self.busy < self.spec.size:
            call, now = self.queue.popleft(), server.clock()
            seconds = (
                min(call.job.seconds, call.deadline - now + 1e-9) if server.cancels else call.job.seconds
            )
            if seconds > 0:
                self.busy += 1
                server.clock.later(seconds, partial(self._done, call))

    def _done(self, call):
        self.busy -= 1
        self._serve()
        self.server.done(call)


class _Batcher(_Sleep):
    batch = None

    def work(self, call):
        if self.batch is None:
            self.batch = []
            self.server.clock.later(self.spec.wait, partial(self._flush, self.batch))
        self.batch.append(call)
        if len(self.batch) >= self.spec.size:
            self._flush(self.batch)

    def _flush(self, batch):
        if batch is self.batch:
            self.batch = None
            for call in batch:
                self.server.clock.later(batch[0].job.seconds, partial(self.server.done, call))


class Server:
    def __init__(self, workload, kind, shed=None, burns=0.0):
        """Each call is reported to have held the interpreter for `burns` of its seconds."""
        self.burns = burns
        self.clock, self.kind = VirtualClock(), kind
        self.cancels = workload.cancels and kind == "aio"
        kinds = {Pool: _Pool, Batcher: _Batcher}
        self.resources = {name: kinds[type(spec)](self, spec) for name, spec in workload.resources.items()}
        self.resources[None] = _Sleep(self)
        self.threads = workload.threads if kind == "sync" and shed is None else math.inf
        self.running = self.most_running = 0
        self.queue, self.changes, self.compartment, self.reviewing = deque(), [], None, False
        if shed is not None:
            self.limiter = ShedLimiter(shed, None, lambda change: self.changes.append((self.clock(), change)))
            self.compartment = Compartment(self.clock)
            self.compartment.configure(self.limiter, None)
            self.pool = Threads(workload.threads) if kind == "sync" else None
        self.calls = [Call(job) for job in workload.jobs]
        for call in self.calls:
            self.clock.later(call.job.at, partial(self.arrive, call))

    def run(self):
        self.clock.run()
        return self

    def arrive(self, call):
        compartment, job = self.compartment, call.job
        if compartment is None:
            self.queue.append(call)
            return self._serve()
        rank = PRIORITIES.index(job.priority)
        call.ticket = ticket = ShedTicket(self.limiter, rank, None, partial(self._wake, call))
        ticket.method, ticket.timeout, ticket.streams = job.method, call.deadline - job.at, job.stream
        ticket.threads = self.pool
        if compartment.enter(ticket) is not Place.WAITING:
            return self._woken(call)
        if (wait := ticket.lane.useful_wait(ticket)) < math.inf:
            self.clock.later(wait, lambda: compartment.give_up(ticket) and self._woken(call))
        if not self.reviewing:
            self._review()

    def _review(self):
        self.compartment.change(self.limiter.review)
        self.reviewing = self.compartment.waiting.size > 0
        if self.reviewing:
            self.clock.later(QUIET_AFTER / 4, self._review)

    def _wake(self, call):
        self.clock.later(0, partial(self._woken, call))

    def _woken(self, call):
        if call.ticket.place is Place.HOLDING:
            self._start(call)
        else:
            call.outcome, call.ended = "refused", self.clock()

    def _serve(self):
        while self.queue and self.running < self.threads:
            if (call := self.queue.popleft()).deadline > self.clock():
                self._start(call)
            else:
                call.outcome, call.ended = "late", call.deadline

    def _start(self, call):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        call.started = self.clock()
        self.resources[call.job.resource].work(call)
        if self.kind == "aio" and call.deadline < math.inf:  # grpcio cancels the handler's task
            self.clock.later(call.deadline - call.started, partial(self.done, call, cut=True))

    def done(self, call, cut=False):
        if call.outcome is not None:
            return
        call.ended = self.clock()
        late = cut or call.ended > call.deadline
        call.outcome = "late" if late else "answered"
        self.running -= 1
        if self.compartment is None:
            return self._serve()
        call.ticket.late, call.ticket.cut, call.ticket.interpreter_seconds = late, cut, self.burns
        self.compartment.answered(call.ticket)
        self.compartment.leave(call.ticket)

    # What came of it

    def answered(self, method=None, span=(0, math.inf)):
        """The calls that were answered in time, within the span."""
        return [
            call
            for call in self.calls
            if call.outcome == "answered"
            and method in (None, call.job.method)
            and span[0] <= call.ended < span[1]
        ]

    def success(self, wanted=lambda job: True):
        outcomes = [call.outcome == "answered" for call in self.calls if wanted(call.job)]
        return sum(outcomes) / len(outcomes)

    def utilization(self, span, size, method=None):
        """Goodput as a share of a pool's capacity: the seconds of work that were not wasted."""
        return sum(call.job.seconds for call in self.answered(method, span)) / (span[1] - span[0]) / size
