"""The fairness suite's arithmetic, on made-up answers."""

import pytest

from benchmarks.crowds import REQUESTS, TENANTS
from benchmarks.lab import Rounds
from benchmarks.servers import SHED
from benchmarks.suites import fairness

CROWDS = {crowd.name: crowd for crowd in (*REQUESTS, *TENANTS)}


def calls(count, code="OK", at=8):
    return [[at, 0, 0.5, code]] * count


def judge(setup, flows):
    rounds = Rounds([{"calls": flows, "one replica": 100, "busy": 0.4}])
    (table,) = fairness.tables({(setup, SHED): rounds})
    return table.rows[setup, SHED], [target.verdict == "met" for target in table.targets]


@pytest.mark.parametrize(
    ("setup", "possible"),
    [
        ("aio, 8 in a row, 2x", 125),
        ("sync, 8 at once, 2 backends, 2x", 250),
        ("sync, 8 in a row, 3 replicas, 4x", 375),
    ],
)
def test_finished_requests_are_a_share_of_what_all_backends_can_serve_after_the_warm_up(setup, possible):
    row, met = judge(setup, {"all": calls(120) + calls(30, "LATE") + calls(50, at=1)})
    assert row[fairness.FINISHED] == pytest.approx(120 / possible)
    assert met == [possible == 125]


def test_tenants_are_compared_by_time_and_not_by_calls():
    noisy = {"noisy-0": calls(500), "noisy-1": calls(250), "noisy-2": calls(75)}  # 10 s, 10 s and 12 s
    row, met = judge("sync, 3 noisy at 20/40/160 ms", {"quiet": calls(196) + calls(4, "REFUSED"), **noisy})
    assert row[fairness.ANSWERED] == pytest.approx(0.98)
    assert row[fairness.UNEVEN] == pytest.approx(0.125)
    assert row[fairness.GOODPUT] == pytest.approx((7.84 + 32) / 40)
    assert met == [False, True, True]


@pytest.mark.parametrize("crowd", TENANTS, ids=lambda crowd: crowd.name)
def test_the_quiet_tenant_wants_four_fifths_of_an_equal_share_of_an_overloaded_backend(crowd):
    slots = [crowd.rate(tenant, 100) * tenant.seconds for tenant in crowd.tenants]
    assert slots[0] == pytest.approx(0.8 * 4 / len(slots))
    assert sum(slots) > 2 * 4
