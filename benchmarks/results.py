"""A suite's raw records, saved so that the page can be redrawn without measuring again."""

from __future__ import annotations

import importlib
import json
import os
import platform
import re
from dataclasses import dataclass, fields
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from .clients import available
from .lab import Key, Record, Rounds, by_cell
from .tables import KIT, Table

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build" / "bench"


class Missing(Exception):
    """There are no results to show."""


@dataclass
class Result:
    suite: str
    records: list[Record]
    sweeps: dict[str, dict[int, list[float]]]
    seconds: float
    machine: str

    @cached_property
    def cells(self) -> dict[Key, Rounds]:
        return by_cell(self.records)

    @cached_property
    def tables(self) -> list[Table]:
        return [*importlib.import_module(f".suites.{self.suite}", __package__).tables(self.cells)]

    def save(self) -> None:
        FOLDER.mkdir(parents=True, exist_ok=True)
        data = {field.name: getattr(self, field.name) for field in fields(self)}
        (FOLDER / f"{self.suite}.json").write_text(json.dumps(data))


def load(suite: str) -> Result:
    path = FOLDER / f"{suite}.json"
    if not path.exists():
        raise Missing(
            f"The page was not written: {path} is missing. Run: python -m benchmarks {suite} --save"
        )
    return Result(**json.loads(path.read_text()))


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    kit = (
        f"{KIT} {version(KIT)}" if available(KIT) else f"{KIT} left out (not installed; it needs Python 3.12)"
    )
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), {platform.system()}, "
        f"Python {platform.python_version()}, grpcio {version('grpcio')}, {kit}"
    )
