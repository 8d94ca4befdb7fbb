"""The call graph: what is found to be inconsistent, and the page that draws it."""

import asyncio
import contextlib
import html.parser
import itertools
import json
import re
import threading
import time
from unittest import mock

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.status_picture import MISTAKES, in_browser, planted, send
from demo_chain.chain import Chain
from demo_chain.plan import Guarded, Plan
from interceptors import ClientPolicy, RateLimit, Retry, ServerPolicy, deadline
from interceptors._cli.chain import layout
from interceptors._policies.traffic import HANDLERS, MOST_CALLERS, Traffic
from interceptors.testing import ManualClock
from tests.support.components import eventually, program

RETRYING = {"*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"]), breaker=None)}
HOSTILE = "x</b></style><script>document.title=1</script><img src=x onerror=alert(1)>\"'&amp;\u202e"


@pytest.fixture
def demo(monkeypatch):
    for name in ("Telemetry", "start_logging"):  # they would set this process's tracer and log level for good
        monkeypatch.setattr(f"demo_chain.chain.{name}", mock.Mock())
    with Chain("CRITICAL") as chain:
        yield chain


@pytest.fixture
def found(cli, tmp_path):
    """The kind and the words of each finding on the page, which the terminal must have too."""

    def found(addresses):
        code, out, error = cli(*addresses, "--html", page := tmp_path / "chain.html")
        assert (code, error) == (0, "")
        pairs = re.findall(r"<h3>(.*?)</h3><p>(.*?)</p>", page.read_text())
        assert all(f"{kind}\n  {html.unescape(text)}\n" in out for kind, text in pairs)
        assert f"Call graph: {len(pairs)} inconsistenc" in page.read_text()
        return [(kind, html.unescape(text)) for kind, text in pairs]

    return found


@pytest.mark.parametrize("kinds", [*([kind] for kind in MISTAKES), list(MISTAKES)], ids=", ".join)
def test_each_mistake_planted_in_the_demo_is_found_and_nothing_else(demo, found, kinds):
    addresses = asyncio.run(demo.start(planted(kinds)))
    for _ in range(5):  # on a busy machine gRPC lets a late answer through, which more calls outweigh
        send(addresses["A"], 8, timeout=20)
        if set(seen := [kind for kind, _ in found(addresses.values())]) >= set(kinds):
            break
    assert seen == kinds


CAREFUL = Plan(
    Guarded(),
    Guarded({"*": ServerPolicy(timeout=60)}, {"*": ClientPolicy(timeout=15, priority="high")}),
    Guarded({"*": ServerPolicy(trust_priority=True)}, {"*": ClientPolicy(timeout=10)}),
    Guarded({"*": ServerPolicy(trust_priority=True)}),
    replicas=2,
    live_status=True,
)


@pytest.mark.parametrize("plan", [planted([]), CAREFUL], ids=["defaults", "timeouts and priorities"])
def test_nothing_is_found_on_the_correct_chain_even_while_it_fails(demo, found, plan):
    addresses = asyncio.run(demo.start(plan))
    for failure_rate in (0, 0.4, 1):
        send(addresses["A"], 6, timeout=20, failure_rate=failure_rate)
        assert found([*addresses.values(), *demo.replicas]) == []


def unavailable(member, context):
    context.abort(grpc.StatusCode.UNAVAILABLE, "")


def on_a_thread(wrap):
    def handler(member, context):
        (thread := threading.Thread(target=wrap(member.call_all))).start()
        thread.join()

    return handler


def test_a_deadline_is_lost_on_a_thread_unless_it_is_bound(fleet, found):
    stock = fleet.add("a.Stock")
    fleet.send(fleet.add("a.Bound", stock, handler=on_a_thread(deadline.bind)))
    assert found(fleet.addresses) == []
    fleet.send(fleet.add("a.Loose", stock, handler=on_a_thread(lambda work: work)))
    [(kind, text)] = found(fleet.addresses)
    assert kind == "A deadline is lost" and text.startswith("a.Loose is given deadlines, but made 6 calls")


