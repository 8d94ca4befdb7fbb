"""A tracing interceptor that the guards do not know, such as a vendor's, outside a server's guard."""

import grpc
import pytest
from opentelemetry import propagate
from opentelemetry.trace import SpanKind

from interceptors import ServerGuard
from tests.interop.stack import StackedServer
from tests.support.rig import Code, Rig
from tests.telemetry.observed import Sdk


class Tracing(grpc.ServerInterceptor):
    def __init__(self, tracer):
        self._tracer = tracer

    def intercept_service(self, continuation, details):
        inner = continuation(details).unary_unary

        def traced(request, context):
            parent = propagate.extract(dict(details.invocation_metadata))
            with self._tracer.start_as_current_span("vendor", parent, SpanKind.SERVER):
                return inner(request, context)

        return grpc.unary_unary_rpc_method_handler(traced)


@pytest.mark.parametrize("caller_traces", [True, False])
def test_the_guards_span_is_its_child(caller_traces):
    sdk = Sdk()
    guard = ServerGuard(**sdk.providers)
    with Rig() as rig:
        server = StackedServer(rig, [Tracing(sdk.tracer), guard], guard=guard)
        assert rig.client(server, **(sdk.providers if caller_traces else {})).call().code is Code.OK
        spans = {span.name: span for span in sdk.spans(2, "SERVER")}
    assert spans["rig.Service/UU"].parent.span_id == spans["vendor"].context.span_id
