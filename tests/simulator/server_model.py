"""A server on a virtual clock: with the real `Shed`, or as plain grpcio."""

import math
import sys
from collections import defaultdict, deque
from functools import partial
from typing import ClassVar

from benchmarks.workloads import Batcher, Pool
from interceptors._policies.compartment.queue import Place
from interceptors._policies.compartment.slots import Compartment
from interceptors._policies.compartment.threads import Threads
from interceptors._policies.shed.limiter import QUIET_AFTER, ShedLimiter
from interceptors._policies.shed.queues import LONGEST_DEADLINE
from interceptors._policies.shed.ticket import ShedTicket
from interceptors._server.pause import Pause
from interceptors._wire import PRIORITIES
from tests.simulator.clock import VirtualClock
from tests.simulator.server_workloads import Interpreter


class Call:
    def __init__(self, job):
        self.job, self.ticket = job, None
        self.deadline = job.at + (math.inf if job.timeout is None else job.timeout)
        self.stalls, self.computed = getattr(job, "stalls", 0), 0.0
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


class _Interpreter(_Sleep):
    """Handlers and the intake of calls take turns. A thread's turn is short, but not a coroutine's."""

    def __init__(self, server, spec):
        super().__init__(server, spec)
        self.turn = sys.getswitchinterval() if server.kind == "sync" else math.inf
        self.ready, self.backlog = deque(), deque()

    def work(self, call):
        call.computed = computed = call.job.seconds * self.spec.share
        self.run(computed, partial(self.server.later, call.job.seconds - computed, self.server.done, call))

    def take_in(self, call):
        self.backlog.append(call)
        if len(self.backlog) == 1:
            self.run(self.spec.intake, self._taken_in)

    def _taken_in(self):
        self.server.arrive(self.backlog.popleft())
        if self.backlog:
            self.run(self.spec.intake, self._taken_in)

    def run(self, seconds, then):
        self.ready.append((seconds, then))
        if len(self.ready) == 1:
            self.server.later(min(seconds, self.turn), self._switch)

    def _switch(self):
        seconds, then = self.ready.popleft()
        if self.ready:
            self.server.later(min(self.ready[0][0], self.turn), self._switch)
        if seconds > self.turn:
            self.run(seconds - self.turn, then)
        else:
            then()


class _Service:
    def __init__(self, server, shed):
        self.limiter = ShedLimiter(shed, None, lambda change: server.changes.append((server.clock(), change)))
        self.compartment = Compartment(server.clock)
        self.compartment.configure(self.limiter, None)
        self.reviewing = False

    def pause(self, step):
        self.compartment.change(lambda _: self.limiter.pause(step))


