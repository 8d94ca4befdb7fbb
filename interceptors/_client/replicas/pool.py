"""Keeps an ordinary grpcio channel open to each of a target's addresses, as those come and go.

Nothing is looked up or connected until the first use. From then on a timer does the upkeep ("chores") each
second. The timer holds the pool weakly, so a channel that is dropped is garbage-collected.
"""

from __future__ import annotations

import itertools
import logging
import math
import os
import random
import threading
import weakref
import zlib
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Protocol

import grpc

from ... import _log as log
from ... import _threads
from ..._policies.replicas.ejection import Ejector
from ..._policies.replicas.members import Members
from ..._policies.replicas.picker import Picker
from ..._policies.replicas.replica import CONNECTING, FAILED, READY, Link, Replica
from ..attempt import Attempt
from .targets import Target, dialled
from .waiters import Waiters

MOST_REPLICAS = 100
MOST_WITH_KEYS = 1000  # callers agree on a key's replica only if they choose from the same addresses
LOOK_UP_EVERY, LOOK_UP_GAP = 5.0, 1.0  # seconds between address look-ups: usual, and shortest
CHORES_EVERY = 1.0
_FIRST_POLL, _RAREST_POLL = 0.001, 0.05  # seconds between looks at the connections while calls wait

_State = grpc.ChannelConnectivity
_READY = _State.READY
_ALL_POOLS: weakref.WeakSet[Pools] = weakref.WeakSet()
_NEWS = {
    "failing": (logging.WARNING, "is shunned, as it fails more than its peers"),
    "slow": (logging.WARNING, "is shunned, as it is slower than its peers"),
    "restored": (logging.INFO, "is back in service"),
    "draining": (logging.INFO, "is draining"),
}


class Transport(Protocol):
    """What differs between sync and aio."""

    def open(self, target: str) -> tuple[Any, Callable[[], grpc.ChannelConnectivity]]:
        """A channel, and a function that gives its state and has it connect."""

    def close(self, channel: Any) -> None: ...

    def soon(self, job: _threads.Job) -> None:
        """Has `job` run where channels may be opened and closed. Any thread may ask, and is not blocked."""


class Pools:
    """A guard's pools. Replicas are numbered for the metrics, whose series must not follow addresses."""

    def __init__(self) -> None:
        self._pools: list[weakref.ref[Pool]] = []
        self.lock = threading.RLock()  # protects each pool's list of replicas
        _ALL_POOLS.add(self)

    def add(self, pool: Pool) -> None:
        with self.lock:
            self._pools = [*map(weakref.ref, self._open()), weakref.ref(pool)]

    def _open(self) -> list[Pool]:
        return [pool for ref in self._pools if (pool := ref()) is not None and not pool.closed]

    def number(self, new: list[Replica], gone: list[Replica]) -> None:
        members = {replica for pool in self._open() for replica in pool.members.replicas}
        taken = {replica.slot for replica in members.difference(gone)}
        for replica, slot in zip(new, (n for n in itertools.count() if n not in taken), strict=False):
            replica.slot = slot

    def snapshot(self) -> list[dict[str, Any]]:
        return [entry for pool in self._open() for entry in pool.members.snapshot(monotonic())]

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        for pool in self._open():
            pool.after_fork()


