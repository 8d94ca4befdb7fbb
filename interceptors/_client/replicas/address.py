"""The connections to one address, each of which is a replica.

The first is a replica from the start, and gRPC reconnects it. With `connections` over 1, more are dialled
and sent a hello. Each is kept only if it leads to a process that has no connection yet, so a duplicate never
gets a call. Where processes cannot be told apart, that many connections are simply kept.

A connection on which two calls in a row go unanswered is pinged. If that gets no answer either, it and a new
connection are asked together, so that a server that is paused answers both or neither. If only the new one
answers, the old one has gone silent, as when a NAT forgets it, and is replaced. No call on it is ended.

All of this runs under the lock of `Pools`, where channels may be opened.
"""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Protocol

from ... import _log as log
from ... import _threads
from ..._policies.replicas.load import WARM_UP
from ..._policies.replicas.members import Members
from ..._policies.replicas.replica import FAILED, READY, Replica
from .hello import HELLO, PING, Replies
from .search import Search

# Seconds between hellos on a connection that is in use. gRPC may have renewed it unseen, to another process.
HELLO_EVERY = 5.0
_TO_SEE_A_PROXY = 3  # hellos in a row, which a proxy that balances calls gives to different processes
_MOST_DIALLING = 8  # at once
# Duplicates that stay open until a round of dials ends. A balancer that picks the process with the fewest
# connections would otherwise give every dial to the same one.
_MOST_DUPLICATES = 32


def _warn_of_denial(address: str) -> None:
    message = (
        "%s denies health checks, so its processes cannot be told apart and some may get no calls. "
        "Let health checks through, or put the ServerGuard's interceptor first"
    )
    log.sparingly(message, logging.WARNING, message, address)


class Owner(Protocol):
    members: Members

    def dial(self, address: str, *, shared: bool) -> Replica:
        """Not yet a member. Unless it is `shared`, no other channel of the process has its connection."""

    def greet(self, replica: Replica, replies: Replies, then: Callable[[Owner, Replies], object]) -> None:
        """`then` runs once the replies are in, unless the channel has been closed or dropped."""

    def change(self, new: list[Replica], gone: list[Replica]) -> None:
        """`gone` are closed once their calls have finished, and need not have been members."""


class _Connection:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.connected_at = replica.connected_at  # as last seen
        self.process = replica.process  # as last told, perhaps before it was renewed
        self.greeting = False
        self.greeted_at = -math.inf
        self.attempts = -1  # its replica's, at the last hello that was answered
        self.missed_with: float | None = math.nan  # its replica's latency when a call last went unanswered


