"""Runs a workload through the real client machine and its stages, or through no guard, on a virtual clock."""

import math
import random
from dataclasses import dataclass, field
from unittest import mock

import grpc

from interceptors import ClientGuard, ClientPolicy, refusal
from interceptors._client.attempt import RESPONSE_STREAM, UNARY, Attempt
from interceptors._client.call import ClientCall
from interceptors._client.outgoing import Method
from interceptors._client.stages import breaker, throttle
from tests.simulator.client_workloads import Fate
from tests.simulator.clock import VirtualClock

PATH = "/sim.Service/Method"
REOPEN_AFTER = 0.1  # a subscriber's wait


class Error(grpc.RpcError):
    def __init__(self, code, refused=None):
        self._code = grpc.StatusCode[code]
        self._trailers = (("x-refused", f"{refused} {PATH}"),) if refused else ()

    def code(self):
        return self._code

    def trailing_metadata(self):
        return self._trailers


@dataclass
class Seen:
    """When each thing happened."""

    sent: list = field(default_factory=list)
    failed: list = field(default_factory=list)
    answered: list = field(default_factory=list)
    refused: list = field(default_factory=list)  # by the guard
    opened: list = field(default_factory=list)  # quiet streams that the backend took


class Unguarded:
    def __init__(self, workload):
        self.clock, self.seen, self._backend = VirtualClock(), Seen(), workload.backend()
        for call in workload.calls:
            self.clock.later(call.at, lambda call=call: self.begin(call))

    def begin(self, call):
        self.send(call, 0, call.timeout, lambda fate: self.end(call, fate.code == "OK"))

    def send(self, call, attempt, timeout, then):
        clock, fate = self.clock, self._backend(self.clock.now, call, attempt)
        self.seen.sent.append(clock.now)
        if timeout is not None and fate.after > timeout:
            fate = Fate("DEADLINE_EXCEEDED", timeout)
        if fate.after == math.inf:
            self.seen.opened.append(clock.now)
            return
        if fate.code != "OK":
            self.seen.failed.append(clock.now + fate.after)
        clock.later(fate.after, lambda: then(fate))

    def end(self, call, answered):
        if answered:
            self.seen.answered.append(self.clock.now)
        elif call.stream:
            self.clock.later(REOPEN_AFTER, lambda: self.begin(call))


class Guarded(Unguarded):
    def __init__(self, workload, policy, draws):
        super().__init__(workload)
        self._random = draws.random
        self._plan = ClientGuard({"*": policy}, clock=self.clock)._plans[PATH]

    def begin(self, call):
        method = Method(PATH, RESPONSE_STREAM if call.stream else UNARY, _refusing)
        machine = ClientCall(
            self._plan, method, b"", call.timeout, None, clock=self.clock, random=self._random
        )
        self._advance(call, machine)

    def _advance(self, call, machine):
        step = machine.next()
        if isinstance(step, Attempt):
            self.send(call, step.number - 1, step.timeout, lambda fate: self._hear(call, machine, step, fate))
        elif isinstance(step, BaseException):
            if (refused := refusal(step)) and refused.local:
                self.seen.refused.append(self.clock.now)
            self.end(call, False)
        else:
            self.clock.later(step + 1e-9, lambda: self._advance(call, machine))

    def _hear(self, call, machine, attempt, fate):
        if fate.code == "OK":
            machine.succeeded(attempt, b"", None)
            self.end(call, True)
        else:
            machine.failed(attempt, Error(fate.code, fate.refused))
            self._advance(call, machine)


def _refusing(refused, path):
    return Error(refused.code.name, refused.reason)


def plain(workload):
    return _run(Unguarded(workload))


def guarded(workload, **settings):
    draws = random.Random(len(workload.calls))  # not the shared one, which other tests' threads draw from
    with mock.patch.object(breaker, "random", draws), mock.patch.object(throttle, "random", draws):
        return _run(Guarded(workload, ClientPolicy(**settings), draws))


def _run(client):
    client.clock.run(until=1000)
    return client.seen
