"""The time that an outgoing HTTP request may take, and the hosts that are sent its deadline."""

from __future__ import annotations

import re
from collections.abc import Iterable
from time import monotonic
from typing import Any

from .. import _checks as checks
from .. import _headers, _wire, deadline
from .._scope import current
from . import clocks

_HOST = re.compile(r"(\*\.)?([\w-]+(?:\.[\w-]+)*|\[[0-9a-fA-F:.]+\])\.?(?::([0-9]{1,5}))?")
_SHORTEST = 0.001  # a timeout of 0 would make the socket non-blocking
_TIMER_SLACK = 0.002


class Rules:
    def __init__(self, owner: str, hosts: Iterable[str], margin: checks.Duration) -> None:
        if isinstance(hosts, str | bytes) or not isinstance(hosts, Iterable):
            raise checks.wrong(f"{owner}.hosts", hosts, 'a list such as ["stock.internal"]')
        self._hosts = [_parse_host(f"each of {owner}.hosts", host) for host in hosts]
        self._margin = checks.seconds(f"{owner}.margin", margin, zero=True)

    def named(self, scheme: str, host: str, port: int | None) -> Peer | None:
        """None for a host that is not to be sent the headers."""
        host, port = host.lower().strip("[]").removesuffix("."), port or (443 if scheme == "https" else 80)
        for below, name, only in self._hosts:
            if (host.endswith(f".{name}") if below else host == name) and only in (None, port):
                return Peer(clocks.of(host, port))
        return None

    def ends_at(self, exceeded: type[deadline.Exceeded]) -> float | None:
        """When a request that starts now must end. Raises `exceeded` if it is too late to start one."""
        if (at := current().at) is None:
            return None
        if (late := monotonic() - (at - self._margin)) >= 0:
            raise exceeded(f"not sent, as the deadline passed {late * 1000:.0f} ms ago")
        return at - self._margin


def _parse_host(setting: str, host: object) -> tuple[bool, str, int | None]:
    if not isinstance(host, str) or not (match := _HOST.fullmatch(host.strip())):
        raise checks.wrong(setting, host, '"host", "host:port" or "*.domain"')
    return bool(match[1]), match[2].strip("[]").lower(), int(match[3]) if match[3] else None


class Peer:
    """One request's dealings with a named host."""

    def __init__(self, known: clocks.Clocks) -> None:
        self._clocks, self._sent = known, monotonic()
        self._deadline: str | None = None

    def write(self, headers: Any, at: float | None) -> None:
        """Writes the priority, and the deadline if there is one."""
        if at is None:
            deadline.inject(headers)
            return
        self._sent = monotonic()
        with deadline.after(min(max(0.0, at - self._sent), checks.LONGEST)):
            deadline.inject(headers)
        self._deadline = stated = headers[_wire.DEADLINE]
        headers[_headers.SERVER_DEADLINE] = self._clocks.translate(stated, at)

    def read(self, headers: Any) -> None:
        self._clocks.compare(self._deadline, self._sent, headers.get(_headers.SERVER_CLOCK))


def capped(own: float | None, at: float) -> float:
    """The timeout of a phase that begins now."""
    left = max(_SHORTEST, at - monotonic())
    return left if own is None else min(own, left)


def is_due(at: float) -> bool:
    """Whether the deadline has come, allowing for a socket's timeout that fires a little early."""
    return monotonic() >= at - _TIMER_SLACK
