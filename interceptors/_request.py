"""What a request takes down the chain, so that overloaded servers finish whole requests and share fairly."""

from __future__ import annotations

import hashlib
import os
import random
import re
from typing import NamedTuple

_DRAWS = random.Random()  # not the shared one, which programs seed
os.register_at_fork(after_in_child=_DRAWS.seed)

_RANK = re.compile(r"([0-9a-f]{8}|-) ([0-9]{1,9}|-)")
_DIGEST = re.compile(r"[0-9a-f]{16}")
_LONGEST_SHOWN = 64
_MOST_CHANNELS = 16  # that a request remembers


class Tenant(NamedTuple):
    digest: str
    name: str | None = None  # it never leaves this process, except in a status that its owner asked for

    @classmethod
    def named(cls, name: str | bytes) -> Tenant:
        data = name if isinstance(name, bytes) else name.encode(errors="backslashreplace")
        digest = hashlib.sha256(b"grpc-guards tenant " + data).hexdigest()[:16]
        return cls(digest, data[:_LONGEST_SHOWN].decode(errors="backslashreplace"))

    @classmethod
    def parse(cls, value: object) -> Tenant | None:
        return cls(value) if isinstance(value, str) and _DIGEST.fullmatch(value) else None


class Habits:
    """What the earlier requests of one method or HTTP app did. A request's first call cannot know its own."""

    fans_out = False  # one has sent a second call before its first was answered


class Request:
    """A request's place in the queues below it. Its first guarded hop sets that; trusting hops inherit it.

    A request that sends one call has no rank: it is like any other caller's call, and costs nothing more.
    """

    arrived: float  # at this hop, on the monotonic clock
    habits: Habits
    draw: int | None = None  # the same for all of its calls; the lowest is served first
    age = 0.0  # in seconds, when it arrived
    begun = False  # a hop above has had an answer from this server
    calls_made = 0
    _under_way = 0
    _answered_by: tuple[object, ...] = ()  # channels

    def inherit(self, rank: object) -> None:
        if isinstance(rank, str) and (found := _RANK.fullmatch(rank)):
            self.draw = None if found[1] == "-" else int(found[1], 16)
            if found[2] != "-":
                self.begun, self.age = True, int(found[2]) / 1000

    def calling(self, channel: object) -> None:
        """An outgoing call begins. Its `called` must follow."""
        self._under_way += 1
        self.calls_made += 1
        if self.draw is None and not self._has_begun_at(channel):
            self.habits.fans_out |= self._under_way > 1
            self.draw = _DRAWS.getrandbits(32) if self.habits.fans_out else None

    def called(self, channel: object, *, answered: bool) -> None:
        self._under_way -= 1
        if answered and channel not in self._answered_by:
            self._answered_by = (channel, *self._answered_by[:_MOST_CHANNELS])

    def _has_begun_at(self, channel: object) -> bool:
        """Another backend's answer, such as a login's, must not let every request past this one's door."""
        return self.begun or channel in self._answered_by

    def stamp(self, channel: object, now: float) -> str | None:
        """The value of `x-request-rank`, if there is one to send."""
        draw = "-" if self.draw is None else f"{self.draw:08x}"
        if self._has_begun_at(channel):
            return f"{draw} {min(int((self.age + now - self.arrived) * 1000), 10**9 - 1)}"
        return None if self.draw is None else f"{draw} -"
