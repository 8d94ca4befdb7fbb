"""A compartment with tenants and ranks: its order, its books and its memory."""

import gc
import random
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from interceptors import Bulkhead, Shed
from interceptors._policies.compartment import tenants
from interceptors._policies.compartment.limiter import Limiter
from interceptors._policies.compartment.queue import Place
from interceptors._policies.compartment.service_time import ServiceTimes
from interceptors._policies.compartment.slots import Compartment
from interceptors._policies.shed.limiter import ShedLimiter
from interceptors._policies.shed.ticket import ShedTicket
from interceptors.testing import ManualClock


def compartment_of(bulkhead, shed=None):
    compartment = Compartment(ManualClock())
    compartment.configure(
        ShedLimiter(shed, bulkhead, id) if shed else Limiter(bulkhead.max_concurrent), bulkhead
    )
    return compartment


def enter(compartment, priority=2, key=None, **facts):
    ticket = ShedTicket(compartment.limiter, priority, key, lambda: None)
    vars(ticket).update(facts)
    compartment.enter(ticket)
    return ticket


def test_a_full_queue_refuses_the_tenant_that_has_most_in_it():
    compartment = compartment_of(Bulkhead(1, 4))
    first = enter(compartment, digest="noisy")
    compartment.clock.advance(0.01)
    compartment.leave(first)
    noisy = [enter(compartment, digest="noisy") for _ in range(5)]
    quiet = enter(compartment, digest="quiet")
    assert quiet.place is Place.WAITING and [each.place for each in noisy].count(Place.REFUSED) == 1
    assert enter(compartment, digest="noisy").place is Place.REFUSED


def test_a_standing_queue_serves_the_lowest_draw_and_then_all_of_its_calls():
    compartment = compartment_of(Bulkhead(1, 9))
    holder, (_, *lucky) = enter(compartment), [enter(compartment, draw=draw) for draw in (9, 5, 5)]
    compartment.clock.advance(1)
    compartment.leave(holder)
    lucky += [enter(compartment, draw=5)]
    luckier = enter(compartment, draw=1)
    for ticket in (*lucky, luckier):
        assert ticket.place is Place.HOLDING
        compartment.leave(ticket)


def test_a_begun_request_pushes_a_new_one_out():
    compartment = compartment_of(Bulkhead(1, 1))
    _, new, begun = enter(compartment), enter(compartment), enter(compartment, began=0.0)
    assert (new.place, begun.place) == (Place.REFUSED, Place.WAITING)
    compartment.clock.advance(60)
    assert enter(compartment).place is enter(compartment, began=1.0).place is Place.REFUSED


def test_a_call_is_charged_for_its_service_and_not_for_its_wait_behind_the_handler():
    """Six calls run at once, and queue for three connections."""
    draw, times, free_at, running, errors = random.Random(0), ServiceTimes(), [0.0] * 3, {}, []
    now = 0.0
    for number in range(600):
        if len(running) == 6:
            now, seconds = running.pop(call := min(running, key=running.get))
            errors.append(abs(times.ended(call, now, answered=True) - seconds))
        seconds = draw.choice([0.01, 0.05, 0.2])
        free_at.sort()
        free_at[0] = max(free_at[0], now) + seconds
        running[number] = free_at[0], seconds
        times.began(number, now)
    assert sum(error < 1e-9 for error in errors) > 0.9 * len(errors)


def test_made_up_tenants_leave_memory_bounded(monkeypatch):
    monkeypatch.setattr(tenants, "MAX_TENANTS", 500)
    compartment, sizes = compartment_of(Bulkhead(2, 8), Shed()), []
    inside = [enter(compartment, digest="stays")]
    tracemalloc.start()
    for number in range(5000):
        inside.append(enter(compartment, digest=f"{number:016x}", draw=number % 7 or None))
        compartment.clock.advance(0.001)
        if len(inside) > 12:
            compartment.leave(inside.pop(1))
        if number in (2000, 4999):
            gc.collect()  # or the interpreter's free lists count, which any full collection empties
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < 1.2 * sizes[0] and len(compartment.tenants._known) <= 500 + len(inside)
    assert inside[0].tenant is compartment.tenants._known["stays"]


CALLS = st.fixed_dictionaries(
    {
        "priority": st.integers(0, 3),
        "tier": st.sampled_from([0, 2, 2]),
        "digest": st.sampled_from([None, "a", "b"]),
        "key": st.sampled_from([1, 2]),
    },
    optional={"began": st.floats(0, 9), "draw": st.integers(0, 2)},
)
STEPS = st.lists(st.tuples(st.sampled_from("eeealgt"), st.integers(0, 30), CALLS), max_size=80)


@given(STEPS, st.integers(1, 3), st.integers(0, 6), st.booleans(), st.booleans())
def test_no_slot_is_lost_or_idle_and_the_books_balance(steps, slots, queue, shared, sheds):
    bulkhead = Bulkhead(slots, queue, per="id" if shared else None)
    compartment, tickets = compartment_of(bulkhead, Shed() if sheds else None), []
    actions = {"a": compartment.answered, "l": compartment.leave, "g": compartment.give_up}
    for step, number, facts in steps:
        if step == "e":
            tickets.append(enter(compartment, **facts | ({} if shared else {"key": None})))
        elif step == "t":
            compartment.clock.advance(number / 100)
        elif tickets:
            actions[step](tickets[number % len(tickets)])
        places = [ticket.place for ticket in tickets]
        assert compartment.running == places.count(Place.HOLDING) <= slots
        assert compartment.waiting.size == places.count(Place.WAITING) <= queue
        assert shared or compartment.running == slots or not compartment.waiting.size
    for ticket in tickets:
        compartment.leave(ticket)
    assert (compartment.running, compartment.waiting.size, compartment.waiting.queues) == (0, 0, {})
    assert not any(each.inside or each.waiting for each in compartment.tenants._known.values())
