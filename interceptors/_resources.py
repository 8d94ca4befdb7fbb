"""CPU and memory use as shares of what this container may use, or of the machine where nothing limits it."""

from __future__ import annotations

import os
import time
from pathlib import Path


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []


def _field(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0


class Resources:
    """Reads files, so it must stay off the serving thread and the event loop."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cgroups = root / "sys/fs/cgroup"
        self._last_cpu: tuple[float, float] | None = None

    def cpu(self, now: float) -> float:
        """The share used since the last reading."""
        used, cores = self._cpu_seconds_and_cores()
        last, self._last_cpu = self._last_cpu, (now, used)
        return 0.0 if last is None or now <= last[0] else (used - last[1]) / (now - last[0]) / cores

    def memory(self) -> float:
        """The working set: without the file cache that the kernel would drop before it kills anything."""
        page = os.sysconf("SC_PAGE_SIZE")
        machine = page * os.sysconf("SC_PHYS_PAGES")
        layouts = [
            (folder, "memory.max", "memory.current", "inactive_file") for folder in self._unified_groups()
        ]
        layouts.append(
            (
                self._cgroups / "memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_inactive_file",
            )
        )
        for folder, limit_file, usage_file, cache in layouts:
            limit = _words(folder / limit_file)
            if limit and limit[0].isdigit() and int(limit[0]) < machine:
                used = int(_words(folder / usage_file)[0]) - _field(folder / "memory.stat", cache)
                return used / int(limit[0])
        return int((self._root / "proc/self/statm").read_text().split()[1]) * page / machine

    def _cpu_seconds_and_cores(self) -> tuple[float, float]:
        for folder in self._unified_groups():
            quota = _words(folder / "cpu.max")
            if quota and quota[0].isdigit():
                return _field(folder / "cpu.stat", "usage_usec") / 1e6, int(quota[0]) / int(quota[1])
        quota = _words(self._cgroups / "cpu/cpu.cfs_quota_us")
        if quota and quota[0].isdigit():
            period = int(_words(self._cgroups / "cpu/cpu.cfs_period_us")[0])
            return int(_words(self._cgroups / "cpuacct/cpuacct.usage")[0]) / 1e9, int(quota[0]) / period
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return time.process_time(), cores or 1

    def _unified_groups(self) -> list[Path]:
        """This process's cgroup v2 folder, then its parents: the limit may be set on any of them."""
        own = next((word[4:] for word in _words(self._root / "proc/self/cgroup") if word[:4] == "0::/"), "")
        return [self._cgroups / path for path in (Path(own), *Path(own).parents)]
