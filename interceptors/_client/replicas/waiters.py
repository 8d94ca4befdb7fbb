"""The attempts that wait for a replica to connect, so that one poll of the connections serves them all."""

from __future__ import annotations

import threading
import weakref

import grpc

from ..attempt import Attempt

_State = grpc.ChannelConnectivity


class Waiters:
    """Holds attempts weakly, since a call may end while it waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._until_ready: weakref.WeakSet[Attempt] = weakref.WeakSet()  # those with `wait_for_ready`
        self._while_connecting: weakref.WeakSet[Attempt] = weakref.WeakSet()
        self._polling = False

    def add(self, attempt: Attempt) -> bool:
        """True if the caller must begin to poll."""
        with self._lock:
            (self._until_ready if attempt.call.wait_for_ready else self._while_connecting).add(attempt)
            idle, self._polling = not self._polling, True
            return idle

    def wake(self, state: grpc.ChannelConnectivity) -> bool:
        """Wakes the calls whose wait this state ends. True if the caller must poll again."""
        due: list[Attempt] = []
        with self._lock:
            if state is not _State.CONNECTING:
                due += self._while_connecting
                self._while_connecting.clear()
            if state in (_State.READY, _State.SHUTDOWN):
                due += self._until_ready
                self._until_ready.clear()
            self._polling = polling = bool(self._until_ready or self._while_connecting)
        for attempt in due:
            if not attempt.number:
                attempt.call.wake()
        return polling
