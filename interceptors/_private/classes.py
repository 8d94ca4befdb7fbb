"""The classes behind grpcio's functions that make servers and channels. Some programs use them directly."""

from __future__ import annotations

from typing import Any

from .grpcio import _find

_UNSEEN = "the launcher neither drains servers, nor notices a subclass that it has not guarded"


def servers() -> tuple[Any, Any]:
    """The sync and the aio class. Each takes its interceptors third, and is None if it has gone."""
    return _find("grpc._server:_Server", _UNSEEN), _find("grpc.aio._server:Server", _UNSEEN)


def channels() -> list[Any]:
    unseen = "the launcher does not notice a channel that it has not guarded"
    return [kind for each in ("grpc", "grpc.aio") if (kind := _find(f"{each}._channel:Channel", unseen))]
