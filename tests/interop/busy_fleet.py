"""Moves the metrics that the demo's load does not: Shed's limits, replicas, hedges and streams.

It exports them where OTEL_EXPORTER_OTLP_METRICS_ENDPOINT says, and ends by itself after a few minutes.
"""

import random
import threading
import time

from opentelemetry import metrics
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

from interceptors import ClientGuard, ClientPolicy, Hedge, Resume, ServerPolicy, Shed
from tests.support.rig import Abort, Code, Rig

CONNECTIONS = threading.Semaphore(1)


def interrupted(visit):
    yield b"token"
    if visit.requests != [b"the rest"]:
        raise Abort(Code.UNAVAILABLE)


def handler(visit):
    if "Tokens" in visit.method:
        return interrupted(visit)
    if "Narrow" in visit.method:
        with CONNECTIONS:
            time.sleep(0.05)
    else:
        time.sleep(0.2 if "Idle" in visit.method or random.random() < 0.1 else 0.002)
    return b"ok"


def main():
    reader = PeriodicExportingMetricReader(OTLPMetricExporter())
    metrics.set_meter_provider(
        MeterProvider([reader], Resource({"service.name": "fleet", "service.instance.id": "1"}))
    )
    inbound = {"rig.Narrow": ServerPolicy(shed=Shed()), "rig.Idle": ServerPolicy(idle_timeout=0.05)}
    outbound = ClientGuard({"rig.Reads": ClientPolicy(hedge=Hedge(delay=0.05))}, name="reads")
    with Rig() as rig:
        servers = [rig.server(handler, inbound, workers=32) for _ in range(2)]
        read = outbound.channel([server.target for server in servers]).unary_unary("/rig.Reads/UU")
        plain = rig.client(servers[0], guard=None)
        resuming = rig.client(servers[1], {"*": ClientPolicy(resume=Resume(lambda *_: b"the rest"))})
        for number in range(8000):
            plain.start("rig.Narrow/UU", timeout=0.5)
            if number % 2 == 0:
                read.future(b"", timeout=1).add_done_callback(lambda _: None)
            if number % 40 == 0:
                plain.start("rig.Idle/US", timeout=1)
                resuming.start("rig.Tokens/US", timeout=1)
            time.sleep(0.025)


if __name__ == "__main__":
    main()
