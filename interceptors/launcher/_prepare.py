"""Checks all that a launch is given, before the program starts."""

from __future__ import annotations

import os
from collections.abc import Iterable

from .. import _checks as checks
from .._client.replicas import targets
from .._config import document, source
from .._server.drain import GRACE, NOTICE
from . import _metrics, _registry
from ._listener import Listener
from ._settings import Settings, absolute, patterns


def prepare(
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
) -> tuple[Settings, list[str]]:
    """Takes the arguments of `install`. Returns the settings, and the warnings about the files."""
    loaded = document.from_toml(policies)
    for file in loaded.files:
        if not os.path.isfile(file) and file != os.devnull:
            allowed = "a regular file and not a pipe, since each process reads it again"
            raise checks.wrong("policies", file, allowed)
    _registry.check_requirements(loaded)
    tls = status_cert, status_key, status_ca
    certificate, key, roots = (None if path is None else absolute("a status TLS file", path) for path in tls)
    targets.check_connections(connections)
    settings = Settings(
        policies=[absolute("policies", file) for file in loaded.files],
        observe=checks.flag("observe", observe),
        include=patterns("include", include),
        exclude=patterns("exclude", exclude),
        status=status,
        status_cert=certificate,
        status_key=key,
        status_ca=roots,
        metrics=metrics,
        drain=_timetable(checks.flag("drain", drain), drain_notice, drain_grace),
        replicas=patterns("replicas", replicas),
        connections=connections,
        executor_deadlines=checks.flag("executor_deadlines", executor_deadlines),
        started_with=_registry.for_environment(loaded),
        sections={absolute("policies", file): sections for file, sections in loaded.sections.items()},
    )
    if status is not None:
        Listener(settings)
    elif any(tls):
        raise checks.PolicyError("--status-cert, --status-key and --status-ca need a --status address")
    if metrics is not None:
        _metrics.check(metrics)
    if connections != 1 and not settings.replicas:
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
