"""Starts the launcher in a process, where it polls the policy files and keeps its listeners open."""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import os
import threading
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from .. import _checks as checks
from .. import _threads
from .._config import source
from .._guards import _GUARDS
from .._log import LOGGER, harmless, sparingly
from .._private import classes, executors
from .._telemetry.providers import Telemetry
from ..status import _service
from . import _executors, _notices, _patches, _registry
from ._drain import Drainer
from ._listener import Listener
from ._metrics import Endpoint
from ._prepare import prepare
from ._settings import Settings

_POLL_EVERY = 0.5


class _Process:
    """Polling starts with the first server or call, so a parent that only forks workers runs no thread."""

    current: _Process | None = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._registry = _registry.Registry(settings, self._in_use)
        self._listener = None if settings.status is None else Listener(settings)
        self._reset()
        if self._listener is not None:
            _service.count_calls()
        self._metrics = None if settings.metrics is None else self._endpoint()
        self._drainer = (
            None if settings.drain is None else Drainer(settings.drain[0], settings.drain[1], self._save)
        )
        self._record_metrics()
        _patches.guard_servers(self._registry, self._on_server, self._drainer)
        _patches.guard_channels(settings, self._registry)
        _executors.apply(deadlines=settings.executor_deadlines)
        _notices.watch_subprocesses()
        atexit.register(self._end)
        executors.before_atexit(self._save)  # multiprocessing's workers run these, and no atexit function
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork, after_in_parent=self._in_parent, after_in_child=self._in_child
            )

    def _endpoint(self) -> Endpoint | None:
        """The command's Python may lack the extra, and is guarded all the same."""
        try:
            return Endpoint(self.settings, self._no_fork)
        except (checks.PolicyError, ImportError) as error:
            _notices.once(f"there are NO metrics: {error}")
            return None

    def _no_fork(self) -> contextlib.AbstractContextManager[Any]:
        return self._busy or contextlib.nullcontext()

    def _record_metrics(self) -> None:
        if self._metrics is not None:
            Telemetry.scraped = self._metrics.provider
            for guard in list(_GUARDS):
                guard._plans.states.telemetry.look_at = -math.inf

    def _on_server(self) -> None:
        """A server that has had no call must count as empty, or an autoscaler would leave it out."""
        self._in_use()
        if self._metrics is not None:
            for guard in list(_GUARDS):
                if (telemetry := guard._plans.states.telemetry).side == "server":
                    telemetry.look(-math.inf)

    def _reset(self) -> None:
        self._started = threading.Lock()  # never waited for
        # Held during a poll or a fork. It is made when polling starts, since gevent may patch until then.
        self._busy: threading.RLock | None = None
        self._forking = threading.local()

    def _in_use(self) -> None:
        if self._started.acquire(blocking=False):
            self._busy = threading.RLock()
            self._start_poll()

    def _start_poll(self) -> None:
        _threads.BACKGROUND.run(self._poll)

    def _poll(self) -> None:
        assert self._busy is not None
        with self._busy:
            self._listen()
            harmless(self._registry.follow_file)()
            if self._metrics is not None:
                harmless(self._metrics.save_if_due)()
        _threads.later(_POLL_EVERY, self._start_poll)

    @harmless
    def _listen(self) -> None:
        if self._listener is not None:
            try:
                self._listener.open()
            except OSError as error:
                sparingly("status", logging.ERROR, "Process %d has no status: %s", os.getpid(), error)
        if self._metrics is not None:
            try:
                self._metrics.open()
            except OSError as error:
                _notices.once(f"there are NO metrics at {self.settings.metrics} until this passes: {error}")

    def _before_fork(self) -> None:
        if (busy := self._busy) is None:
            harmless(self._registry.catch_up)()  # a short-lived worker would end before its own first poll
            return
        busy.acquire()
        self._forking.lock = busy
        if self._listener is not None:
            self._listener.close()  # gRPC cannot fork while a server runs. The next poll opens it again

    def _in_parent(self) -> None:
        if (busy := vars(self._forking).pop("lock", None)) is not None:
            busy.release()

    def _in_child(self) -> None:
        self._reset()
        self._registry.after_fork()
        for part in (self._listener, self._metrics, self._drainer):
            if part is not None:
                part.after_fork()
        self._record_metrics()

    @harmless
    def _save(self) -> None:
        if self._metrics is not None and self._busy is not None:
            with contextlib.suppress(OSError):  # the poll has said so
                self._metrics.save()

    def _end(self) -> None:
        self._save()
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.end()


def install(
    policies: source.Paths,
    *,
    observe: bool = False,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    status: str | None = None,
    status_cert: str | os.PathLike[str] | None = None,
    status_key: str | os.PathLike[str] | None = None,
    status_ca: str | os.PathLike[str] | None = None,
    metrics: str | None = None,
    drain: bool = False,
    drain_notice: checks.Duration | None = None,
    drain_grace: checks.Duration | None = None,
    replicas: Iterable[str] = (),
    connections: int = 1,
    executor_deadlines: bool = False,
) -> None:
    """Guards every grpcio server and channel that is made from now on, here and in child processes.

    The arguments are the options of `grpc-guards run`. Call it before importing any SDK, which may take its
    own copy of grpc's functions. In a process that has been launched already, that launch stays.
    """
    settings, warnings = prepare(SimpleNamespace(**locals()))
    if _Process.current is None:
        for warning in warnings:
            LOGGER.warning("%s", warning)
        _notices.report_earlier([*filter(None, classes.servers()), *classes.channels()])
        _Process.current = _Process(settings := settings.begun())
        os.environ.update(settings.environment(os.environ))
    elif _Process.current.settings != settings:
        files = ", ".join(_Process.current.settings.policies)
        LOGGER.warning("install() does nothing, as this process has %s", files)


def install_from_environment() -> None:
    if _Process.current is None:
        _Process.current = _Process(Settings.inherited())