def test_a_deadline_is_lost_at_a_hop_with_no_client_guard(fleet, found):
    stock = fleet.add("a.Stock")
    with grpc.insecure_channel(stock.address) as plain:
        fleet.send(fleet.add("a.Orders", handler=lambda *_: plain.unary_unary("/a.Stock/Get")(b"")))
    [(kind, text)] = found(fleet.addresses)
    assert kind == "A deadline is lost" and text.startswith("a.Stock/Get got 6 calls with no deadline")


def test_a_chain_with_no_deadline_has_none_to_lose(fleet, found):
    fleet.send(fleet.add("a.Orders", fleet.add("a.Stock")), timeout=None)
    assert found(fleet.addresses) == []


def test_a_loop_around_the_guards_retries_multiplies_attempts(fleet, found):
    def loop(member, context):
        for _ in range(2):
            with contextlib.suppress(grpc.RpcError):
                return member.call_all()

    fleet.send(
        fleet.add("a.Orders", fleet.add("a.Stock", handler=unavailable), handler=loop, outbound=RETRYING)
    )
    [(kind, text)] = found(fleet.addresses)
    assert kind == "Attempts multiply" and text.startswith("a.Orders/Get calls a.Stock/Get again")


@pytest.mark.parametrize("kind", [str.encode, lambda text: StringValue(value=text)], ids=["bytes", "proto"])
@pytest.mark.parametrize(("items", "kinds"), [("ab", []), ("aa", ["Attempts multiply"])])
def test_a_loop_over_different_requests_is_no_retry(fleet, found, kind, items, kinds):
    def loop(member, context):
        for item in items:
            with contextlib.suppress(grpc.RpcError):
                get(kind(item))

    stock = fleet.add("a.Stock", handler=unavailable)
    orders = fleet.add("a.Orders", handler=loop, outbound=RETRYING)
    channel = fleet.enter_context(orders.outbound.channel(stock.address))
    get = channel.unary_unary("/a.Stock/Get", getattr(type(kind("")), "SerializeToString", None))
    fleet.send(orders)
    assert [each for each, _ in found(fleet.addresses)] == kinds


@pytest.mark.parametrize("retries", [True, False])
def test_a_handlers_loop_multiplies_the_retries_of_a_hop_below(fleet, found, retries):
    def loop(member, context):
        for _ in range(2):
            with contextlib.suppress(grpc.RpcError):
                return member.call_all()

    once = {"*": ClientPolicy(breaker=None)}
    stock = fleet.add("a.Stock", handler=unavailable)
    orders = fleet.add("a.Orders", stock, outbound=RETRYING if retries else once)
    fleet.send(fleet.add("a.Gateway", orders, handler=loop, outbound=once))
    text = "a.Gateway/Get calls a.Orders/Get again when it fails, though a.Orders has already retried "
    assert found(fleet.addresses) == [("Attempts multiply", f"{text}a.Stock/Get.")] * retries


def test_background_calls_have_no_deadline_to_lose(rig, fleet, found, monkeypatch):
    monkeypatch.setattr(HANDLERS, "running", 0)
    fleet.send(orders := fleet.add("a.Orders"))
    client = rig.client(rig.server(guard=None), {"*": ClientPolicy()})
    orders.outbound = client.guard
    for _ in range(10):
        assert client.start("UU", timeout=None).result().code == grpc.StatusCode.OK
    assert orders.report()["guards"][1]["methods"].popitem()[1]["traffic"]["total"]["no_deadline"] == 10
    assert found(fleet.addresses) == []


def test_an_entry_that_is_given_no_deadline_has_lost_none(fleet, found):
    def calls_on_some(member, context):
        if next(turns) < 6:
            member.call_all()

    turns, timed = itertools.count(), {"*": ClientPolicy(timeout=20)}
    stock = fleet.add("a.Stock")
    gateway = fleet.add("a.Gateway", stock, handler=calls_on_some, outbound=timed)
    fleet.send(gateway, timeout=None)
    fleet.send(gateway, method="Home", timeout=None)
    fleet.send(fleet.add("a.Admin", stock, outbound=timed), timeout=None)
    assert found(fleet.addresses) == []


