"""Absolute deadlines need agreeing clocks. This is how each side copes when they do not agree."""

from __future__ import annotations

import threading

from . import Clock

NOTICEABLE = 0.025
LISTEN_EVERY = 0.05  # with no shift, a client looks for the server's time in a good answer only this often
_ROUNDING = 0.04  # gRPC rounds a relative timeout up by as much as this share
_FALL_PER_SECOND = 0.05
_FALL_PER_ANSWER = 0.01  # under NOTICEABLE, so a server that is ahead speaks up before calls are cut


def disagree(relative: float, absolute: float) -> bool:
    """Whether two views of the time left differ by more than transit and rounding explain."""
    return not -NOTICEABLE <= relative - absolute <= NOTICEABLE + _ROUNDING * relative


class Skew:
    """The seconds that a client adds to the absolute deadlines it sends to one backend.

    Too much is harmless, since the relative deadline still holds, and too little fails calls. Servers
    behind one channel may differ, so the shift rises at once and falls slowly.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._changed_at = clock()
        self.shift = self.listen_at = 0.0

    def observe(self, sent: float, server: float, received: float, shift_used: float) -> bool:
        """Takes three wall-clock times. True if they prove that the deadline was sent too early."""
        least, most = server - received, server - sent
        with self._lock:
            now = self._clock()
            if least > self.shift:
                self.shift = most
            elif most < self.shift:
                fall = min(_FALL_PER_ANSWER, (now - self._changed_at) * _FALL_PER_SECOND)
                self.shift = max(most, self.shift - fall)
            self._changed_at = now
        return least > shift_used
