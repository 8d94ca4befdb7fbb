"""The simulator's server gives what a real one gives, with and without the guard."""

import asyncio

import pytest

from benchmarks import kinds, replay
from benchmarks.host import Host
from interceptors import Shed
from tests.simulator.server_model import Server

WORKLOADS = {
    "gateway": kinds.healthy(1)["a gateway; one replica of three 10x slower"],
    "batches": kinds.healthy(1)["batches of 32, or of 200 ms"],
    "overload": kinds.overload(1, 2, 2, calm=False)[0],
}


async def really(workload, kind):
    """The shares of calls answered with no guard and with it, on two servers side by side."""
    host = Host()
    try:
        ports = [await host(replay.start, workload, kind, shed) for shed in (None, Shed())]
        plays = await asyncio.gather(*(replay.play(port, workload.jobs, 30) for port in ports))
    finally:
        host.close()
    return [sum(call.code == "OK" for call in calls) / len(calls) for calls in plays]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "aio"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_model_agrees_with_real_servers(name, kind):
    modelled = [Server(WORKLOADS[name], kind, shed).run().success() for shed in (None, Shed())]
    assert asyncio.run(really(WORKLOADS[name], kind)) == pytest.approx(modelled, abs=0.08)
