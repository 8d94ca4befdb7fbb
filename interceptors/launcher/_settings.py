"""The launcher's options. An environment variable carries them to every process of the program."""

from __future__ import annotations

import dataclasses
import fnmatch
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .. import _checks as checks

VARIABLE = "GRPC_GUARDS_LAUNCH"  # _boot/sitecustomize.py names it too
_BOOT = str(Path(__file__).absolute().with_name("_boot"))
_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", re.ASCII)
_SCHEME = re.compile(r"^([a-z][a-z0-9+.-]*://[^/]*/|(dns|ipv4|ipv6):)")
_NOT_A_TARGET = re.compile(r"""^(?!unix|ipv[46]:).*[\s,;'"]|^https?://""", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Settings:
    policies: str
    observe: bool
    include: list[str]
    exclude: list[str]
    status: str | None
    status_cert: str | None
    status_key: str | None
    status_ca: str | None
    launch: str = dataclasses.field(default_factory=lambda: os.urandom(8).hex(), compare=False)
    """The same in all the processes of one launch."""
    started_with: dict[str, Any] | None = dataclasses.field(default=None, compare=False)
    """The parsed file, for a worker that starts while the file has a mistake."""

    def covers(self, target: str) -> bool:
        """A pattern may leave out the target's scheme, and its port."""
        address = _SCHEME.sub("", target := target.lower())
        forms = target, address, re.sub(r":[0-9]+$", "", address)

        def matches(patterns: list[str]) -> bool:
            lowered = [pattern.lower().replace("[", "[[]") for pattern in patterns]  # brackets are IPv6's
            return any(fnmatch.fnmatchcase(form, pattern) for pattern in lowered for form in forms)

        return (not self.include or matches(self.include)) and not matches(self.exclude)

    def environment(self, before: Mapping[str, str]) -> dict[str, str]:
        """The variables to set."""
        folders = before["PYTHONPATH"].split(os.pathsep) if before.get("PYTHONPATH") else []
        path = os.pathsep.join([_BOOT, *(folder for folder in folders if folder != _BOOT)])
        return {VARIABLE: json.dumps(dataclasses.asdict(self)), "PYTHONPATH": path}

    @classmethod
    def inherited(cls) -> Settings:
        return cls(**json.loads(os.environ[VARIABLE]))


def patterns(setting: str, given: Iterable[str]) -> list[str]:
    listed = None if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if listed is None or not all(isinstance(pattern, str) and pattern.strip() for pattern in listed):
        raise checks.wrong(setting, given, 'a list of patterns such as ["*.internal"]')
    listed = [pattern.strip() for pattern in listed]
    for pattern in listed:  # these would match nothing, and leave a vendor's channel guarded unnoticed
        if _NOT_A_TARGET.search(pattern):
            allowed = "one gRPC target with no quotes or https://, such as *.internal. Give others separately"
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