class Pool:
    def __init__(self, target: Target, transport: Transport, pools: Pools) -> None:
        self.target = target
        self._transport = transport
        self._pools = pools
        self.members = Members(partial(_on_change, weakref.ref(self)))
        self.ejector = Ejector(self.members, random.random)
        self.picker = Picker(self.members, self.ejector, random.random)
        self.started = self.closed = False
        self.problem: str | None = None  # why the last look-up gave nothing
        self._removed: list[Replica] = []  # whose calls have yet to finish
        self._salt = random.random()
        self._addresses: list[str] = []  # all that were last found
        self.has_keys = False  # a call with an affinity key has come
        self.has_own_subset = False  # it uses only some addresses, and other callers use others
        self._failed_at: dict[str, float] = {}  # of addresses that could not be reached
        self._looking = False
        self._looked_at, self._look_at = -math.inf, math.inf
        self._waiters = Waiters()
        self._topic = object()
        pools.add(self)

    def start(self) -> None:
        with self._pools.lock:
            if self.started or self.closed:
                return
            self.started = True
        if self.target.fixed:
            self._found(self.target.find())
        else:
            self._looking = True
            _threads.BACKGROUND.run(self._look_up)
        self._plan_chores()

    def close(self) -> list[Any]:
        """Returns the channels, for the caller to close."""
        with self._pools.lock:
            replicas = [*self.members.replicas, *self._removed]
            self.closed, self._removed = True, []
            self.members.replace([])
        return [replica.channel for replica in replicas]

    def after_fork(self) -> None:
        """The parent's timer, connections and calls are not the child's, whose first use starts afresh."""
        self._removed += self.members.replicas
        self.members.after_fork()
        self.started, self.problem, self._salt, self._waiters = False, None, random.random(), Waiters()

    def state(self, *, connect: bool) -> grpc.ChannelConnectivity:
        """As gRPC's round robin has it: the best of the replicas' states."""
        if self.closed:
            return _State.SHUTDOWN
        if not self.started:
            if connect:
                self.start()
            return _State.IDLE
        links = self.members.links(monotonic())
        if READY in links:
            return _State.READY
        connecting = CONNECTING in links or not (links or self.problem)
        return _State.CONNECTING if connecting else _State.TRANSIENT_FAILURE

    # Calls that wait for a connection

    def wake_when_connected(self, attempt: Attempt) -> None:
        """Also once the pool has closed, or if no replica can connect and the call does not wait for one."""
        if self._waiters.add(attempt):
            self._poll_after(_FIRST_POLL)

    def _poll_after(self, seconds: float) -> None:
        _threads.later(seconds, partial(self._transport.soon, partial(self._poll, seconds)))

    def _poll(self, waited: float) -> None:
        if self._waiters.wake(self.state(connect=False)):
            self._poll_after(min(_RAREST_POLL, 1.2 * waited))

    # Finding the addresses

    def look_soon(self) -> None:
        self._look_at = min(self._look_at, self._looked_at + LOOK_UP_GAP)

    def expect_keys(self) -> None:
        """From now on, it uses the same addresses as other callers."""
        with self._pools.lock:
            self.has_keys = True
        if self.has_own_subset:
            self._transport.soon(lambda: self._found(self._addresses))

    def _look_up(self) -> None:
        try:
            addresses, problem = self.target.find(), "the answer was empty"
        except Exception as error:
            addresses, problem = [], f"{type(error).__name__}: {error}"
        if not addresses:
            kept = "; the last ones are kept" if self.members.replicas else ""
            message = "Found no addresses for %s (%s)%s"
            log.sparingly(self._topic, logging.WARNING, message, self.target.name, problem, kept)
            self.problem = problem
        self._transport.soon(partial(self._found, addresses))

    def _found(self, addresses: list[str]) -> None:
        with self._pools.lock:
            self._looking, self._looked_at = False, monotonic()
            self._look_at = self._looked_at + LOOK_UP_EVERY * random.uniform(0.8, 1.2)
            if addresses and not self.closed:
                self._use(self._subset(addresses))
                self._addresses, self.problem = addresses, None
                self.has_own_subset = len(addresses) > MOST_REPLICAS and not self.has_keys

    def _subset(self, addresses: list[str]) -> list[str]:
        """Each pool ranks addresses in its own stable order, so clients spread out and seldom move."""
        failed_at = self._failed_at
        for replica in self.members.replicas:
            if replica.link == FAILED:
                failed_at[replica.address] = self._looked_at
            elif replica.link == READY:
                failed_at.pop(replica.address, None)
        self._failed_at = {address: failed_at[address] for address in addresses if address in failed_at}
        if len(addresses) <= MOST_REPLICAS:
            return addresses
        if self.has_keys:
            return sorted(addresses, key=lambda each: (zlib.crc32(each.encode()), each))[:MOST_WITH_KEYS]
        ranked = sorted(
            addresses, key=lambda each: (failed_at.get(each, -math.inf), hash((self._salt, each)))
        )
        return ranked[:MOST_REPLICAS]

    def _use(self, addresses: list[str]) -> None:
        known = {replica.address: replica for replica in self.members.replicas}
        if known.keys() == set(addresses):
            return
        new = {address: self._open(address) for address in addresses if address not in known}
        members = [new.get(address) or known.pop(address) for address in addresses]
        self._pools.number(list(new.values()), list(known.values()))
        self._removed += known.values()
        self.members.replace(members)
        self.members.links(monotonic())

    def _open(self, address: str) -> Replica:
        channel, state = self._transport.open(dialled(address))

        def ask_link() -> Link:
            if (now := state()) is _READY:
                return READY
            return CONNECTING if now in (_State.IDLE, _State.CONNECTING) else FAILED

        return Replica(address, ask_link, channel, random.random)

    # Chores

    def _plan_chores(self) -> None:
        _threads.later(CHORES_EVERY, partial(_on_timer, weakref.ref(self)))

    def _chores(self) -> None:
        self._plan_chores()  # only now, or they would pile up in an event loop that is not running
        now = monotonic()
        if READY not in self.members.links(now):
            self.look_soon()
        self.members.fade(now)
        with self._pools.lock:
            done = [each for each in self._removed if not (each.load.calls or each.load.streams)]
            self._removed = [replica for replica in self._removed if replica not in done]
            if due := now >= self._look_at - CHORES_EVERY / 2 and not self._looking:
                self._looking = True
        for replica in done:
            self._transport.close(replica.channel)
        if due:
            _threads.BACKGROUND.run(self._look_up)


def _on_timer(ref: weakref.ref[Pool]) -> None:
    if (pool := ref()) is not None and not pool.closed:
        pool._transport.soon(pool._chores)


def _on_change(ref: weakref.ref[Pool], replica: Replica, change: str) -> None:
    """Under the lock of `Members`, so a log handler, which may block, is left to another thread."""
    if (pool := ref()) is None:
        return
    if change != "restored":
        pool.look_soon()
    if change in _NEWS:
        level, news = _NEWS[change]
        facts = replica.address, replica.slot, pool.target.name, news
        topic = pool._topic, replica.slot, change
        tell = partial(log.sparingly, topic, level, "Replica %s (slot %d) of %s %s", *facts)
        _threads.later(0, partial(_threads.BACKGROUND.run, tell))


def _after_fork() -> None:
    for pools in _ALL_POOLS:
        pools.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
