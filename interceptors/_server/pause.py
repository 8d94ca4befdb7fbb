"""Lets a server catch up after a handler that held the interpreter."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from .. import _threads
from .._policies import Clock
from .intake import Intake

_LAG = 0.002  # a sleep that ends this late shows that something else held the interpreter
_LONGEST = 0.25  # seconds. A flood never lets the server catch up, and calls must still be served
_MOST_HANDLERS = 4  # nor does a pause last longer than this many runs of the handler


class Pause:
    """Keeps a compartment shut, after a handler that burnt CPU, until the server has taken in its backlog.

    While handlers hold the interpreter or the event loop, new calls pile up inside gRPC, where no limit can
    see them, and come out stale. The server has caught up when a short sleep ends on time (no lag) and no
    call arrived during it.
    """

    TICK = 0.0003  # about what one call takes to come in; the server idles this long after each pause
    _done = False

    def __init__(
        self, intake: Intake, interpreter_seconds: float, resume: Callable[[], None], clock: Clock = monotonic
    ) -> None:
        self._clock = clock
        self._resume = resume
        self._intake = intake
        self._seen = intake.arrived
        self._ticked = clock()
        self._until = self._ticked + min(_MOST_HANDLERS * interpreter_seconds, _LONGEST)

    def caught_up(self) -> bool:
        """To be asked after each sleep of TICK, until it says yes and opens the compartment."""
        now, arrived = self._clock(), self._intake.arrived
        calm = arrived == self._seen and now - self._ticked < self.TICK + _LAG
        self._seen, self._ticked = arrived, now
        self._done = calm or now >= self._until
        if self._done:
            self._resume()
        return self._done

    def __del__(self) -> None:
        """A loop that closes drops its timers, and the guard may go on to serve on another."""
        if not self._done:
            _threads.later(0, self._resume)
