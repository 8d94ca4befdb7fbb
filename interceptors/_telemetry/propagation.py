"""Reads the trace context from a call's metadata, and writes it there, with the global propagator."""

from __future__ import annotations

import functools
import logging
import re
from typing import Any

from opentelemetry import context as otel
from opentelemetry import propagate, trace

from .._log import fault, harmless, sparingly
from .._wire import Pairs

_LISTS = ("tracestate", "baggage")  # W3C lets a sender split these over several entries

# gRPC fails a call whose metadata has other characters, or passes 8 KB in all.
_SENDABLE_KEY = re.compile(r"[a-z0-9_.-]+(?<!-bin)")
_LONGEST_VALUE = 4096


@harmless
def remote_context(metadata: Pairs) -> otel.Context | None:
    """The caller's trace context, unless an outer interceptor has already begun a span for this call.

    Any other current span is one that an aio server inherited from the code that started it.
    """
    carrier: dict[str, str] = {}
    for key, value in metadata:
        if isinstance(value, str):
            carrier[key] = f"{carrier[key]},{value}" if key in carrier and key in _LISTS else value
    remote = propagate.extract(carrier)
    if not otel.get_current():
        return remote
    theirs = trace.get_current_span(remote).get_span_context()
    outer = trace.get_current_span()
    if theirs.is_valid:
        begun = outer.get_span_context().trace_id == theirs.trace_id
    else:
        begun = getattr(outer, "kind", None) is trace.SpanKind.SERVER and outer.is_recording()
    return None if begun else remote


@functools.lru_cache(maxsize=64)
def _metadata_key(header: str) -> str | None:
    return key if _SENDABLE_KEY.fullmatch(key := header.lower()) else None


def with_trace_headers(metadata: Any, context: otel.Context | None) -> Any:
    """The metadata, with the trace context in place of any entries of the same names."""
    injected: dict[str, str] = {}
    headers = {}
    try:
        propagate.inject(injected, context)
        for header, value in injected.items():
            key = _metadata_key(header)
            if key and value.isascii() and value.isprintable() and len(value) <= _LONGEST_VALUE:
                headers[key] = value
            else:
                message = "The trace header %r was not sent: it must be printable ASCII of at most 4096 bytes"
                sparingly("trace header", logging.WARNING, message, header.lower())
    except Exception:
        fault("Sending the trace context")
        return metadata
    if metadata:
        return (*[pair for pair in metadata if pair[0] not in headers], *headers.items())
    return tuple(headers.items())
