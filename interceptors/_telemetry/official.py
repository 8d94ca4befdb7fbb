"""Recognises the official gRPC instrumentation, so that a call does not get two RPC spans."""

from __future__ import annotations

import sys

import grpc
from opentelemetry import trace

_PACKAGE = "opentelemetry.instrumentation.grpc"


def made(span: trace.Span, kind: trace.SpanKind, method: str) -> bool:
    """Whether this is its span for this very call."""
    scope = getattr(getattr(span, "instrumentation_scope", None), "name", "")
    same_call = getattr(span, "kind", None) is kind and getattr(span, "name", "").lstrip("/") == method
    return same_call and scope.startswith(_PACKAGE)


def wraps(thing: object) -> bool:
    """Whether a channel or a handler function is one of its wrappers."""
    return (getattr(thing, "__module__", None) or "").startswith(_PACKAGE)


def wraps_sync_channels() -> bool:
    patched = hasattr(grpc.insecure_channel, "__wrapped__") or hasattr(grpc.secure_channel, "__wrapped__")
    return patched and _PACKAGE in sys.modules