class Server:
    """Methods are named "Method" or "Service/Method". On sync, all services share one executor."""

    KINDS: ClassVar = {Pool: _Pool, Batcher: _Batcher, Interpreter: _Interpreter}

    def __init__(self, workload, kind, shed=None, burns=0.0):
        """Each call is reported to have held the interpreter for `burns` of its seconds."""
        self.burns, self.shed = burns, shed
        self.clock, self.kind = VirtualClock(), kind
        self.cancels = workload.cancels and kind == "aio"
        self.stops = getattr(workload, "stops", ())
        self.resources = {
            name: self.KINDS[type(spec)](self, spec) for name, spec in workload.resources.items()
        }
        self.resources[None] = _Sleep(self)
        self.interpreter = next(
            (each for each in self.resources.values() if type(each) is _Interpreter), None
        )
        self.threads = workload.threads if kind == "sync" else math.inf
        self.pool = Threads(workload.threads) if kind == "sync" else None
        self.running = self.most_running = self.arrived = 0
        self.queue, self.changes = deque(), []
        self.services = defaultdict(partial(_Service, self, shed))
        self.calls = [Call(job) for job in workload.jobs]
        for call in self.calls:
            self.later(call.job.at, self.interpreter.take_in if self.interpreter else self.arrive, call)

    @property
    def compartment(self):
        return self.services[""].compartment

    def run(self):
        self.clock.run()
        return self

    def later(self, delay, job, *arguments):
        """For what the server's process does, which is nothing while it is stopped."""
        now = self.clock.now
        for start, end in self.stops:
            if start <= now + delay < end:
                return self.clock.later(delay, partial(self.later, end - now - delay + 1e-9, job, *arguments))
        self.clock.later(delay, partial(job, *arguments))

    def arrive(self, call):
        self.arrived += 1
        job, now = call.job, self.clock()
        if self.shed is None or call.deadline <= now:
            self.queue.append(call)
            return self._serve()
        call.service = service = self.services[job.method.rpartition("/")[0]]
        rank = PRIORITIES.index(job.priority)
        call.ticket = ticket = ShedTicket(
            service.limiter, rank, None, partial(self.later, 0, self._woken, call)
        )
        self._describe(call, ticket)
        if service.compartment.enter(ticket) is not Place.WAITING:
            return self._woken(call)
        if (wait := service.limiter.useful_wait(ticket)) < math.inf:
            self.later(wait, self._give_up, call)
        if not service.reviewing:
            self._review(service)

    def _describe(self, call, ticket):
        ticket.method, ticket.streams = call.job.method, call.job.stream
        ticket.timeout = ticket.deadline = call.deadline - self.clock()
        ticket.paced = call.job.stream and ticket.timeout <= LONGEST_DEADLINE
        ticket.threads, ticket.unread = self.pool, call.stalls > 0

    def _give_up(self, call):
        if call.ticket.place is Place.WAITING:
            call.service.compartment.give_up(call.ticket)
            self._woken(call)

    def _review(self, service):
        service.compartment.change(service.limiter.review)
        service.reviewing = service.compartment.waiting.size > 0
        if service.reviewing:
            self.later(QUIET_AFTER / 4, self._review, service)

    def _woken(self, call):
        if call.ticket.place is Place.HOLDING:
            self._start(call)
        else:
            call.outcome, call.ended = "refused", self.clock()

    def _serve(self):
        while self.queue and (self.shed or self.running < self.threads):
            if (call := self.queue.popleft()).deadline > self.clock():
                self._start(call)
            else:
                call.outcome, call.ended = "late", call.deadline

    def _start(self, call):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        call.started = self.clock()
        if call.stalls:
            self.later(min(call.stalls, max(0, call.deadline - call.started)), self._hang_up, call)
            return
        self.resources[call.job.resource].work(call)
        if self.kind == "aio" and call.deadline < math.inf and not call.computed:  # grpcio cancels its task
            self.later(max(0, call.deadline - call.started), self.done, call, True)

    def _hang_up(self, call):
        call.outcome, call.ended = "late", self.clock()
        self.running -= 1
        return call.service.compartment.leave(call.ticket) if self.shed else self._serve()

    def done(self, call, cut=False):
        if call.outcome is not None:
            return
        now = self.clock()
        for start, end in self.stops:
            if start <= now < end:
                return self.later(0, self.done, call, cut)
        late = cut or now > call.deadline
        call.outcome, call.ended = "late" if late else "answered", now
        self.running -= 1
        if self.shed is None:
            return self._serve()
        ticket, service = call.ticket, call.service
        ticket.late, ticket.cut, ticket.interpreter_seconds = late, cut, call.computed or self.burns
        service.compartment.answered(ticket)
        if self.interpreter and service.limiter.calls_for_pause(ticket):
            service.pause(1)
            self._sit_out(Pause(self, ticket.interpreter_seconds, partial(service.pause, -1), self.clock))
        service.compartment.leave(ticket)

    def _sit_out(self, pause):
        self.later(pause.TICK, self.interpreter.run, 0, lambda: pause.caught_up() or self._sit_out(pause))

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