@pytest.mark.parametrize("side", ["inbound", "outbound"])
@pytest.mark.parametrize("timeout", [0.002, 15])
def test_a_timeout_that_would_never_be_met_is_found_while_observing(fleet, found, side, timeout):
    policy = (ServerPolicy if side == "inbound" else ClientPolicy)(timeout=timeout, enforce=False)
    stock = fleet.add("a.Stock", handler=lambda *_: time.sleep(0.02))
    fleet.send(fleet.add("a.Orders", stock, **{side: {"*": policy}}), timeout=None)
    late = [text for kind, text in found(fleet.addresses) if kind == "A timeout is never met"]
    assert ["would run out of time" in text for text in late] == [True] * (timeout < 1)


@pytest.mark.parametrize("code", ["RESOURCE_EXHAUSTED", "UNAVAILABLE"])
@pytest.mark.parametrize("guarded", [True, False], ids=["guarded caller", "plain caller"])
def test_refusals_do_not_hide_a_timeout_that_is_never_met(fleet, found, code, guarded):
    def late(member, context):
        context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "")

    policy = ServerPolicy(rate_limit=RateLimit(per_second=0.001, burst=6), refusal_code=code)
    stock = fleet.add("a.Stock", handler=late, inbound={"*": policy})
    outbound = {"*": ClientPolicy(retry=None, breaker=None)}
    fleet.send(fleet.add("a.Orders", stock, outbound=outbound) if guarded else stock, 20)
    [text] = [text for kind, text in found(fleet.addresses) if kind == "A timeout is never met"]
    assert text.startswith("6 of 6 calls") and "a.Stock/Get ran out of time" in text


@pytest.mark.parametrize("enforce", [True, False])
def test_retries_at_two_hops_multiply_only_if_the_middle_cannot_stop_them(fleet, found, enforce):
    stock, inbound = fleet.add("a.Stock", handler=unavailable), {"*": ServerPolicy(enforce=enforce)}
    orders = fleet.add("a.Orders", stock, inbound=inbound, outbound=RETRYING)
    fleet.send(fleet.add("a.Gateway", orders, outbound=RETRYING))
    assert [kind for kind, _ in found(fleet.addresses)] == ([] if enforce else ["Attempts multiply"])


def test_a_servers_timeout_behind_a_shorter_one_is_never_reached(fleet, found):
    stock = fleet.add("a.Stock", inbound={"*": ServerPolicy(timeout=60)})
    fleet.send(fleet.add("a.Orders", stock, inbound={"*": ServerPolicy(timeout=60)}))
    [(kind, text)] = found(fleet.addresses)
    assert kind == "A timeout is never reached" and text.startswith("a.Stock has timeout = 60s")


def test_a_key_for_some_targets_is_judged_and_suggested_under_its_method(fleet, found, cli):
    outbound = {"a.Stock@127.0.0.1:*": ClientPolicy(timeout=60)}
    stock = fleet.add("a.Stock")
    orders = fleet.add("a.Orders", handler=lambda *_: get(b""), outbound=outbound)
    get = fleet.enter_context(orders.outbound.channel(stock.address)).unary_unary("/a.Stock/Get")
    fleet.send(orders)
    assert any("@" in name for name in orders.outbound.snapshot()["methods"])
    [(kind, text)] = found(fleet.addresses)
    assert (
        kind == "A timeout is never reached" and '"a.Stock@127.0.0.1:*", but calls of a.Stock/Get had' in text
    )
    assert '[client."a.Stock/Get"]' in cli(*fleet.addresses, "--suggest")[1]


def test_a_stream_that_stays_open_until_its_deadline_is_no_mistake(rig, fleet, found):
    hold, _ = rig.holding()
    client = rig.client(rig.server(hold, guard=None), {"*": ClientPolicy(breaker=None)})
    (member := fleet.add("a.Watcher")).outbound = client.guard
    for method, kinds in (("US", []), ("UU", ["A timeout is never met"])):
        for call in [client.start(method, timeout=0.3) for _ in range(6)]:
            assert call.result().code == grpc.StatusCode.DEADLINE_EXCEEDED
        eventually(lambda kinds=kinds: [kind for kind, _ in found([member.address])] == kinds)


