"""Keeps ordinary grpcio channels open to each of a target's addresses, as those come and go.

Nothing is looked up or connected until the first use. From then on a timer does the upkeep ("chores") each
second. The timer and the hellos hold the pool weakly, so a dropped channel stops dialling and is freed.
"""

from __future__ import annotations

import logging
import math
import random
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
from ..._private import grpcio
from ..attempt import Attempt
from .address import Address, Owner
from .hello import Replies
from .pools import Pools
from .targets import OWN_CONNECTION, Options, Target, dialled
from .waiters import Waiters

MOST_REPLICAS = 100
MOST_WITH_KEYS = 1000  # callers agree on a key's replica only if they choose from the same addresses
LOOK_UP_EVERY, LOOK_UP_GAP = 5.0, 1.0  # seconds between address look-ups: usual, and shortest
CHORES_EVERY = 1.0
_SEARCHING_CHORES = 0.25  # of that time, where there are several processes to look for
_FIRST_POLL, _RAREST_POLL = 0.001, 0.05  # seconds between looks at the connections while calls wait

_State = grpc.ChannelConnectivity
_READY = _State.READY
_NEWS = {
    "failing": (logging.WARNING, "is shunned, as it fails more than its peers"),
    "slow": (logging.WARNING, "is shunned, as it is slower than its peers"),
    "restored": (logging.INFO, "is back in service"),
    "draining": (logging.INFO, "is draining"),
}


class Transport(Protocol):
    """What differs between sync and aio."""

    def open(self, target: str, more: Options) -> tuple[Any, Callable[[], grpc.ChannelConnectivity]]:
        """A channel, and a function that gives its state and has it connect."""

    def greet(self, channel: Any, replies: Replies, then: _threads.Job) -> None:
        """Asks while replies are wanted, and has `then` run as by `soon`. It does not block."""

    def close(self, channel: Any) -> None: ...

    def soon(self, job: _threads.Job) -> None:
        """Has `job` run where channels may be opened and closed. Any thread may ask, and is not blocked."""


