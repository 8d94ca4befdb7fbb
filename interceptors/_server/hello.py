"""Tells a caller which process its connection leads to. No handler runs, and no policy applies."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import grpc

from .. import _threads, _wire
from .intake import MARK, Intake

_WORKERS = _threads.Workers("guard-hello", most=2, if_stuck=1000, daemon=True)
_DONE: Future[None] = Future()
_DONE.set_result(None)


@cache
def _process() -> tuple[str, str]:
    return _wire.SERVER_ID, secrets.token_hex(8)


_process()  # before any thread can race for it
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.cache_clear)
    os.register_at_fork(after_in_child=_process)


def is_asked(metadata: _wire.Pairs | None) -> bool:
    """Of a health check."""
    return _wire.value_of(metadata or (), _wire.SERVER_ID) is not None


class Hello(ThreadPoolExecutor):
    """Both the handler and its pool, so that on a sync server it waits for none of the program's threads."""

    __name__ = "hello"
    taken = False

    def __init__(self, intake: Intake) -> None:
        self._intake = intake

    @property
    def experimental_thread_pool(self) -> Hello:
        return self

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.taken = True
        _WORKERS.run(lambda: fn(*args, **kwargs))
        return _DONE

    def __call__(self, request: bytes, context: Any) -> bytes:
        context.set_trailing_metadata((_process(), MARK) if self._intake.draining else (_process(),))
        return b""

    async def _on_the_loop(self, request: bytes, context: Any) -> bytes:
        return self(request, context)

    def handler(self, *, aio: bool) -> Any:
        return grpc.unary_unary_rpc_method_handler(self._on_the_loop if aio else self)
