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
    begun = False  # one of its calls has been answered
    _under_way = 0  # calls

    def inherit(self, rank: object) -> None:
        if isinstance(rank, str) and (found := _RANK.fullmatch(rank)):
            self.draw = None if found[1] == "-" else int(found[1], 16)
            if found[2] != "-":
                self.begun, self.age = True, int(found[2]) / 1000

    def calling(self) -> None:
        """An outgoing call begins. Its `called` must follow."""
        self._under_way += 1
        if not self.begun and self.draw is None:
            self.habits.fans_out |= self._under_way > 1
            self.draw = _DRAWS.getrandbits(32) if self.habits.fans_out else None

    def called(self, *, answered: bool) -> None:
        self._under_way -= 1
        self.begun |= answered

    def stamp(self, now: float) -> str | None:
        """The value of `x-request-rank`, if there is one to send."""
        if self.begun:
            return f"- {min(int((self.age + now - self.arrived) * 1000), 10**9 - 1)}"
        return None if self.draw is None else f"{self.draw:08x} -"
