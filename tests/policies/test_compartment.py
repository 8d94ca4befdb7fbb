import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interceptors import Bulkhead, Shed
from interceptors._policies.compartment.full import FullQueue
from interceptors._policies.compartment.limiter import Limiter
from interceptors._policies.compartment.queue import Place
from interceptors._policies.compartment.slots import Compartment
from interceptors._policies.compartment.threads import Threads
from interceptors._policies.shed.limiter import ShedLimiter
from interceptors._policies.shed.ticket import ShedTicket
from interceptors.testing import ManualClock

CRITICAL, HIGH, NORMAL, LOW = range(4)


class Bench:
    def __init__(self, bulkhead=None, shed=None, threads=None):
        self.clock, self.woken, self.tickets, self.threads = ManualClock(), [], {}, threads
        self.compartment = Compartment(self.clock)
        self.full = FullQueue(self.compartment)
        self.configure(bulkhead, shed)

    def configure(self, bulkhead, shed=None):
        limiter = (
            ShedLimiter(shed, bulkhead, lambda change: None) if shed else Limiter(bulkhead.max_concurrent)
        )
        self.compartment.configure(limiter, bulkhead)

    def enter(self, names, priority=NORMAL, key=None):
        for name in names:
            ticket = ShedTicket(
                self.compartment.limiter, priority, key, lambda name=name: self.woken.append(name)
            )
            self.tickets[name], ticket.threads = ticket, self.threads
            place = self.compartment.enter(ticket)
            assert place is (Place.WAITING if name in self.woken else ticket.place)
            if ticket.found_full:
                self.full.note(ticket)

    def leave(self, names):
        for name in names:
            self.compartment.leave(self.tickets[name])

    def at(self, place):
        return "".join(name for name, ticket in self.tickets.items() if ticket.place is place)

    def places(self):
        return self.at(Place.HOLDING), self.at(Place.WAITING), self.at(Place.REFUSED)

    def takes(self, seconds):
        """Teaches the compartment how long a slot is held."""
        self.enter("_")
        self.clock.advance(seconds)
        self.compartment.answered(self.tickets["_"])
        self.leave("_")


def test_first_in_first_out():
    bench = Bench(Bulkhead(2, max_queue=2))
    bench.enter("abcde")
    assert bench.places() == ("ab", "cd", "e")
    bench.leave("aaee")
    assert bench.places() == ("bc", "d", "") and bench.woken == ["c"]


@pytest.mark.parametrize(("hold", "stands_after"), [(0.001, 0.1), (0.5, 5.0)])
def test_a_standing_queue_serves_the_newest_and_refuses_the_stalest(hold, stands_after):
    bench = Bench(Bulkhead(1, max_queue=3))
    bench.takes(hold)
    bench.enter("abcd")
    bench.clock.advance(stands_after * 0.99)
    bench.enter("e")
    assert bench.places() == ("a", "bcd", "e")
    bench.clock.advance(stands_after * 0.02)
    bench.enter("f")
    bench.leave("a")
    assert bench.places() == ("f", "cd", "be") and bench.woken == ["b", "f"]
    bench.leave("cd")
    bench.enter("gh")
    bench.leave("f")
    assert bench.at(Place.HOLDING) == "g"  # it emptied, so it no longer stands


def test_higher_priorities_go_first_and_push_out_the_lowest():
    bench = Bench(Bulkhead(1, max_queue=3))
    for name, priority in zip("abcdefg", (LOW, NORMAL, LOW, HIGH, CRITICAL, LOW, HIGH), strict=True):
        bench.enter(name, priority)
    assert bench.places() == ("a", "deg", "bcf")
    bench.leave("aed")
    assert bench.woken == ["c", "b", "e", "d", "g"]


def test_a_waiter_that_gives_up_is_not_woken():
    bench = Bench(Bulkhead(1))
    bench.enter("abc")
    assert [bench.compartment.give_up(bench.tickets[name]) for name in "abb"] == [False, True, False]
    bench.leave("a")
    assert bench.places() == ("c", "", "b") and bench.woken == ["c"]


def test_a_caller_keeps_to_its_share_of_slots_and_of_the_queue():
    bench = Bench(Bulkhead(4, max_queue=4, per="id"))
    bench.enter("abcde", key=1)
    assert bench.places() == ("ab", "cd", "e")
    bench.enter("f", CRITICAL, key=1)
    bench.enter("GH", key=2)
    bench.leave("G")
    assert bench.places() == ("abH", "df", "ce")
    bench.leave("a")
    assert bench.places() == ("bfH", "d", "ce")


