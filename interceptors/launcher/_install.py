"""Starts the launcher in a process, where it polls the policy file and keeps the status listener open."""

from __future__ import annotations

import atexit
import dataclasses
import logging
import os
import threading
from collections.abc import Iterable

from .. import _checks as checks
from .. import _threads
from .._config import document
from .._log import LOGGER, harmless, sparingly
from ..status import _service
from . import _patches, _registry
from ._listener import Listener
from ._settings import Settings, absolute, patterns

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
        _patches.apply(settings, self._registry, self._in_use)
        atexit.register(self._end)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork, after_in_parent=self._in_parent, after_in_child=self._in_child
            )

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
        _threads.later(_POLL_EVERY, self._start_poll)

    @harmless
    def _listen(self) -> None:
        if self._listener is not None:
            try:
                self._listener.open()
            except OSError as error:
                sparingly("status", logging.ERROR, "Process %d has no status: %s", os.getpid(), error)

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
        if self._listener is not None:
            self._listener.after_fork()

    def _end(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.end()


def install(
    policies: str | os.PathLike[str],
    *,
    observe: bool = False,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    status: str | None = None,
    status_cert: str | os.PathLike[str] | None = None,
    status_key: str | os.PathLike[str] | None = None,
    status_ca: str | os.PathLike[str] | None = None,
) -> None:
    """Guards every grpcio server and channel that is made from now on, here and in child processes.

    The arguments are the options of `grpc-guards run`. Call it before importing any SDK, which may
    take its own copy of grpc's functions. In a process that has been launched already, that launch stays.
    """
    settings, warnings = prepare(
        policies, observe, include, exclude, status, status_cert, status_key, status_ca
    )
    if _Process.current is None:
        for warning in warnings:
            LOGGER.warning("%s", warning)
        _Process.current = _Process(settings)
        os.environ.update(settings.environment(os.environ))
    elif _Process.current.settings != settings:
        LOGGER.warning("install() does nothing, as this process has %s", _Process.current.settings.policies)


def install_from_environment() -> None:
    if _Process.current is None:
        _Process.current = _Process(Settings.inherited())


def prepare(
    policies: str | os.PathLike[str],
    observe: bool,
    include: Iterable[str],
    exclude: Iterable[str],
    status: str | None,
    *tls: str | os.PathLike[str] | None,
) -> tuple[Settings, list[str]]:
    """Checks all that a launch is given. Returns it, and the warnings about its file."""
    loaded = document.from_toml(policies)
    if not os.path.isfile(policies) and os.fspath(policies) != os.devnull:
        allowed = "a regular file and not a pipe, since each process reads it again"
        raise checks.wrong("policies", os.fspath(policies), allowed)
    _registry.check_requirements(loaded)
    certificate, key, roots = (None if path is None else absolute("a status TLS file", path) for path in tls)
    settings = Settings(
        absolute("policies", policies),
        checks.flag("observe", observe),
        patterns("include", include),
        patterns("exclude", exclude),
        status,
        certificate,
        key,
        roots,
    )
    if status is not None:
        Listener(settings)
    elif any(tls):
        raise checks.PolicyError("--status-cert, --status-key and --status-ca need a --status address")
    settings = dataclasses.replace(settings, started_with=_registry.for_environment(settings.policies))
    return settings, _registry.warnings_about(loaded)
