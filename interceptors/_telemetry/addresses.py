"""A channel's target as `server.address` and `server.port`, by the semantic conventions for gRPC."""

from __future__ import annotations

import re
from functools import lru_cache

from .metrics import Attributes

_HOST_PORT = re.compile(
    r"(?:dns:(?://[^/]*/)?|ipv[46]:/*)??(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?",
    re.IGNORECASE,
)
_SOCKET = re.compile(r"unix:(?://)?(?![0-9]+$)(?P<path>.+)")


@lru_cache(maxsize=1024)
def server_attributes(target: str) -> Attributes:
    """A target that is not one host or one socket is the address as it stands. Do not change the result."""
    if socket := _SOCKET.fullmatch(target):
        return {"server.address": socket["path"]}
    if (found := _HOST_PORT.fullmatch(target)) is None:
        return {"server.address": target}
    host = found["v6"] or found["host"]
    return {"server.address": host, **({"server.port": int(found["port"])} if found["port"] else {})}
