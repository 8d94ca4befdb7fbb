"""Runs each scenario for real. Only what holds however busy the machine is gets asserted."""

import asyncio
import contextlib
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest

from demo_chain.chain import Chain
from demo_chain.plan import TOPIC
from demo_chain.report import page, terminal
from demo_chain.runner import Result, compare
from demo_chain.scenarios import SCENARIOS, Outbox
from tests.support.kafka import Kafka

pytestmark = pytest.mark.slow


def _compare(name, kafka):
    async def both():
        with Chain("CRITICAL") as chain:
            scenario = Outbox(kafka) if kafka else SCENARIOS[name]
            result = await compare(chain, scenario, lambda *_: contextlib.nullcontext())
            return result.off, result.on, result.waterfalls

    return asyncio.run(both())


def run(name, kafka=None):
    """In a process of its own, since a chain sets OpenTelemetry's global providers."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = Result(SCENARIOS[name], *pool.submit(_compare, name, kafka).result())
    assert (
        len(result.off.calls) == len(result.on.calls) == sum(len(t.times()) for t in result.scenario.traffic)
    )
    assert set(result.waterfalls) == {"off", "on"}
    assert result.scenario.figures[0].name in terminal.findings(result, with_waterfalls=True)
    assert f'id="{name}"' in page.render([result])
    return result


def counted(run, kind):
    return Counter(entry.id for entry in run.noted(kind))


def answered(run):
    return {call.id for call in run.calls if call.answered and not call.degraded}


@pytest.mark.parametrize("name", ["healthy", "flaky", "overload", "spike", "priorities"])
def test_every_answer_rests_on_work_that_c_did(name):
    result = run(name)
    for each in (result.off, result.on):
        browsed = answered(each.where(lambda call: call.traffic.method == "Browse"))
        assert browsed <= set(counted(each, "work"))
        assert each.arrivals() >= len(each.noted("work")) > 0


def test_the_guarded_chain_finishes_more_whole_requests():
    result = run("fanout")
    for each in (result.off, result.on):
        work = counted(each, "work")
        assert all(work[number] >= 4 for number in answered(each))
    assert len(answered(result.on)) > len(answered(result.off))


def test_the_guarded_chain_answers_the_quiet_tenant_before_the_noisy_one():
    result = run("tenants")
    quiet, noisy = (result.on.labelled(tenant).success() for tenant in ("quiet", "noisy"))
    assert quiet > 1.5 * noisy > 0
    assert quiet > result.off.labelled("quiet").success()


def test_only_the_unguarded_chain_sends_expired_requests_on():
    result = run("deadline")
    slow = {call.id for call in result.on.labelled("slow").calls}
    assert slow & set(counted(result.off, "work"))
    assert not slow & set(counted(result.on, "work"))
    assert result.waterfalls["on"].lanes[3].bars == []


def test_guarded_retries_stay_within_their_budget():
    result = run("outage")
    assert result.on.arrivals() <= 1.1 * len(result.on.calls) + 20
    assert result.off.arrivals() > result.on.arrivals()
    assert result.on.success() >= 0.95 * result.off.success()


def test_a_partial_outage_stays_partial():
    result = run("partial")
    assert result.on.success() >= 0.9 * result.off.success() > 0


def test_the_guarded_chain_sends_a_sick_replica_less():
    result = run("sick")
    off, on = (counted(each, "arrival") for each in (result.off, result.on))
    assert set(off) == {0, 1, 2}
    assert on[0] < off[0] / 2


def test_a_rolling_restart_replaces_every_replica_and_cuts_no_guarded_call():
    result = run("restart")
    assert len(result.off.noted("exit")) == len(result.on.noted("exit")) == 3
    assert not {call.status for call in result.on.calls} - {"OK", "DEADLINE_EXCEEDED"}
    assert max(counted(result.on, "charge").values()) == 1


def test_only_the_guarded_chains_streams_outlive_their_replicas():
    result = run("stream")
    assert result.held and result.on.noted("resumed")
    assert result.off.success() < 1 and not result.off.noted("resumed")


def test_only_the_unguarded_chain_charges_twice():
    result = run("payment")
    assert max(counted(result.off, "charge").values()) > 1
    assert max(counted(result.on, "charge").values()) == 1
    assert answered(result.on) <= set(counted(result.on, "charge"))


def test_only_the_guarded_client_degrades():
    result = run("fallback")
    assert not any(call.degraded for call in result.off.calls)
    assert any(call.degraded for call in result.on.calls)


def assert_each_event_came_once(result):
    assert set(counted(result.off, "charge")) > set(counted(result.off, "event"))
    assert counted(result.on, "event") == dict.fromkeys(counted(result.on, "charge"), 1) != {}


def test_the_outbox_loses_nothing_and_names_its_stand_in():
    result = run("outbox")
    assert_each_event_came_once(result)
    assert "mock cluster" in result.verdict


@pytest.mark.timeout(600)
def test_the_outbox_runs_twice_on_one_real_broker():
    with Kafka() as broker:
        broker.new_topic(name=TOPIC)
        for _ in range(2):
            assert_each_event_came_once(run("outbox", broker.address))
