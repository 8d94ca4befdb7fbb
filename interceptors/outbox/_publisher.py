"""Sends a batch so that no event overtakes an earlier one of its key, whatever fails.

There are two Kafka producers. The fast one has many events of a key in flight. Sequence numbers make the
broker refuse whatever follows a gap, and `enable.gapless.guarantee` makes the producer stop there instead of
starting afresh. But a broker checks sequence numbers only once it knows the producer, so each key's first
event is sent alone.

A broker refuses a whole Kafka batch for one bad record. So after any error the careful producer takes
over: one record in each Kafka batch and one event of each key in flight. Only an error from the careful
producer makes a dead letter.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Container, Iterable

from confluent_kafka import KafkaError, KafkaException, Producer

from ._producer import Producers
from ._record import Event
from ._store import Batch

_FAST = {"enable.gapless.guarantee": True}
_CAREFUL = {"batch.num.messages": 1}
# Faults of the record itself, which make it a dead letter.
# A missing topic or permission can be mended, so those events wait.
_PERMANENT = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.TOPIC_EXCEPTION,
}
# A producer that has stopped for good raises. If delivery reports follow in the same poll, confluent-kafka
# runs them with that exception pending, which Python turns into SystemError.
_STOPPED = (KafkaException, SystemError)
_CAREFUL_FOR = 60.0  # seconds that a topic stays with the careful producer after an error


class Publisher:
    def __init__(self, producers: Producers) -> None:
        self._producers = producers
        self._open: dict[bool, Producer] = {}
        self._careful_until: dict[str, float] = {}
        self._unstamped: dict[str, float] = {}  # topics that refused a timestamp, and get the time of sending
        self._cutoff = math.inf

    def check_settings(self) -> None:
        """Makes a producer and drops it, since its threads would not survive a fork."""
        self._producers.make(_FAST)

    def connect(self) -> None:
        self._producer(careful=False)

    def hurry(self, by: float) -> None:
        """Ends this and every later batch by a monotonic time. Safe in a signal handler."""
        self._cutoff = min(self._cutoff, by)

    def idle(self) -> None:
        """Serves the producers' logs, errors and token refreshes."""
        for careful, producer in list(self._open.items()):
            try:
                producer.poll(0)
            except _STOPPED:
                self._close(careful)

    def publish(self, batch: Batch, until: float) -> None:
        """Sends until a monotonic time, and writes into `batch` what became of each event."""
        now = time.monotonic()
        self._careful_until = {topic: end for topic, end in self._careful_until.items() if end > now}
        self._unstamped = {topic: end for topic, end in self._unstamped.items() if end > now}
        self._send(batch, [e for e in batch.events if e.topic not in self._careful_until], False, until)
        if len(batch.delivered) < len(batch.events):
            self._send(batch, [e for e in batch.events if e.position not in batch.delivered], True, until)

    def close(self) -> None:
        for careful in list(self._open):
            self._close(careful)

    def _send(self, batch: Batch, events: list[Event], careful: bool, until: float) -> None:
        def in_time() -> bool:
            return time.monotonic() < min(until, self._cutoff)

        if not events or not in_time():
            return
        flight = _Flight(self._producer(careful), batch, events, careful, self._unstamped)
        clean = False
        try:
            with contextlib.suppress(*_STOPPED):
                flight.run(in_time)
                clean = not flight.unanswered and (careful or not flight.errors)
        finally:
            flight.over = True
            if not clean:
                self._close(careful)

        problem = self._producers.last_error
        silence = "Kafka did not answer in time" + (f": {problem}" if problem else "")
        for event in flight.first_unsent():
            error = flight.errors.get(event.position)
            if error is not None:
                if error.code() == KafkaError.INVALID_TIMESTAMP:
                    self._unstamped[event.topic] = time.monotonic() + _CAREFUL_FOR
                batch.failed[event.position] = _reason(error)
                if careful:
                    self._careful_until[event.topic] = time.monotonic() + _CAREFUL_FOR
            elif event.position in flight.unanswered and time.monotonic() < self._cutoff:
                batch.failed[event.position] = silence
        for position in batch.failed.keys() & (batch.delivered | batch.dead.keys()):
            del batch.failed[position]
        if clean:
            self._producers.last_error = ""

    def _producer(self, careful: bool) -> Producer:
        if careful not in self._open:
            self._open[careful] = self._producers.make(_CAREFUL if careful else _FAST)
        return self._open[careful]

    def _close(self, careful: bool) -> None:
        producer = self._open.pop(careful)
        with contextlib.suppress(*_STOPPED):
            producer.purge()
            producer.flush(1)  # collects the reports of what was purged, which hold references


class _Flight:
    """One attempt by one producer to send some of a batch's events."""

    def __init__(
        self, producer: Producer, batch: Batch, events: list[Event], careful: bool, unstamped: Container[str]
    ) -> None:
        self._producer = producer
        self._unstamped = unstamped
        self._batch = batch
        self._events = events
        self._careful = careful
        self._queues: dict[int, deque[Event]] = {}
        for event in events:
            self._queues.setdefault(event.stream, deque()).append(event)
        self._ready = deque([queue.popleft() for queue in self._queues.values()])
        self._stopped: set[int] = set()
        self.unanswered: set[int] = set()
        self.errors: dict[int, KafkaError] = {}
        self.over = False

    def run(self, in_time: Callable[[], bool]) -> None:
        while (self._ready or self.unanswered) and in_time():
            while self._ready and self._produce(self._ready[0]):
                self._ready.popleft()
            self._producer.flush(0.02)

    def first_unsent(self) -> Iterable[Event]:
        """For each stream, the event that it has to go on with."""
        batch = self._batch
        unsent = (
            e
            for e in self._events[::-1]
            if e.position not in batch.delivered and e.position not in batch.dead
        )
        return {event.stream: event for event in unsent}.values()

    def _produce(self, event: Event) -> bool:
        """False if the producer has no room just now."""
        if event.stream not in self._stopped:
            try:
                self._producer.produce(
                    event.topic,
                    event.record_value(),
                    event.key,
                    timestamp=0 if event.topic in self._unstamped else event.created_at // 1000,  # 0: now
                    headers=event.record_headers(),
                    on_delivery=functools.partial(self._report, event),
                )
            except BufferError:
                return False
            except KafkaException as refusal:
                if refusal.args[0].code() == KafkaError._FATAL:
                    raise
                self._report(event, refusal.args[0])
            else:
                self.unanswered.add(event.position)
        return True

    def _report(self, event: Event, error: KafkaError | None, _: object = None) -> None:
        if error is None:
            self._batch.delivered.add(event.position)
        elif self.over:
            return
        elif self._careful and error.code() in _PERMANENT:
            self._batch.dead[event.position] = _reason(error)
        else:
            self.errors[event.position] = error
            self._stopped.add(event.stream)
        self.unanswered.discard(event.position)
        queue = self._queues[event.stream]
        while queue:
            self._ready.append(queue.popleft())
            if self._careful:
                break


def _reason(error: KafkaError) -> str:
    return f"{error.name().lstrip('_')}: {KafkaError(error.code()).str()}"
