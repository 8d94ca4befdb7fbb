import time
from datetime import timedelta

import grpc
import pytest

from interceptors import Breaker, Bulkhead, ClientGuard, ClientPolicy, PolicyError, ServerGuard, ServerPolicy
from interceptors.testing import Faults, ManualClock
from tests.operations.echo import SERVERS, SERVICE
from tests.support.components import eventually
from tests.support.rig import SHAPES


def test_the_clock_moves_only_when_told():
    clock = ManualClock()
    clock.advance(1.5)
    clock.advance(timedelta(seconds=2))
    assert clock() == clock() == 3.5


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (lambda: ManualClock().advance(-1), "advance"),
        (lambda: Faults(status="OK"), "Faults.status"),
        (lambda: Faults(share=50), "Faults.share"),
        (lambda: Faults(delay=-1), "Faults.delay"),
        (lambda: Faults(seed=None), "Faults.seed"),
    ],
)
def test_bad_settings_are_named(make, setting):
    with pytest.raises(PolicyError, match=setting):
        make()


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("kind", SERVERS)
def test_status_delay_and_recovery_on_every_shape(ops, kind, guarded):
    faults = Faults()
    call = ops.connect(ops.serve(kind, *[ServerGuard()] * guarded, faults))
    for shape in SHAPES:
        faults.set()
        healthy = call(shape=shape)
        assert healthy.code == "OK"
        faults.set(status=grpc.StatusCode.UNAVAILABLE)
        assert call(shape=shape)[:3] == ("UNAVAILABLE", "injected fault", ())
        faults.set(delay=0.03)
        began = time.monotonic()
        assert call(shape=shape) == healthy
        assert time.monotonic() - began >= 0.03
    assert (faults.calls, faults.injected, len(ops.seen)) == (12, 8, 8)


@pytest.mark.parametrize("kind", SERVERS)
def test_a_delay_holds_a_slot_and_ends_with_the_call(ops, kind):
    guard = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(1, 0))})
    call = ops.connect(ops.serve(kind, guard, Faults(delay=3600)))
    hung = ops.pool.submit(call, timeout=1.0)

    def in_use():
        return guard.snapshot()["compartments"].get(SERVICE, {}).get("in_use")

    eventually(lambda: in_use() == 1)
    assert hung.result().code == "DEADLINE_EXCEEDED"
    eventually(lambda: in_use() == 0)
    assert not ops.seen


def test_a_seed_picks_the_same_calls_on_any_server(ops):
    def codes(kind, seed):
        call = ops.connect(ops.serve(kind, Faults(status="internal", share=0.25, seed=seed)))
        return [call().code for _ in range(100)]

    first = codes("sync", 1)
    assert 15 <= first.count("INTERNAL") <= 35
    assert first == codes("aio", 1) != codes("sync", 2)


def test_together_they_test_a_breaker(ops):
    clock, faults = ManualClock(), Faults(status="UNAVAILABLE")
    guard = ClientGuard({"*": ClientPolicy(breaker=Breaker(consecutive_failures=2))}, clock=clock)
    call = ops.connect(ops.serve("sync", faults), guard)
    assert [call().code for _ in range(5)] == ["UNAVAILABLE"] * 5
    assert faults.calls == 2
    faults.set()
    clock.advance(5)
    assert call().code == "OK"