def test_a_caller_gets_its_share_back_when_its_calls_leave():
    bench = Bench(Bulkhead(2, max_queue=4, per="id"))
    bench.enter("X", key=2)
    bench.enter("Y", key=3)
    for _ in range(3):
        bench.enter("abc", key=1)
        assert bench.places() == ("XY", "ab", "c")
        bench.leave("bac")
    bench.enter("ab", key=1)
    bench.compartment.give_up(bench.tickets["a"])
    bench.leave("X")
    assert bench.places() == ("Yb", "", "a")


def test_a_caller_over_its_share_pushes_out_only_lower_priorities():
    bench = Bench(Bulkhead(2, max_queue=2, per="id"))
    bench.enter("X", key=2)
    bench.enter("Y", key=3)
    bench.enter("a", LOW, key=1)
    bench.enter("Z", LOW, key=2)
    bench.enter("b", CRITICAL, key=3)
    assert bench.places() == ("XY", "ab", "Z")
    bench.leave("X")
    assert bench.woken == ["Z", "a"]
    bench.enter("c", LOW, key=4)
    bench.enter("d", CRITICAL, key=1)
    assert bench.places() == ("Ya", "bd", "Zc")
    bench.clock.advance(60)
    bench.leave("d")
    bench.enter("e", key=5)
    bench.clock.advance(60)
    bench.enter("f", key=1)
    assert bench.places() == ("Ya", "be", "Zcf")


def test_a_caller_that_fills_its_share_of_the_queue_cannot_push_out_others():
    bench = Bench(Bulkhead(2, max_queue=4, per="id"))
    bench.enter("abc", HIGH, key=1)
    bench.enter("XY", LOW, key=2)
    bench.enter("d", HIGH, key=1)
    assert bench.places() == ("aX", "bcY", "d")
    bench.leave("bcY")
    assert not bench.compartment.waiting.shares.parked


def test_a_full_queue_costs_a_caller_its_own_lower_call_before_another_callers():
    bench = Bench(Bulkhead(2, max_queue=4, per="id"))
    bench.enter("XYZ", LOW, key=2)
    bench.enter("ab", LOW, key=1)
    bench.enter("3", LOW, key=3)
    bench.enter("c", HIGH, key=1)
    assert bench.places() == ("Xa", "YZ3c", "b")


def test_callers_over_their_share_make_room_first():
    bench = Bench(Bulkhead(2, max_queue=2, per="id"))
    bench.enter("ab", key=1)
    bench.enter("CD", key=2)
    bench.enter("3", key=3)
    assert bench.places() == ("aC", "D3", "b")


def test_new_limits_count_the_calls_already_inside():
    bench = Bench(Bulkhead(2, per="id"))
    bench.enter("abcde", key=1)
    bench.configure(Bulkhead(3))
    assert bench.places() == ("abc", "de", "") and bench.woken == ["b", "c"]
    bench.configure(Bulkhead(1))
    bench.leave("ab")
    assert bench.places() == ("c", "de", "")


def test_how_long_a_call_may_wait():
    assert Bench(Bulkhead(1)).compartment.max_wait == math.inf
    assert Bench(shed=Shed()).compartment.max_wait == math.inf
    assert Bench(Bulkhead(1, max_wait=7), Shed()).compartment.max_wait == 7


def test_the_lower_of_two_limits_binds():
    assert Bench(Bulkhead(3), Shed()).compartment.snapshot()["limit"] == 3
    assert Bench(Bulkhead(300), Shed(max_limit=4)).compartment.snapshot()["limit"] == 4


def test_a_full_queue_is_known_at_first_sight_until_there_is_room():
    bench = Bench(Bulkhead(1, max_queue=2))

    def known_full():
        return [priority for priority in range(4) if bench.full.refuses(priority)]

    bench.enter("ab")
    assert known_full() == []
    bench.enter("c")
    assert known_full() == [NORMAL, LOW]
    bench.enter("d", CRITICAL)
    assert known_full() == [LOW]  # one is let by, and finds that the newcomer took the place
    assert known_full() == [NORMAL, LOW]  # another critical call would still push one out
    bench.leave("a")
    assert [bool(bench.full.refuses(NORMAL)) for _ in range(2)] == [False, True]  # one has room
    bench.enter("e")
    bench.clock.advance(0.03)  # a newer call may now replace the stalest
    assert known_full() == []


