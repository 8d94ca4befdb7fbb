import pytest

from tests.streams.restarts import GUARDED, HEALTH_CHECKED, roll


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "aio"])
def test_no_call_fails_and_none_runs_twice(kind):
    statuses, runs = roll(kind, notice=2.5, rate=50, names=(GUARDED, HEALTH_CHECKED))
    assert {name: set(counts) for name, counts in statuses.items()} == {
        GUARDED: {"OK"},
        HEALTH_CHECKED: {"OK"},
    }
    assert set(runs.values()) == {1}
    assert len(runs) == sum(counts.total() for counts in statuses.values()) > 600
