"""What a process holds, and the faults that it has logged."""

import asyncio
import gc
import logging
import re
import sys
import threading
import traceback
from collections import Counter
from pathlib import Path

import psutil
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

import interceptors
from interceptors._client.call import ClientCall
from interceptors._server.call import ServerCall

_LIBRARY = str(Path(interceptors.__file__).parent)
_REDIS_DOWN = re.compile("TimeoutError|ConnectionError")
# grpcio leaves this task behind after some failed writes, with no guard too. See docs/reliability.md.
_AWAITS_STATUS = "_AioCall._handle_status_once_received > execute_batch"
_BUGS = (AssertionError, AttributeError, LookupError, NameError, RuntimeError, TypeError, ValueError)


def _place(coroutine):
    inner = getattr(coroutine, "cr_await", None)
    return getattr(coroutine, "__qualname__", "?") + (
        f" > {_place(inner)}" if hasattr(inner, "cr_await") else ""
    )


def _describe(call):
    """What state an unfinished outgoing call is in, and what leads to it."""
    state = {name: getattr(call, name) for name in ("attempts", "committed", "wants_more", "has_waited")}
    state |= {"left": call.time_left(), "running": len(call._running), "unsent": call._unsent is not None}
    drivers = [each for each in gc.get_objects() if type(each).__name__ == "Driver" and each.call is call]
    holders = [type(each).__qualname__ for driver in drivers for each in gc.get_referrers(driver)]
    channel = "guard.channel" if call.method.route else "wrapped" if call.method.target else "interceptor"
    return f"{call.method.name} ({channel}) {state} {[vars(each) for each in drivers]}, held by {holders}"


class Vitals(SpanProcessor, logging.Handler):
    def __init__(self):
        logging.Handler.__init__(self, logging.ERROR)
        self.guards = []
        self._open_spans, self._faults = set(), Counter()
        self._reader, tracers = InMemoryMetricReader(), TracerProvider()
        tracers.add_span_processor(self)
        self._providers = {"tracer_provider": tracers, "meter_provider": MeterProvider([self._reader])}
        logging.getLogger().addHandler(self)
        sys.unraisablehook = threading.excepthook = lambda event: self._note(event.exc_value)

    def guard(self, kind, policies, name):
        self.guards.append(guard := kind(policies, name=name, **self._providers))
        return guard

    def on_start(self, span, parent_context=None):
        self._open_spans.add(span.context.span_id)

    def on_end(self, span):
        self._open_spans.remove(span.context.span_id)

    def emit(self, record):
        """grpcio logs what leaves a handler. Of that, only what the library raised by mistake is a fault."""
        error = record.exc_info[1] if record.exc_info else None
        frames = traceback.extract_tb(error.__traceback__) if error else []
        ours = isinstance(error, _BUGS) and any(frame.filename.startswith(_LIBRARY) for frame in frames)
        outage = record.getMessage().startswith("The idempotency store") and _REDIS_DOWN.search(
            record.getMessage()
        )
        if ours or (record.name.startswith("interceptors") and not outage):
            self._note(error or RuntimeError(record.getMessage()))

    def _note(self, error):
        self._faults["".join(traceback.format_exception(error, limit=-6))] += 1

    def held(self):
        snapshots = [guard.snapshot() for guard in self.guards]
        compartments = [slots for snapshot in snapshots for slots in snapshot["compartments"].values()]
        refusals, hedges, idle = Counter(), Counter(), 0
        for snapshot in snapshots:
            for method in snapshot["methods"].values():
                refusals.update(method["refusals"])
                hedges.update(method.get("hedges"))
                idle += method["idle_timeouts"]
        return {
            "slots": sum(slots["in_use"] for slots in compartments),
            "waiting": sum(slots["waiting"] for slots in compartments),
            "spans": len(self._open_spans),
            "refusals": refusals,
            "hedges": hedges.total(),
            "idle_timeouts": idle,
            "faults": dict(self._faults),
        }

    def size(self):
        self._reader.get_metrics_data()
        gc.collect()
        places = Counter(_place(task.get_coro()) for task in asyncio.all_tasks())
        calls = [thing for thing in gc.get_objects() if issubclass(type(thing), ClientCall | ServerCall)]
        return {
            "unfinished": [
                _describe(each) for each in calls if type(each) is ClientCall and not each.finished
            ][:3],
            "threads": threading.active_count(),
            "tasks": places.total() - places[_AWAITS_STATUS],
            "status_tasks": places[_AWAITS_STATUS],
            "task_places": places,
            "calls": len(calls),
            "blocks": sys.getallocatedblocks(),
            "rss_mb": round(psutil.Process().memory_info().rss / 1e6),
        }
