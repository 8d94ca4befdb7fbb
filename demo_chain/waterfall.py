"""Arranges one trace as a lane for each hop, with a bar for each call that the hop served."""

from __future__ import annotations

from typing import NamedTuple

from .load import Call
from .plain import QUEUE_WAIT, STATUS, TIME_LEFT
from .telemetry import Span


class Bar(NamedTuple):
    """Times are seconds from the request's start."""

    start: float
    end: float
    waited: float
    status: str
    time_left: float | None


class Lane(NamedTuple):
    hop: str
    method: str
    bars: list[Bar]
    note: str

    @property
    def time_left(self) -> str:
        """When the first call arrived, as far as this hop knew."""
        left = self.bars[0].time_left if self.bars else None
        return "" if left is None else f"{max(0.0, left) * 1000:.0f} ms left"

    def rows(self) -> list[list[Bar]]:
        """Bars that overlap in time go on rows of their own."""
        rows: list[list[Bar]] = [[]]
        for bar in self.bars:
            row = next((row for row in rows if not row or row[-1].end <= bar.start), None)
            if row is None:
                rows.append(row := [])
            row.append(bar)
        return rows


class Waterfall(NamedTuple):
    lanes: list[Lane]
    deadline: float | None

    @property
    def end(self) -> float:
        return max(bar.end for lane in self.lanes for bar in lane.bars)


def lay_out(call: Call, spans: list[Span]) -> Waterfall:
    spans = sorted((span for span in spans if span.trace_id == call.trace_id), key=lambda span: span.start)
    root = next(span for span in spans if span.parent is None)
    whole = Bar(0.0, root.end - root.start, 0.0, call.status, call.traffic.deadline)
    sent = _of(spans, "client", "CLIENT")
    lanes = [Lane("Client", "", [whole], _join(call.status, *_decisions(sent)))]
    for hop in "C" if call.traffic.method == "Describe" else "ABC":
        served = _of(spans, hop, "SERVER")
        if not served:
            lanes.append(Lane(hop, sent[0].name if sent else "", [], _why_not(sent)))
            sent = []
            continue
        sent = _of(spans, hop, "CLIENT")
        bars = [_bar(span, root.start) for span in served]
        lanes.append(Lane(hop, served[0].name, bars, _join(_outcome(served), *_decisions(sent))))
    # The receiver of events lives in the client's process.
    if received := _of(spans, "client", "SERVER") + _of(spans, "client", "CONSUMER"):
        bars = [_bar(span, root.start)._replace(time_left=None) for span in received]
        note = "read from Kafka" if received[0].kind == "CONSUMER" else _outcome(received)
        lanes.append(Lane("Receiver", received[0].name, bars, note))
    return Waterfall(lanes, call.traffic.deadline)


def _of(spans: list[Span], hop: str, kind: str) -> list[Span]:
    return [span for span in spans if span.hop == hop and span.kind == kind]


def _bar(span: Span, origin: float) -> Bar:
    facts = span.attributes
    waited = facts.get("guard.queue_wait", facts.get(QUEUE_WAIT, 0.0))
    left = facts.get("guard.time_left.entry", facts.get(TIME_LEFT))
    return Bar(span.start - origin, span.end - origin, waited, facts.get(STATUS, "OK"), left)


def _outcome(served: list[Span]) -> str:
    last = served[-1].attributes
    status = f"refused: {last['guard.refused']}" if "guard.refused" in last else last.get(STATUS, "")
    return _join(f"{len(served)} calls" if len(served) > 1 else "", status)


def _decisions(sent: list[Span]) -> list[str]:
    """What a hop's guard did about its outgoing call."""
    facts = sent[-1].attributes if sent else {}
    notes = []
    if facts.get("guard.attempts", 0) > 1:
        notes.append(f"made {facts['guard.attempts']} attempts")
    if source := facts.get("guard.degraded"):
        notes.append(f"fallback: {source}")
    return notes


def _why_not(sent: list[Span]) -> str:
    if not sent:
        return "not called"
    if reason := sent[-1].attributes.get("guard.refused"):
        return f"not called: {reason}"
    return "timed out before a handler ran" if sent[-1].attributes.get(STATUS) != "OK" else "not traced"


def _join(*notes: str) -> str:
    return ", ".join(note for note in notes if note)