def test_callers_are_counted_in_bounded_memory():
    traffic = Traffic(ManualClock())
    for number in range(1000):
        traffic.ended("OK", 0.1, 1, streams=False, caller=f"a.B/{number}", events=["calls"])
    made_for = traffic.snapshot()["total"]["made_for"]
    assert len(made_for) == MOST_CALLERS + 1 and sum(each["calls"] for each in made_for.values()) == 1000


NODES = st.sampled_from("abcdefgh")


@given(st.sets(st.tuples(NODES, NODES), max_size=25))
def test_no_two_boxes_overlap_in_any_graph(edges):
    placed = layout.place(dict.fromkeys("abcdefgh", 60), dict.fromkeys(sorted(edges), 40))
    boxes = [*placed.nodes.values(), *(box for route in placed.routes.values() for box in route[1:-1])]
    for one, other in itertools.combinations(boxes, 2):
        assert one.column != other.column or abs(one.y - other.y) > (one.height + other.height) / 2
    for box in boxes:
        assert 0 < box.x < placed.width - layout.WIDTH and box.height / 2 < box.y < placed.height
    for (source, target), route in placed.routes.items():
        assert (route[0], route[-1]) == (placed.nodes[source], placed.nodes[target])
        assert all(abs(one.column - other.column) == 1 for one, other in itertools.pairwise(route))


def add_hostile(fleet):
    name = HOSTILE.replace("/", "")
    below = fleet.add(name)
    fleet.send(above := fleet.add("a.Orders", below, outbound={"*": ClientPolicy(inherit=False)}))
    above.edit = lambda report: json.loads(json.dumps(report).replace("Get", json.dumps(HOSTILE)[1:-1]))
    below.edit = lambda report: report | {"program": HOSTILE, "lost": {HOSTILE: HOSTILE + "\ud800"}}


def test_peers_text_stays_text_and_the_page_loads_nothing(fleet, cli, tmp_path):
    add_hostile(fleet)
    code, out, error = cli(*fleet.addresses, "--html", page := tmp_path / "chain.html")
    assert (code, error) == (0, "") and out.replace("\n", "").isprintable() and "A deadline is lost" in out
    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(text := page.read_text())
    assert "&lt;script&gt;" in text and "\u202e" not in text and "default-src 'none'" in text
    assert not {"script", "img"} & {name for name, _ in tags}
    assert not any(key == "src" or key.startswith("on") for _, each in tags for key in each)
    assert all(each.get("href", "#").startswith(("#", "data:,")) for _, each in tags)


def test_an_edge_shows_its_failures(fleet, cli, tmp_path):
    fleet.send(fleet.add("a.Orders", fleet.add("a.Stock", handler=unavailable)), 2)
    cli(*fleet.addresses, "--html", page := tmp_path / "chain.html")
    assert ">100% failed<" in page.read_text()


def test_a_page_that_cannot_be_written_is_named(fleet, cli, tmp_path):
    code, _, error = cli(fleet.add("a.Stock").address, "--html", tmp_path / "absent" / "chain.html")
    assert code == 1 and "--html: " in error and "cannot be written" in error


MEASURE = """<script>
const boxes = [...document.querySelectorAll(".node, .label")].map(each => each.getBoundingClientRect());
const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
document.title = JSON.stringify({
  nodes: document.querySelectorAll(".node").length,
  overlaps: boxes.filter(a => boxes.some(b => a !== b && meet(a, b))).length,
  sideways: document.documentElement.scrollWidth > innerWidth,
});
</script>"""


@pytest.mark.slow
@pytest.mark.parametrize("tiers", [(1, 1, 1), (8, 14, 16, 9, 3)])
def test_in_a_browser_nothing_overlaps(fleet, cli, tmp_path, tiers):
    chromium = program("chromium")
    fleet.grow(tiers)
    cli(*fleet.addresses, "--html", page := tmp_path / "chain.html")
    page.write_text(page.read_text().replace("default-src 'none'", "img-src 'none'") + MEASURE)
    title = re.search("<title>(.*)</title>", in_browser(chromium, page, "--dump-dom"))[1]
    assert json.loads(title) == {"nodes": sum(tiers), "overlaps": 0, "sideways": False}
