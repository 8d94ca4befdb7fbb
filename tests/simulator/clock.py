"""A clock that jumps from one event to the next, so that minutes of traffic take milliseconds."""

import heapq
import itertools
import math


class VirtualClock:
    """Call it for the time, as with `time.monotonic`."""

    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order = itertools.count()

    def __call__(self):
        return self.now

    def later(self, delay, job):
        heapq.heappush(self._events, (self.now + delay, next(self._order), job))

    def run(self, until=math.inf):
        """Runs the jobs that are due by then, in order."""
        events = self._events
        while events and events[0][0] <= until:
            self.now, _, job = heapq.heappop(events)
            job()
        if until < math.inf:
            self.now = until
