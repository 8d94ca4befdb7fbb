"""CPU and memory use as shares of what this container may use, or of the machine where nothing limits it.

A limit on this process's cgroup or on any of its parents applies, and covers everything below that group.
So each limit is compared with its own group's use, and the one nearest to being reached counts.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []


def _field(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0


def _number(path: Path) -> int | None:
    """A file's first word. None if the file is missing, or says "max" or -1 for no limit."""
    words = _words(path)
    return int(words[0]) if words and words[0].isdigit() else None


class Resources:
    """Reads files, so it must stay off the serving thread and the event loop."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cgroups = root / "sys/fs/cgroup"
        self._last_cpu_at = 0.0
        self._last_cpu_seconds: dict[Path | None, float] = {}

    def cpu(self, now: float) -> float:
        """The share used since the last reading."""
        limits = list(self._cpu_limits())
        elapsed, last = now - self._last_cpu_at, self._last_cpu_seconds
        self._last_cpu_at, self._last_cpu_seconds = now, {group: used for group, used, _ in limits}
        if elapsed <= 0:
            return 0.0
        shares = ((used - last[group]) / elapsed / cores for group, used, cores in limits if group in last)
        return max(shares, default=0.0)

    def memory(self) -> float:
        """The working set: without the file cache that the kernel would drop before it kills anything."""
        page = os.sysconf("SC_PAGE_SIZE")
        machine = page * os.sysconf("SC_PHYS_PAGES")
        if shares := [used / limit for used, limit in self._memory_limits() if limit < machine]:
            return max(shares)
        return int((self._root / "proc/self/statm").read_text().split()[1]) * page / machine

    def _memory_limits(self) -> Iterator[tuple[int, int]]:
        """Bytes used and bytes allowed, for each group with a limit."""
        for group in self._groups(""):
            folder = self._cgroups / group
            if limit := _number(folder / "memory.max"):
                used = _number(folder / "memory.current") or 0
                yield used - _field(folder / "memory.stat", "inactive_file"), limit
        for group in self._groups("memory"):
            folder = self._cgroups / "memory" / group
            if limit := _number(folder / "memory.limit_in_bytes"):
                # A container seldom sees its parents' folders, but v1 reports the lowest of their limits.
                limit = _field(folder / "memory.stat", "hierarchical_memory_limit") or limit
                used = _number(folder / "memory.usage_in_bytes") or 0
                yield used - _field(folder / "memory.stat", "total_inactive_file"), limit

    def _cpu_limits(self) -> Iterator[tuple[Path | None, float, float]]:
        """The folder, CPU seconds used and cores allowed: for this process, then each group with a quota."""
        machine, own = os.cpu_count() or 1, time.process_time()
        yield None, own, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
        for group in self._groups(""):
            folder = self._cgroups / group
            words = _words(folder / "cpu.max")
            if words and words[0].isdigit():
                cores = int(words[0]) / int(words[1])
                yield folder, _field(folder / "cpu.stat", "usage_usec") / 1e6, min(cores, machine)
        for group in self._groups("cpu"):
            folder = self._cgroups / "cpu" / group
            if quota := _number(folder / "cpu.cfs_quota_us"):
                cores = quota / int(_words(folder / "cpu.cfs_period_us")[0])
                # Accounting is a controller of its own in v1, and need not have this group.
                nanos = _number(self._cgroups / "cpuacct" / group / "cpuacct.usage")
                yield folder, own if nanos is None else nanos / 1e9, min(cores, machine)

    def _groups(self, controller: str) -> list[Path]:
        """This process's group under a v1 controller, or under "" for v2, and then its parents.

        The last is the root of the mount, which in a container is usually the container's own group.
        """
        listing, own = self._root / "proc/self/cgroup", Path()
        for line in os.fsdecode(listing.read_bytes()).splitlines() if listing.exists() else ():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
        return [own, *own.parents]
