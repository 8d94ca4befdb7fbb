"""Checks all that a launch is given, before the program starts."""

from __future__ import annotations

import os
from typing import Any

from .. import _checks as checks
from .._client.replicas import targets
from .._config import document
from .._server.drain import GRACE, NOTICE
from . import _metrics, _registry
from ._listener import Listener
from ._settings import Settings, absolute, patterns


def prepare(given: Any) -> tuple[Settings, list[str]]:
    """`given` has the arguments of `install` as attributes. Returns the settings, and the files' warnings."""
    loaded = document.from_toml(given.policies)
    for file in loaded.files:
        if not os.path.isfile(file) and file != os.devnull:
            allowed = "a regular file and not a pipe, since each process reads it again"
            raise checks.wrong("policies", file, allowed)
    _registry.check_requirements(loaded)
    tls = given.status_cert, given.status_key, given.status_ca
    certificate, key, roots = (None if path is None else absolute("a status TLS file", path) for path in tls)
    targets.check_connections(given.connections)
    settings = Settings(
        policies=[absolute("policies", file) for file in loaded.files],
        observe=checks.flag("observe", given.observe),
        include=patterns("include", given.include),
        exclude=patterns("exclude", given.exclude),
        status=given.status,
        status_cert=certificate,
        status_key=key,
        status_ca=roots,
        metrics=given.metrics,
        drain=_timetable(checks.flag("drain", given.drain), given.drain_notice, given.drain_grace),
        replicas=patterns("replicas", given.replicas),
        connections=given.connections,
        executor_deadlines=checks.flag("executor_deadlines", given.executor_deadlines),
        started_with=_registry.for_environment(loaded),
        sections={absolute("policies", file): sections for file, sections in loaded.sections.items()},
    )
    if given.status is not None:
        Listener(settings)
    elif any(tls):
        raise checks.PolicyError("--status-cert, --status-key and --status-ca need a --status address")
    if given.metrics is not None:
        _metrics.check(given.metrics)
    if given.connections != 1 and not settings.replicas:
        raise checks.PolicyError("--connections needs a --replicas pattern, which says the targets it is for")
    return settings, _registry.warnings_about(loaded)


def _timetable(drain: bool, notice: object, grace: object) -> list[float] | None:
    if not drain and (notice is not None or grace is not None):
        raise checks.PolicyError("--drain-notice and --drain-grace need --drain")
    times = [
        checks.seconds("the drain's notice", NOTICE if notice is None else notice, zero=True),
        checks.seconds("the drain's grace", GRACE if grace is None else grace, zero=True),
    ]
    return times if drain else None