class Pool:
    def __init__(self, target: Target, transport: Transport, pools: Pools, connections: int) -> None:
        self.target = target
        self._connections = connections
        self._transport = transport
        self._pools = pools
        self.members = Members(partial(_on_change, weakref.ref(self)))
        self.ejector = Ejector(self.members, random.random)
        self.picker = Picker(self.members, self.ejector, random.random)
        self.started = self.closed = False
        self.problem: str | None = None  # why the last look-up gave nothing
        self._in_use: dict[str, Address] = {}
        self._removed: list[Replica] = []  # whose calls have yet to finish
        self._slots: set[int] = set()
        weakref.finalize(self, pools.returned.extend, self._slots).atexit = False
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
        self.closed = True
        with self._pools.lock:
            self._use([])
            replicas, self._removed = self._removed, []
        return [replica.channel for replica in replicas]

    def channels(self) -> list[Any]:
        """Those that may have calls. It takes no lock."""
        return [replica.channel for replica in (*self.members.replicas, *self._removed)]

    def after_fork(self) -> None:
        """The parent's timer, connections and calls are not the child's, whose first use starts afresh."""
        replicas = self.members.replicas
        self.members.after_fork()
        self._removed += [*replicas, *(new for each in self._in_use.values() for new in each.dialling)]
        self._pools.returned += self._slots
        self._slots.clear()
        self._in_use, self.picker.affinity.connected_by = {}, math.inf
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
        before = self._in_use
        if before.keys() == set(addresses):
            return
        self._in_use = {
            name: before.get(name) or Address(name, self._connections, self) for name in addresses
        }
        gone: list[Replica] = []
        for name in before.keys() - self._in_use.keys():
            gone += [*before[name].replicas, *before[name].dialling]
            before[name].dialling.clear()
        self.change([each.replicas[0] for name, each in self._in_use.items() if name not in before], gone)
        self.members.links(monotonic())
        self._tend_soon()

    # For each address

    def dial(self, address: str, *, shared: bool) -> Replica:
        channel, state = self._transport.open(dialled(address), () if shared else OWN_CONNECTION)

        def ask_link() -> Link:
            if (now := state()) is _READY:
                return READY
            return CONNECTING if now in (_State.IDLE, _State.CONNECTING) else FAILED

        replica = Replica(address, ask_link, channel, random.random)
        replica.slot, replica.ask_code = -1, grpcio.connectivity_code_of(channel) or replica.ask_code
        return replica

    def greet(self, replica: Replica, replies: Replies, then: Callable[[Owner, Replies], object]) -> None:
        self._transport.greet(
            replica.channel, replies, partial(_on_replies, weakref.ref(self), replies, then)
        )

    def change(self, new: list[Replica], gone: list[Replica]) -> None:
        members = [replica for replica in gone if replica.slot >= 0]
        self._slots.difference_update(replica.slot for replica in members)
        self._pools.returned += (replica.slot for replica in members)
        for replica in new:
            replica.slot = self._pools.take_slot()
            self._slots.add(replica.slot)
        if new or members:
            self.members.replace([replica for each in self._in_use.values() for replica in each.replicas])
        self._removed += gone if self.closed else members
        for replica in () if self.closed else gone:
            if replica.slot < 0:  # a duplicate, which never had a call
                self._transport.close(replica.channel)

    def unanswered(self, replica: Replica) -> None:
        """An attempt has timed out or was given up, so its connection may have gone silent."""
        if (address := self._in_use.get(replica.address)) is not None:
            address.unanswered(replica)

    def _tend_soon(self) -> None:
        if self._connections > 1 and not self.closed:
            _threads.later(0, partial(self._transport.soon, self._tend))

    def _tend(self) -> None:
        with self._pools.lock:
            for address in () if self.closed else self._in_use.values():
                address.tend(self, monotonic())

    # Chores

    def _plan_chores(self) -> None:
        _threads.later(
            CHORES_EVERY * (_SEARCHING_CHORES if self._connections > 1 else 1),
            partial(_on_timer, weakref.ref(self)),
        )

    def _chores(self) -> None:
        self._plan_chores()  # only now, or they would pile up in an event loop that is not running
        now = monotonic()
        if READY not in self.members.links(now):
            self.look_soon()
        self.members.fade(now)
        self._tend()
        with self._pools.lock:
            done = [each for each in self._removed if not (each.load.calls or each.load.streams)]
            self._removed = list(set(self._removed).difference(done))
            if due := now >= self._look_at - CHORES_EVERY / 2 and not self._looking:
                self._looking = True
        for replica in done:
            self._transport.close(replica.channel)
        if due:
            _threads.BACKGROUND.run(self._look_up)


def _on_timer(ref: weakref.ref[Pool]) -> None:
    if (pool := ref()) is not None and not pool.closed:
        pool._transport.soon(pool._chores)


def _on_replies(ref: weakref.ref[Pool], replies: Replies, then: Callable[[Owner, Replies], object]) -> None:
    if (pool := ref()) is not None:
        with pool._pools.lock:
            if not pool.closed:
                then(pool, replies)


def _on_change(ref: weakref.ref[Pool], replica: Replica, change: str) -> None:
    """Under the lock of `Members`, so a log handler, which may block, is left to another thread."""
    if (pool := ref()) is None:
        return
    if change != "restored":
        pool.look_soon()
        pool._tend_soon()
    if change in _NEWS:
        level, news = _NEWS[change]
        facts = replica.address, replica.slot, pool.target.name, news
        topic = pool._topic, replica.slot, change
        tell = partial(log.sparingly, topic, level, "Replica %s (slot %d) of %s %s", *facts)
        _threads.later(0, partial(_threads.BACKGROUND.run, tell))
