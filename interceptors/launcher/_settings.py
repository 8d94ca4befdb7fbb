"""The launcher's options. An environment variable carries them to every process of the program."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .. import _checks as checks
from .._config import targets
from . import _ledger

VARIABLE = "GRPC_GUARDS_LAUNCH"  # _boot/sitecustomize.py names it too
BOOT = str(Path(__file__).absolute().with_name("_boot"))
_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Settings:
    policies: list[str]
    observe: bool
    include: list[str]
    exclude: list[str]
    status: str | None
    status_cert: str | None
    status_key: str | None
    status_ca: str | None
    metrics: str | None
    drain: list[float] | None  # the notice and the grace
    replicas: list[str]
    connections: int
    executor_deadlines: bool
    launch: str = dataclasses.field(default_factory=lambda: os.urandom(8).hex(), compare=False)
    """The same in all the processes of one launch."""
    ledger: list[int] | None = dataclasses.field(default=None, compare=False)
    """Where the workers keep their metrics' totals."""
    started_with: dict[str, Any] | None = dataclasses.field(default=None, compare=False)
    """The parsed files, for a worker that starts while one has a mistake."""
    sections: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict, compare=False)
    """What each file had at the launch, so that a new worker too can tell one that is being written."""

    def covers(self, target: str) -> bool:
        return (not self.include or _matches(self.include, target)) and not _matches(self.exclude, target)

    def spreads(self, target: str) -> bool:
        return _matches(self.replicas, target)

    def begun(self) -> Settings:
        """For the first process of a launch, which then holds what the others share."""
        return self if self.metrics is None else dataclasses.replace(self, ledger=_ledger.create())

    def environment(self, before: Mapping[str, str]) -> dict[str, str]:
        """The variables to set."""
        folders = before["PYTHONPATH"].split(os.pathsep) if before.get("PYTHONPATH") else []
        path = os.pathsep.join([BOOT, *(folder for folder in folders if folder != BOOT)])
        return {VARIABLE: json.dumps(dataclasses.asdict(self)), "PYTHONPATH": path}

    @classmethod
    def inherited(cls) -> Settings:
        return cls(**json.loads(os.environ[VARIABLE]))


def _matches(patterns: list[str], target: str) -> bool:
    return any(targets.matches(pattern, target) for pattern in patterns)


def patterns(setting: str, given: Iterable[str]) -> list[str]:
    listed = None if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if listed is None or not all(isinstance(pattern, str) and pattern.strip() for pattern in listed):
        raise checks.wrong(setting, given, 'a list of patterns such as ["*.internal"]')
    listed = [pattern.strip() for pattern in listed]
    for pattern in listed:  # these would match nothing, and leave a vendor's channel guarded unnoticed
        if not targets.is_pattern(pattern):
            allowed = f"{targets.ALLOWED}. Give others separately"
            raise checks.wrong(f"each pattern of {setting}", pattern, allowed)
    return listed


def host_and_port(setting: str, address: object, example: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if found is None or int(found[2]) > 65535:
        raise checks.wrong(setting, address, f"HOST:PORT, such as {example}")
    return found[1].lower(), int(found[2])


def absolute(setting: str, path: str | os.PathLike[str]) -> str:
    """The program may change its folder. Links stay unresolved, as a ConfigMap's update moves one."""
    if not isinstance(path, str | os.PathLike):
        raise checks.wrong(setting, path, "the path of a file")
    return str(Path(path).absolute())
