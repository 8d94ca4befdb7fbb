"""Gives each attempt its key's replica, or else the less loaded of two random ones that are in service."""

from __future__ import annotations

from collections.abc import Sequence

from .. import Random
from .affinity import Affinity
from .ejection import Ejector
from .first_messages import FirstMessages
from .members import Members
from .replica import FAILED, READY, READY_CODE, Replica
from .turns import Turns

_LARGE = 16  # replicas, from which they take turns for as long as the one whose turn it is has no load
_FEW = 10  # replicas that are compared at most, so that a call's cost does not follow the fleet's size


class Picker:
    def __init__(self, members: Members, ejector: Ejector, random: Random) -> None:
        self._members = members
        self._ejector = ejector
        self._random = random
        self.affinity = Affinity(members)
        self._turns = Turns(random)

    def pick_usual(self, now: float, key: int | None) -> Replica | None:
        """The same as `pick` for a unary call's first attempt, at less cost. None if it needs more care."""
        members = self._members
        with members.lock:
            if now >= members.ask_at or now >= members.probe_at or not members.serving:
                return None
            if key is None:
                replica = self._better_of_two(members.serving, now, False, None)
            elif now < self.affinity.connected_by or (own := self.affinity.choose(key, (), False)) is None:
                return None
            else:
                replica = own
            try:
                if replica.ask_code() != READY_CODE:
                    members.ask([replica], now)
                    return None
            except ValueError:
                return None
            replica.load.calls += 1
            replica.attempts += 1
            if key is not None:
                in_flight = members.keys_in_flight[False]
                in_flight[key] = in_flight.get(key, 0) + 1
            return replica

    def pick(
        self,
        now: float,
        tried: Sequence[Replica],
        stream: bool,
        safe: bool,
        again: bool,
        key: int | None,
        firsts: FirstMessages | None,
    ) -> Replica | None:
        """None if no replica is connected. `release` or `Ejector.succeeded` must follow.

        `tried` are the call's earlier replicas, which it avoids; with `again` it returns to the last of them.
        A call that is `safe` to retry is preferred as a probe. `firsts` is for a response stream.
        """
        members = self._members
        with members.lock:
            if now >= members.ask_at:
                members.ask(members.unavailable, now)
            replica = tried[-1] if again and tried[-1].serving else None
            if now >= members.probe_at and not tried:
                replica = self._probe(now, safe, key)
            while True:
                if replica is None and key is not None:
                    replica = self.affinity.choose(key, tried, stream)
                if replica is None and (replica := self._without_key(now, tried, stream, firsts)) is None:
                    return None
                if replica.ask_link() == READY:
                    break
                members.ask([replica], now)
                replica = None
            if stream:
                replica.load.streams += 1
                if firsts is not None:
                    firsts.sent(replica, now)
            else:
                replica.load.calls += 1
            replica.attempts += 1
            if key is not None:
                in_flight = members.keys_in_flight[stream]
                in_flight[key] = in_flight.get(key, 0) + 1
            return replica

    def _probe(self, now: float, safe: bool, key: int | None) -> Replica | None:
        """A call with a key probes only that key's own replica."""
        among = self._members.probed
        if key is not None:
            first = self.affinity.first(key)
            among = [first] if first is not None and first in among else []
        return self._ejector.probe(among, now, safe)

    def _without_key(
        self, now: float, tried: Sequence[Replica], stream: bool, firsts: FirstMessages | None
    ) -> Replica | None:
        among = self._members.serving or self._last_resorts()
        if tried:
            among = [replica for replica in among if replica not in tried] or among
        return self._better_of_two(among, now, stream, firsts) if among else None

    def _better_of_two(
        self, among: list[Replica], now: float, stream: bool, firsts: FirstMessages | None
    ) -> Replica:
        if (count := len(among)) >= _LARGE and not stream:
            one = among[self._turns.take(now, count)]
            if not one.load.calls and now >= one.load.steady_at:
                return one
        first = int(self._random() * count)
        one = among[first]
        plain = not stream and now >= one.load.steady_at  # as is usual, its `value` is just its calls
        if (plain and not one.load.calls) or count == 1:
            return one
        other = among[first - 1 - int(self._random() * (count - 1))]
        if plain and now >= other.load.steady_at:
            return other if other.load.calls < one.load.calls else one
        if firsts is not None and (waits := firsts.keeps_waiting(one, now)) != firsts.keeps_waiting(
            other, now
        ):
            return other if waits else one
        # Where most replicas fail, two draws seldom find one that does not.
        if now < one.load.penalty_ends and now < other.load.penalty_ends:
            few = among if count <= _FEW else [among[first - back] for back in range(_FEW)]
            return min(few, key=lambda each: each.load.value(now, stream) + self._random())
        return other if other.load.value(now, stream) < one.load.value(now, stream) else one

    def _last_resorts(self) -> list[Replica]:
        """With none in service: a slow answer is best, then a draining replica's, then a likely error."""
        shunned, unavailable = self._members.shunned, self._members.unavailable
        slow = [replica for replica in shunned if replica.shunned == "slow"]
        return slow or [replica for replica in unavailable if replica.link == READY] or shunned

    def pick_failed(self, stream: bool) -> Replica | None:
        """Any replica if none is even connecting, so that the caller gets gRPC's own account of it."""
        with self._members.lock:
            replicas = self._members.replicas
            if not replicas or any(replica.link != FAILED for replica in replicas):
                return None
            replica = replicas[int(self._random() * len(replicas))]
            replica.load.streams += stream
            replica.load.calls += not stream
            replica.attempts += 1
            return replica

    def release(self, replica: Replica, stream: bool, key: int | None, *, sent: bool) -> None:
        with self._members.lock:
            if key is not None:
                self._members.key_ended(key, stream)
            replica.load.streams -= stream
            replica.load.calls -= not stream
            if not sent:
                replica.attempts -= 1
                if replica in self._members.probed:  # another policy held the probe back, so it is still due
                    replica.probe_at = replica.last_probe_due
                    self._members.sort()
