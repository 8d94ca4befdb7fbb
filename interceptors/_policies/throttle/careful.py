"""The default rule: hold calls back only while that is seen to cost no answers.

Sending less to a full server loses nothing, since it accepts as many as before. Sending less to one that
refuses at random, or refuses one tenant, loses answers in proportion. The status does not tell the two apart,
so the rule measures: in some slices of time it sends everything, and it compares the others with those.
"""

from __future__ import annotations

from collections import deque

from .. import Random

_SLICE = 0.1  # seconds

# Refusals are paid for with tokens. An accepted call earns one, and so does time.
_FREE_PER_SECOND = 20
_MOST_TOKENS, _MOST_DEBT = 10, 1  # more debt would leave a small server idle while it is paid off

_FLOODED = 1 / 3  # a server that accepts more of the calls than this gets them all
_FIRST_SLICES = 5  # measured before any call is held back
_MEASURED_SLICES = 0.1  # the share of the later ones, which is larger until all samples are in
_SAMPLE_ACCEPTED, _SAMPLE_CALLS = 20, 200  # a sample has either this many accepted calls, or this many in all
_SAMPLES_KEPT = 4
_FEWEST_ACCEPTED = 10  # a second. With fewer, but not none, noise would hide what holding back costs

# Holding back may lose this share of the answers, and a few more to cover the noise in measuring.
_MAY_LOSE = 0.015
_FIRST_CREDIT, _MOST_CREDIT = 2, 30
_CHARGED = 0.9  # of a held call's worth, so that credit grows where nothing is lost


class Slice:
    """The calls of a short stretch of time. Each counts as accepted until refused: answers can be slow."""

    __slots__ = ("accepted", "holding", "sent")

    def __init__(self, *, holding: bool = False) -> None:
        self.holding = holding
        self.sent = self.accepted = 0


class Careful:
    def __init__(self, now: float, random: Random) -> None:
        self._random = random
        self._slice = Slice()
        self._slice_ends = self._refilled_at = now
        self._tokens: float = _MOST_TOKENS
        self._measured: deque[Slice] = deque()  # in which every call went, since refusals became many
        self._accepted_share = 1.0  # of those
        self._credit: float = _FIRST_CREDIT  # answers that holding back may still lose
        self._shedding = False

    def admit(self, now: float) -> Slice | None:
        self._earn(now, 0)
        if now >= self._slice_ends:
            self._slice_ends, self._slice = now + _SLICE, self._next_slice()
        if self._slice.holding:
            held = self._tokens <= 0 and self._may_hold()
            # Against what sending everything would bring.
            self._credit += -_CHARGED * self._accepted_share if held else 1 - self._accepted_share
            if held:
                return None
        self._slice.sent += 1
        self._slice.accepted += 1
        return self._slice

    def record(self, now: float, sent_in: Slice, accepted: bool, shed: bool) -> None:
        if accepted:
            self._earn(now, 1)
            self._credit += _MAY_LOSE
            return
        self._earn(now, -1)
        self._shedding = shed
        self._credit -= sent_in.holding
        sent_in.accepted -= 1

    def _earn(self, now: float, tokens: int) -> None:
        earned = tokens + (now - self._refilled_at) * _FREE_PER_SECOND
        self._tokens, self._refilled_at = max(-_MOST_DEBT, min(self._tokens + earned, _MOST_TOKENS)), now

    def _may_hold(self) -> bool:
        """Among many callers, what one gives up goes to the others and looks like a loss. A server that sheds
        load has said that it is full, so its word is taken instead."""
        return self._credit > 0 or self._shedding or not self._accepted_share

    def _next_slice(self) -> Slice:
        self._credit = min(max(self._credit, 0) if self._shedding else self._credit, _MOST_CREDIT)
        if self._tokens >= _MOST_TOKENS:
            self._measured.clear()
            return Slice()
        samples = self._measure()
        worth_it = samples >= 1 and self._accepted_share < _FLOODED and self._may_hold()
        if worth_it and self._random() >= _MEASURED_SLICES * max(1, _SAMPLES_KEPT / samples):
            return Slice(holding=True)
        self._measured.append(Slice())
        return self._measured[-1]

    def _measure(self) -> float:
        """Updates the accepted share from the latest slices. Returns how many samples they amount to."""
        sent = accepted = slices = 0
        samples = 0.0
        for each in reversed(self._measured):
            sent, accepted, slices = sent + each.sent, accepted + each.accepted, slices + 1
            samples = max(accepted / _SAMPLE_ACCEPTED, sent / _SAMPLE_CALLS)
            if samples >= _SAMPLES_KEPT and slices >= _FIRST_SLICES:
                break
        while len(self._measured) > slices:
            self._measured.popleft()
        self._accepted_share = accepted / sent if sent else 1.0
        too_few = 0 < accepted < _FEWEST_ACCEPTED * slices * _SLICE and not self._shedding
        return 0 if slices < _FIRST_SLICES or too_few else samples
