"""The simulated server, with streams that send messages."""

import math
from collections import deque, namedtuple
from typing import ClassVar

from benchmarks.workloads import Pool, Slots
from interceptors._policies.shed.queues import LONGEST_DEADLINE
from tests.simulator.server_model import Server

# A resource: each step gives a message to every stream that waits, and takes longer the more those are.
Batches = namedtuple("Batches", ["seconds", "each"])
# A resource: all callers read through one link, which takes this long over a message.
Link = namedtuple("Link", ["seconds"])


class _Turns:
    def __init__(self, server, spec):
        self.server, self.free, self.queue = server, spec[0], deque()

    def take(self, call, then):
        self.queue.append((call, then))
        self._serve()

    def give_back(self):
        self.free += 1
        self._serve()

    def _serve(self):
        while self.queue and self.free > 0:
            call, then = self.queue.popleft()
            if not self.server.has_stopped(call):
                self.free -= 1
                then()

    def step(self, call, seconds, then):
        self.take(call, lambda: self.server.later(seconds, lambda: (self.give_back(), then())))


class _Slots(_Turns):
    def step(self, call, seconds, then):
        def work():
            call.holds = self
            self.server.later(seconds, then)

        work() if call.holds else self.take(call, work)


class _Link(_Turns):
    def __init__(self, server, spec):
        super().__init__(server, (1,))
        self.seconds = spec.seconds


class _Batches:
    def __init__(self, server, spec):
        self.server, self.spec, self.waiting, self.busy = server, spec, [], False

    def step(self, call, seconds, then):
        self.waiting.append(then)
        if not self.busy:
            self._run([])

    def _run(self, done):
        self.busy = True
        for then in done:
            then()
        batch, self.waiting = self.waiting, []
        self.busy = bool(batch)
        if batch:
            self.server.later(self.spec.seconds + self.spec.each * len(batch), self._run, batch)


class StreamServer(Server):
    """Each job is a stream. One that its deadline ends is "late", and "cut" too if it had begun to send."""

    KINDS: ClassVar = {Pool: _Turns, Slots: _Slots, Batches: _Batches, Link: _Link}

    def __init__(self, workload, kind, shed=None):
        super().__init__(workload, kind, shed)
        for call in self.calls:
            call.sent, call.first_at, call.holds, call.left, call.in_step = 0, None, None, False, False
            own = workload.first_message_timeout if shed else None
            call.first_by = min(call.deadline, call.job.at + (own or math.inf))

    def _describe(self, call, ticket):
        super()._describe(call, ticket)
        ticket.timeout, ticket.digest = call.first_by - self.clock(), getattr(call.job, "caller", None)
        ticket.paced = ticket.timeout <= LONGEST_DEADLINE

    def _woken(self, call):
        super()._woken(call)
        if call.outcome == "refused":
            call.service.compartment.leave(call.ticket)

    def has_stopped(self, call):
        """A thread goes on with its step, whatever has become of its call."""
        return call.left

    def _start(self, call):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        call.started = now = self.clock()
        if call.first_by < call.deadline:
            self.later(max(0, call.first_by - now), lambda: call.sent or self._end(call, "late"))
        if call.deadline < math.inf:
            self.later(max(0, call.deadline - now), self._end, call, "late")
        self._step(call)

    def _step(self, call):
        job, resource = call.job, self.resources[call.job.resource]
        if call.outcome is not None:
            return self._leave(call)
        if call.sent == len(job.gaps):
            return self.later(job.seconds, self._end, call, "answered")
        call.in_step = True
        if job.resource is None or not job.gaps[call.sent] or type(resource) is _Link:
            self.later(job.gaps[call.sent], self._send, call)
        else:
            resource.step(call, job.gaps[call.sent], lambda: self._send(call))

    def _send(self, call):
        call.in_step = False
        if call.outcome is not None:
            return self._leave(call)
        call.sent += 1
        if call.sent == 1:
            call.first_at = self.clock()
        if self.shed:
            call.service.compartment.answered(call.ticket)
            call.ticket.sending(self.clock)
        if type(link := self.resources[call.job.resource]) is _Link:
            link.step(call, link.seconds, lambda: self._was_read(call))
        elif call.job.reads:
            self.later(call.job.reads, self._was_read, call)
        else:
            self._was_read(call)

    def _was_read(self, call):
        if self.shed:
            call.ticket.sent()
        self._step(call)

    def _end(self, call, outcome):
        if call.outcome is None:
            call.outcome, call.ended = outcome, self.clock()
            if self.kind == "aio" or not call.in_step:
                self._leave(call)

    def _leave(self, call):
        if call.left:
            return
        call.left = True
        self.running -= 1
        if call.holds:
            call.holds.give_back()
        if self.shed is None:
            return self._serve()
        ticket, late = call.ticket, call.outcome == "late"
        ticket.completed, ticket.ran_out = not late, late
        if not call.sent:
            ticket.late = ticket.cut = late
            call.service.compartment.answered(ticket)
        call.service.compartment.leave(ticket)

    # What came of it

    def good(self, span, first_within, ends_within):
        """The streams that came within the span, and began and ended soon enough."""
        return [
            call
            for call in self.calls
            if call.outcome == "answered"
            and span[0] <= call.job.at < span[1]
            and (call.first_at or call.ended) - call.job.at <= first_within
            and call.ended - call.job.at <= ends_within
        ]

    def cut_off(self, span):
        """The share of the streams that started, which then ran out of time."""
        started = [
            call for call in self.calls if call.started is not None and span[0] <= call.job.at < span[1]
        ]
        return sum(call.outcome == "late" for call in started) / max(1, len(started))
