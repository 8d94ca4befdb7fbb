"""How the processes of one launch find each other, whether they were forked or spawned.

Each binds names in Linux's abstract socket namespace, and the kernel lists them. So no folder has to be
writable or cleaned up, workers may run as another user, and a name goes when its process does. Like a
loopback port, a name is open to every process in the same network namespace.
"""

from __future__ import annotations

import os
import re
import socket
import sys

MOST_WORKERS = 256
SUPPORTED = sys.platform == "linux"


class Workers:
    def __init__(self, launch: str) -> None:
        self._prefix = f"grpc-guards/{launch}/"

    def claim(self, name: str) -> socket.socket:
        """The name is this process's until the socket is closed. Raises OSError if it is taken."""
        held = socket.socket(socket.AF_UNIX)
        try:
            held.bind(self.address(name))
        except OSError:
            held.close()
            raise
        return held

    def address(self, name: str) -> str:
        return f"\0{self._prefix}{name}"

    def names(self, pattern: str) -> list[str]:
        """Those now claimed that match a regular expression. A frozen process counts too."""
        with open("/proc/net/unix", "rb") as listing:
            found = re.findall(f"@{self._prefix}({pattern})$".encode(), listing.read(), re.MULTILINE)
        return sorted({name.decode() for name in found})

    def announce_status(self, port: int) -> socket.socket:
        return self.claim(f"status/{os.getpid()}/{port}")

    def status_ports(self) -> list[dict[str, int]]:
        """The `pid` and the `port` of each status listener of the launch, this process's too."""
        pairs = (name.split("/")[1:] for name in self.names("status/[0-9]{1,10}/[0-9]{1,5}"))
        return [{"pid": int(pid), "port": int(port)} for pid, port in pairs]