class Address:
    """It is given its owner at each step and does not keep it, so a dropped channel is freed at once."""

    def __init__(self, name: str, most: int, owner: Owner) -> None:
        self.name = name
        self._most = most
        self._connections = [_Connection(owner.dial(name, shared=most == 1))]
        self.dialling: set[Replica] = set()
        self._duplicates: set[Replica] = set()  # of those
        self._doubted: dict[Replica, float | None] = {}  # each with its latency, which any answer would move
        self._search = Search(random.random)
        self._nameless = most == 1  # as it also is with an unguarded server, or behind an HTTP/2 proxy

    @property
    def replicas(self) -> list[Replica]:
        return [each.replica for each in self._connections]

    def unanswered(self, replica: Replica) -> None:
        """Any thread may tell it, with no lock."""
        for each in self._connections:
            if each.replica is replica:
                if each.missed_with == replica.latency:
                    self._doubted[replica] = each.missed_with
                each.missed_with = replica.latency

    def tend(self, owner: Owner, now: float) -> None:
        if self._most == 1 and not self._doubted:
            return
        doubted, self._doubted = self._doubted, {}
        for each in list(self._connections):
            replica = each.replica
            if each.connected_at not in (math.inf, replica.connected_at):  # it was lost, and may be renewed
                replica.process, each.attempts, each.greeted_at = None, -1, -math.inf
            each.connected_at = replica.connected_at
            silent = replica in doubted and doubted[replica] == replica.latency
            if replica.link == FAILED:
                if not self._nameless and len(self._connections) > 1:
                    self._drop(owner, each)
            elif each.greeting or now < each.greeted_at + HELLO_EVERY:
                if silent:
                    self._doubted[replica] = replica.latency
            elif silent or self._needs_checking(each):
                each.greeting, each.greeted_at = True, now
                ping = self._nameless and not self._needs_checking(each)
                replies = Replies(1, PING) if ping else Replies(_TO_SEE_A_PROXY, HELLO)
                owner.greet(replica, replies, partial(self._greeted, each, replica.latency))
        if not self._nameless:
            self._dial_more(owner, now)
        if self._duplicates and self._duplicates == self.dialling:
            self.dialling.clear()
            owner.change([], [*self._duplicates])
            self._duplicates.clear()

    def _needs_checking(self, each: _Connection) -> bool:
        if self._nameless:
            return self._most > 1 and each.attempts < 0  # a new connection may be to a new kind of server
        return each.attempts != each.replica.attempts or each.replica.draining_since is not None

    def _dial_more(self, owner: Owner, now: float) -> None:
        replicas = self.replicas
        unknown = any(each.greeting and each.replica.process is None for each in self._connections)
        if unknown or all(replica.link != READY for replica in replicas):
            return
        staying = [each for each in replicas if each.draining_since is None or each.process is None]
        found = frozenset(each.process for each in staying if each.process)
        calls, failures = sum(each.attempts for each in replicas), sum(each.failures for each in replicas)
        self._search.update(found, now, calls, failures)
        room = min(self._most - len(staying), 2 * self._most - len(replicas), _MOST_DIALLING)
        for _ in range(min(room - len(self.dialling - self._duplicates), self._search.dials)):
            self._search.dials -= 1
            self.dialling.add(new := owner.dial(self.name, shared=False))
            owner.greet(new, Replies(1, HELLO), partial(self._dialled, new))

    def _compare(self, owner: Owner, each: _Connection) -> None:
        """Asks a connection that may be silent, and a new one, at the same time."""
        question, latency = PING if self._nameless else HELLO, each.replica.latency
        of_old, of_new, ended = Replies(1, question), Replies(1, question), []

        def then(owner: Owner, replies: Replies) -> None:
            ended.append(replies)
            if len(ended) == 2:
                each.greeting = False
                silent = of_old.timed_out and each.replica.latency == latency and each in self._connections
                gone = [each.replica] if silent and of_new.answered else []
                self._take(owner, new, of_new, gone, wanted=bool(gone))

        each.greeting = True
        self.dialling.add(new := owner.dial(self.name, shared=False))
        owner.greet(each.replica, of_old, then)
        owner.greet(new, of_new, then)

    # Replies

    def _greeted(self, each: _Connection, latency: float | None, owner: Owner, replies: Replies) -> None:
        replica, members, now = each.replica, owner.members, monotonic()
        each.greeting = False
        if replica.removed:
            return
        with members.lock:
            members.ask([replica], now)
        if replies.answered:
            each.attempts, each.connected_at = replica.attempts, replica.connected_at
            if replies.question is HELLO:
                self._identify(owner, each, replies, now)
        elif replies.timed_out and replica.link == READY and replica.latency == latency:
            self._compare(owner, each)
        elif replica.link != READY:
            if self._nameless or len(self._connections) == 1:
                each.greeted_at = -math.inf
                return  # until the next chores, as it may fail again at once
            self._drop(owner, each)
        self.tend(owner, now)

    def _identify(self, owner: Owner, each: _Connection, replies: Replies, now: float) -> None:
        replica, process = each.replica, replies.process
        if replies.denied:
            _threads.later(0, partial(_threads.BACKGROUND.run, partial(_warn_of_denial, self.name)))
        if process is None:
            self._keep_them_all(owner)
            return
        if self._nameless:
            self._nameless = False
            for other in self._connections:
                other.greeted_at, other.attempts = -math.inf, -1
        if any(other is not replica and other.process == process for other in self.replicas):
            self._drop(owner, each)
            return
        with owner.members.lock:
            if each.process not in (None, process):
                replica.skew = None
                owner.members.start_afresh(replica, now)
                owner.members.sort()
            self._warm_like_the_others(replica)
            replica.process = each.process = process
        sent_at = now if replies.draining else each.greeted_at
        owner.members.marked(replica, sent_at, now, draining=replies.draining)

    def _dialled(self, replica: Replica, owner: Owner, replies: Replies) -> None:
        # An unguarded server may be too busy for a hello. A guarded one is not, unless it has hung.
        hung = replies.timed_out and any(each.process for each in self._connections)
        wanted = (replies.answered or replies.busy) and not (hung or replies.draining or self._nameless)
        self._take(owner, replica, replies, [], wanted=wanted)

    def _take(
        self, owner: Owner, replica: Replica, replies: Replies, gone: list[Replica], *, wanted: bool
    ) -> None:
        """Keeps or closes a connection that was dialled."""
        if replica not in self.dialling:  # the address has gone
            return
        self.dialling.remove(replica)
        process, now = replies.process if replies.answered else None, monotonic()
        staying = [each for each in self.replicas if each not in gone]
        duplicate = process is not None and any(each.process == process for each in staying)
        self._connections = [each for each in self._connections if each.replica not in gone]
        if wanted and not duplicate and (replica.ask_link() == READY or not staying):
            replica.link, replica.connected_at = READY, now
            replica.process = None if self._nameless else process
            self._add(owner, [replica], gone)
        elif duplicate and not gone and len(self._duplicates) < _MOST_DUPLICATES:
            self.dialling.add(replica)
            self._duplicates.add(replica)
        else:
            owner.change([], [replica, *gone])
        self.tend(owner, now)

    # Changes

    def _keep_them_all(self, owner: Owner) -> None:
        self._nameless = True
        for each in self._connections:
            each.process = each.replica.process = None
        if (room := self._most - len(self._connections)) > 0:
            self._add(owner, [owner.dial(self.name, shared=False) for _ in range(room)], [])
        for each in self._connections:
            each.attempts = each.replica.attempts

    def _add(self, owner: Owner, new: list[Replica], gone: list[Replica]) -> None:
        for replica in new:
            self._warm_like_the_others(replica)
        self._connections += map(_Connection, new)
        owner.change(new, gone)
        for replica in new:
            replica.cold = False

    def _warm_like_the_others(self, replica: Replica) -> None:
        """An address warms up as a whole. Workers restart in quick turns, and the last would get it all."""
        if ends := [
            each.load.warm_at for each in self.replicas if each is not replica and each.link == READY
        ]:
            replica.load.warm_up(min(ends) - WARM_UP)

    def _drop(self, owner: Owner, each: _Connection) -> None:
        self._connections.remove(each)
        owner.change([], [each.replica])
