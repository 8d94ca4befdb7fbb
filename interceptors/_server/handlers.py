"""Takes a method handler apart and puts it together again around another function."""

from __future__ import annotations

from typing import Any, NamedTuple

import grpc

_new = tuple.__new__


class _Fields(NamedTuple):
    request_streaming: bool
    response_streaming: bool
    request_deserializer: Any
    response_serializer: Any
    unary_unary: Any
    unary_stream: Any
    stream_unary: Any
    stream_stream: Any


class _Handler(_Fields, grpc.RpcMethodHandler):  # type: ignore[type-arg]
    """Like grpcio's own, whose factories are several times slower."""

    __slots__ = ()


def behavior_of(handler: Any) -> Any:
    if handler.request_streaming:
        return handler.stream_stream if handler.response_streaming else handler.stream_unary
    return handler.unary_stream if handler.response_streaming else handler.unary_unary


def with_behavior(handler: Any, behavior: Any) -> Any:
    parse, serialize = handler.request_deserializer, handler.response_serializer
    if not (handler.request_streaming or handler.response_streaming):
        return _new(_Handler, (False, False, parse, serialize, behavior, None, None, None))
    requests, responses = bool(handler.request_streaming), bool(handler.response_streaming)
    fields = [requests, responses, parse, serialize, None, None, None, None]
    fields[4 + 2 * requests + responses] = behavior
    return _new(_Handler, fields)
