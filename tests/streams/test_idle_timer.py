from hypothesis import given
from hypothesis import strategies as st

from interceptors._policies.idle import IdleTimer


class Watched(IdleTimer):
    """On a clock of its own, with a timeout of 10."""

    def __init__(self):
        self.now, self.due, self.side, self.expired, self.timers = 0.0, None, "server", [], 0
        self.start_timer(10, lambda: self.now, self.later)

    def later(self, delay, job):
        self.due, self.timers = (self.now + delay, job), self.timers + 1
        return self

    def cancel(self):
        self.due = None

    def awaited(self):
        return self.side

    def expire(self, awaited):
        self.expired.append((self.now, awaited))

    def run_until(self, then):
        while self.due is not None and self.due[0] <= then:
            (self.now, job), self.due = self.due, None
            job()
        self.now = then


@given(st.lists(st.integers(0, 9), max_size=200))
def test_it_expires_once_a_timeout_after_the_last_message_and_sets_few_timers(gaps):
    stream = Watched()
    for gap in gaps:
        stream.run_until(stream.now + gap)
        stream.moved = stream.now
    stream.run_until(1e6)
    assert stream.expired == [(sum(gaps) + 10.05, "server")]
    assert stream.timers <= 3 + sum(gaps) / 5


def test_time_spent_waiting_for_the_reader_does_not_count():
    stream = Watched()
    stream.side = None
    stream.run_until(95)
    stream.moved, stream.side = 95, "client"
    stream.run_until(200)
    assert stream.expired == [(105.05, "client")]


def test_a_message_that_was_held_up_with_the_process_saves_the_stream():
    stream = Watched()
    stream.run_until(10.01)
    stream.moved = stream.now
    stream.run_until(20)
    assert not stream.expired


def test_a_stopped_timer_is_cancelled():
    stream = Watched()
    stream.stop_timer()
    assert stream.due is None