def test_an_empty_gate_turns_no_call_away():
    bench = Bench(Bulkhead(1, max_queue=0))
    bench.enter("ab")
    assert bench.full.refuses(NORMAL)
    bench.leave("a")
    assert not any(bench.full.refuses(NORMAL) for _ in range(3))  # those let by never entered


def test_one_callers_full_share_says_nothing_of_other_callers():
    bench = Bench(Bulkhead(2, max_queue=2, per="id"))
    bench.enter("abc", key=1)
    assert bench.places() == ("a", "b", "c") and not bench.full.refuses(NORMAL)


def test_a_paused_compartment_admits_nothing():
    bench = Bench(Bulkhead(2), Shed())

    def pauses(step):
        bench.compartment.change(lambda now: bench.compartment.limiter.pause(step))

    bench.enter("a")
    pauses(1)
    pauses(1)
    bench.enter("bcd")
    bench.leave("a")
    pauses(-1)
    assert bench.places() == ("", "bcd", "")
    pauses(-1)
    assert bench.woken == ["b", "c"]


def test_a_free_thread_goes_to_the_compartment_with_the_fewest_calls_running():
    threads = Threads(2)
    busy, idle = Bench(shed=Shed(), threads=threads), Bench(shed=Shed(), threads=threads)
    busy.enter("abcde", HIGH)
    idle.enter("XY", LOW)
    assert (busy.places(), idle.places()) == (("ab", "cde", ""), ("", "XY", ""))
    busy.leave("a")
    assert (busy.woken, idle.woken) == ([], ["X"])
    busy.leave("b")
    assert (busy.woken, idle.woken) == (["c"], ["X"])


def test_compartments_take_turns_on_one_thread():
    threads, order = Threads(1), []
    one, other = Bench(shed=Shed(), threads=threads), Bench(shed=Shed(), threads=threads)
    one.enter("abcd")
    other.enter("XY")
    while holder := next((each for each in (one, other) if each.compartment.running), None):
        order += holder.at(Place.HOLDING)
        one.clock.advance(1), other.clock.advance(1)
        holder.leave(order[-1])
    assert "".join(order) == "aXbYcd" and (threads.busy, threads.rivals, threads.short_since) == (
        0,
        set(),
        None,
    )


STEPS = st.tuples(st.sampled_from("eeelgt"), st.integers(0, 30), st.integers(0, 3), st.integers(0, 2))


@given(st.lists(STEPS, max_size=80), st.integers(1, 4), st.integers(0, 5), st.booleans(), st.booleans())
def test_no_limit_is_passed_and_no_slot_is_lost_or_idle(steps, slots, queue, shared, sheds):
    bench = Bench(Bulkhead(slots, queue, per="id" if shared else None), Shed() if sheds else None)
    compartment, tickets, share = bench.compartment, bench.tickets, max(1, slots // 2) if shared else slots
    for step, number, priority, key in steps:
        if step == "e":
            bench.enter([len(tickets)], priority, key if shared else None)
        elif step == "t":
            bench.clock.advance(number / 100)
        elif tickets:
            (compartment.leave if step == "l" else compartment.give_up)(tickets[number % len(tickets)])
        holding = Counter(ticket.key for ticket in tickets.values() if ticket.place is Place.HOLDING)
        waiting = [ticket.key for ticket in tickets.values() if ticket.place is Place.WAITING]
        assert (
            compartment.running == holding.total() <= slots
            and compartment.waiting.size == len(waiting) <= queue
        )
        assert max(holding.values(), default=0) <= share
        if shared:
            assert max(Counter(waiting).values(), default=0) <= max(1, queue // 2)
            assert all(
                caller.waiting == waiting.count(key)
                for key, caller in compartment.waiting.shares.callers.items()
            )
            assert set(compartment.waiting.shares.parked) == {
                caller for caller in compartment.waiting.shares.callers.values() if caller.queue.size
            }
        assert compartment.running == slots or all(holding[key] == share for key in waiting)
    bench.leave(tickets)
    assert len(bench.woken) == len(set(bench.woken))
    assert (
        compartment.running,
        compartment.waiting.size,
        compartment.waiting.shares.callers,
        compartment.waiting.shares.parked,
    ) == (0, 0, {}, {})
