import math
from html.parser import HTMLParser

import pytest

from demo_chain.load import Call, Traffic
from demo_chain.measures import Run, percent
from demo_chain.plan import WORK, Entry
from demo_chain.report import drawings, page, settings, terminal
from demo_chain.runner import Result
from demo_chain.scenarios import SCENARIOS
from demo_chain.telemetry import Span
from demo_chain.waterfall import lay_out

TRAFFIC = Traffic(0, 3, 10)
ODD = '<script>"a" & </style></script>'


def run_of(fails=lambda due: False, entries=(), traffic=(TRAFFIC,), late=0.0):
    schedule = sorted(((due, kind) for kind in traffic for due in kind.times()), key=lambda pair: pair[0])
    calls = [
        Call(
            number,
            kind,
            due,
            due + late,
            due + late + 0.01,
            "UNAVAILABLE" if fails(due) else "OK",
            trace_id=1,
        )
        for number, (due, kind) in enumerate(schedule, 1)
    ]
    return Run(calls, list(entries), 3)


def span(hop, kind, start, end, name="demo.X/Y", **facts):
    attributes = {key.replace("__", "."): value for key, value in facts.items()}
    return Span(1, 2, None if kind == "INTERNAL" else 1, hop, name, kind, 100 + start, 100 + end, attributes)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (lambda due: False, 0),
        (lambda due: due < 1, 0.05),
        (lambda due: due < 1.5, 0.55),
        (lambda due: due < 1.2 or 1.4 < due < 1.5, 0.55),
        (lambda due: due < 2.7, math.inf),
        (lambda due: True, math.inf),
    ],
)
def test_recovery_is_the_start_of_the_first_steady_stretch(fails, expected):
    assert run_of(fails).recovery(1.0) == pytest.approx(expected, abs=0.051)


@pytest.mark.parametrize(("failing_until", "held"), [(0.1, True), (1, False)])
def test_clearly_fewer_answers_than_without_guards_miss_any_aim(failing_until, held):
    result = Result(SCENARIOS["deadline"], run_of(), run_of(lambda due: due < failing_until), {})
    assert result.scenario.holds(result.off, result.on)
    assert result.held == held
    assert ("fewer calls" in result.verdict) != held


def test_wasted_work_is_what_no_answer_in_time_needed():
    work = [Entry("work", 0, 0)] * 25
    assert run_of(lambda due: due > 1, work).wasted() == pytest.approx(15 * WORK)
    assert run_of(lambda due: due > 1, work).wasted(checks=2) == pytest.approx(5 * WORK)


def test_a_share_is_never_rounded_to_all_or_none():
    assert [percent(share) for share in (0, 0.001, 0.5, 0.999, 1)] == ["0%", "1%", "50%", "99%", "100%"]


def test_rates_count_each_event_in_one_window():
    assert drawings.rates([0, 0.1, 0.25, 0.9], 0.75) == [(0.125, 8), (0.375, 4), (0.625, 0)]


def test_a_waterfall_stacks_overlapping_calls_and_says_why_a_hop_was_not_called():
    spans = [
        span("client", "INTERNAL", 0, 0.5),
        span("A", "SERVER", 0, 0.3, guard__time_left__entry=0.49, rpc__status_code="CANCELLED"),
        span("A", "SERVER", 0.2, 0.4, rpc__status_code="UNAVAILABLE"),
        span("A", "CLIENT", 0.3, 0.3, guard__refused="breaker_open"),
        span("B", "SERVER", 0, 0.1)._replace(trace_id=9),
    ]
    _, a, b, c = lay_out(run_of().calls[0], spans).lanes
    assert (a.time_left, a.note, len(a.rows())) == ("490 ms left", "2 calls, UNAVAILABLE", 2)
    assert (b.note, c.note) == ("not called: breaker_open", "not called")


def test_text_stays_text_and_the_page_fetches_nothing():
    run = run_of()
    spans = [span("client", "INTERNAL", 0, 0.5), span("A", "SERVER", 0, 0.3, ODD, rpc__status_code=ODD)]
    waterfall = lay_out(run.calls[0], spans)
    html = page.render([Result(SCENARIOS["healthy"], run, run, {"off": waterfall, "on": waterfall})])
    parsed = Parsed(html)
    assert ODD in parsed.text
    assert ("title", ODD) in parsed.attributes
    assert not parsed.tags & {"script", "link", "img"}
    assert [value for name, value in parsed.attributes if name in ("href", "src")] == ["#healthy"]
    assert "url(" not in html


@pytest.mark.parametrize("name", sorted(set(SCENARIOS) - {"deadline"}))
def test_a_chain_that_answered_nothing_is_reported_as_a_miss(name):
    scenario = SCENARIOS[name]
    run = run_of(lambda due: True, traffic=scenario.traffic, late=0.3)
    result = Result(scenario, run, run, {})
    assert "AIM MISSED" in terminal.findings(result, with_waterfalls=True)
    text = Parsed(page.render([result])).text
    assert f"0 of 1 scenarios. Missed: {name}" in text
    assert "requests left 300 ms late" in text


def test_settings_are_shown_as_code_without_their_defaults():
    assert (
        '"demo.Inventory": ServerPolicy(bulkhead=Bulkhead(max_concurrent=4, max_queue=8)),'
        in settings.describe(SCENARIOS["overload"].on)
    )
    assert 'Retry(codes=["UNAVAILABLE"], attempt_timeout=0.2)' in settings.describe(SCENARIOS["payment"].on)
