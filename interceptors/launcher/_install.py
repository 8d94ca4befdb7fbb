"""Starts the launcher in a process, and runs its chores: following the file, and the status listener."""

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
from . import _fleet, _patches
from ._listener import Listener
from ._settings import Settings, absolute, patterns

_LOOK_EVERY = 0.5


class _Process:
    """Chores start with the process's first server or call, so a parent that only forks workers has none."""

    current: _Process | None = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._fleet = _fleet.Fleet(settings, self._in_use)
        self._listener = None if settings.status is None else Listener(settings)
        self._reset()
        if self._listener is not None:
            _service.count_calls()
        _patches.apply(settings, self._fleet, self._in_use)
        atexit.register(self._end)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._pause, after_in_parent=self._go_on, after_in_child=self._forked)

    def _reset(self) -> None:
        self._started = threading.Lock()  # never waited for
        self._busy: threading.RLock | None = (
            None  # made with the first chore, since gevent may patch until then
        )
        self._paused = threading.local()

    def _in_use(self) -> None:
        if self._started.acquire(blocking=False):
            self._busy = threading.RLock()
            self._soon()

    def _soon(self) -> None:
        _threads.BACKGROUND.run(self._chores)

    def _chores(self) -> None:
        assert self._busy is not None
        with self._busy:
            self._listen()
            harmless(self._fleet.follow_file)()
        _threads.later(_LOOK_EVERY, self._soon)

    @harmless
    def _listen(self) -> None:
        if self._listener is not None:
            try:
                self._listener.open()
            except OSError as error:
                sparingly("status", logging.ERROR, "Process %d has no status: %s", os.getpid(), error)

    def _pause(self) -> None:
        """gRPC cannot prepare for a fork while a server runs. The next chore opens the listener again."""
        if (busy := self._busy) is not None:
            busy.acquire()
            self._paused.lock = busy
            if self._listener is not None:
                self._listener.close()

    def _go_on(self) -> None:
        if (busy := vars(self._paused).pop("lock", None)) is not None:
            busy.release()

    def _forked(self) -> None:
        self._reset()
        self._fleet.after_fork()
        if self._listener is not None:
            self._listener.after_fork()

    def _end(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()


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

    The arguments are the options of `python -m interceptors run`. Call it before importing any SDK, which may
    take its own copy of grpc's functions. In a process that has been launched already, that launch stays.
    """
    settings, doubts = prepare(
        policies, observe, include, exclude, status, status_cert, status_key, status_ca
    )
    if _Process.current is None:
        for doubt in doubts:
            LOGGER.warning("%s", doubt)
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
    _fleet.try_out(loaded)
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
    return dataclasses.replace(settings, started_with=_fleet.to_carry(settings.policies)), _fleet.doubts(
        loaded
    )
