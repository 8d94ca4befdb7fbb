"""The docs list exactly what the code reports and sends, and RPC names are the conventional ones."""

import re
from unittest import mock

import pytest

from interceptors import Bulkhead, ClientPolicy, Fallback, RateLimit, Retry, ServerPolicy, _wire
from interceptors._telemetry.metrics import Instruments
from tests.support.components import ROOT, eventually
from tests.support.rig import WAIT, Code, failing

TESTED_WITH_THEIR_FEATURE = (
    "guard.server.method_limit",
    "guard.server.limit_changes",
    "guard.idle_timeouts",
    "guard.time_to_first_message",
    "guard.client.resumes",
    "guard.client.hedges",
    "guard.client.replica.",
)


def table(page, heading):
    """The rows of the table with this first heading. A cell is a list of its `names`, or its text."""
    text = (ROOT / "docs" / page).read_text()
    body = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)[1]
    rows = [line.strip("|").split("|") for line in body.splitlines()]
    return [[re.findall(r"`(.+?)`", cell) or cell.strip() for cell in row] for row in rows]


def test_the_metrics_page_lists_the_instruments():
    provider = mock.Mock()
    Instruments(provider)
    made = [
        (arguments[0], kind.rpartition("_")[2], arguments[2 if "observable" in kind else 1])
        for kind, arguments, _ in provider.get_meter.return_value.method_calls
    ]
    listed = [(name, kind, unit) for (name,), kind, (unit,), *_ in table("metrics.md", "metric")]
    assert sorted(listed) == sorted(made)


def test_the_metrics_page_lists_each_metrics_attributes(rig, sdk):
    inbound = {
        "*": ServerPolicy(bulkhead=Bulkhead(4)),
        "rig.Service": ServerPolicy(rate_limit=RateLimit(per_second=0.001, burst=2)),
    }
    retry, fallback = Retry(codes=["UNAVAILABLE"], initial_backoff=0.001), Fallback(lambda *_: b"stale")
    outbound = {"*": ClientPolicy(retry=retry), "rig.Service": ClientPolicy(fallback=fallback)}

    def handler(visit):
        return visit.ended.wait(WAIT) and b"" if "Slow" in visit.method else failing(Code.UNAVAILABLE)(visit)

    server = rig.server(handler, inbound, **sdk.providers)
    client = rig.client(server, outbound, **sdk.providers)
    client.call(metadata=[("x-request-deadline", "soon")])
    slow = client.start("rig.Slow/UU", timeout=30)
    server.visited(3)
    slow.cancel()
    eventually(lambda: len(sdk.ended()) == 6 and sdk.points("guard.server.abandoned_time"))

    reported = {
        name: {key for point in metric.data.data_points for key in point.attributes}
        for name, metric in sdk.metrics().items()
    }
    assert reported == {
        name: {*more, *(() if kind == "gauge" else ("rpc.system.name", "rpc.method"))}
        for (name,), kind, _, more, _ in table("metrics.md", "metric")
        if not name.startswith(TESTED_WITH_THEIR_FEATURE)
    }


def names_in(*files):
    source = "".join((ROOT / "interceptors" / file).read_text() for file in files)
    return set(re.findall(r'"((?:guard|rpc|error|server)\.[a-z_.]+)"', source))


def test_the_metrics_page_lists_the_attributes_and_events():
    listed = {name for names, *_ in table("metrics.md", "attribute") for name in names}
    listed |= {
        name for event, facts, _ in table("metrics.md", "event") for name in event + facts if "." in name
    }
    only_metrics = {"guard.side", "guard.source", "guard.outcome"}
    reported = names_in("_telemetry/reports.py", "_telemetry/addresses.py", "_client/stages/breaker.py")
    assert listed == reported - only_metrics | {"guard.name"}


def test_the_metrics_page_lists_the_reasons_for_withholding():
    source = "".join(file.read_text() for file in (ROOT / "interceptors/_client").glob("*.py"))
    listed = {reason for (reason,), _ in table("metrics.md", "reason")}
    assert listed == set(re.findall(r'_withhold\("(\w+)"\)', source))


def test_the_wire_page_lists_the_keys_and_reasons():
    keys = {
        value
        for value in vars(_wire).values()
        if isinstance(value, str) and re.fullmatch(r"\w+(-\w+)+", value)
    }
    listed = {key for _, names, _ in table("wire-format.md", "where") for key in names}
    assert keys - listed == {_wire.DEGRADED}
    assert {reason: code for (reason,), (code,), *_ in table("wire-format.md", "reason")} == _wire.STATUS_OF


def test_the_dashboard_shows_every_metric():
    dashboard = (ROOT / "monitoring/dashboard.json").read_text()
    assert [
        name for (name,), *_ in table("metrics.md", "metric") if name.replace(".", "_") not in dashboard
    ] == []


def test_rpc_names_are_those_of_the_semantic_conventions():
    reason = "these conventions became stable in a later opentelemetry-semantic-conventions"
    rpc = pytest.importorskip("opentelemetry.semconv.attributes.rpc_attributes", reason=reason)
    from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
    from opentelemetry.semconv.metrics import rpc_metrics

    used = names_in(*(f"_telemetry/{name}.py" for name in ("providers", "metrics", "reports")))
    assert {name for name in used if not name.startswith("guard.")} == {
        rpc.RPC_SYSTEM_NAME,
        rpc.RPC_METHOD,
        rpc.RPC_STATUS_CODE,
        ERROR_TYPE,
        rpc_metrics.RPC_CLIENT_CALL_DURATION,
        rpc_metrics.RPC_SERVER_CALL_DURATION,
    }
    assert rpc.RpcSystemNameValues.GRPC.value == "grpc"
