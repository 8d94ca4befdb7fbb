"""What the target of `guard.channel` may be, and how its addresses are found."""

from __future__ import annotations

import inspect
import ipaddress
import re
import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import grpc

from ... import _checks as checks

Given: TypeAlias = str | Iterable[str] | Callable[[], Iterable[str]]
Options: TypeAlias = Sequence[tuple[str, Any]]

NOWHERE = "dns:///unconnected.invalid"
"""The target of a channel that is never asked to connect."""
OWN_CONNECTION = (("grpc.use_local_subchannel_pool", 1),)
"""Or channels to one address would share a connection."""

_HOST_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w-]+(?:\.[\w-]+)*\.?))(?::(?P<port>[0-9]{1,5}))?")
_SOCKETS = ("unix:", "unix-abstract:", "vsock:")
_OTHER_RESOLVERS = re.compile(r"(xds|google-c2p(-experimental)?):(?![0-9]+$).|dns://[^/]+/.")
_NAMES_THE_SERVER = ("grpc.default_authority", "grpc.ssl_target_name_override")
# gRPC's reconnect backoff grows to two minutes, in which a replica that is back would get no calls.
_RECONNECTING = {"grpc.initial_reconnect_backoff_ms": 250, "grpc.max_reconnect_backoff_ms": 3000}
_MOST_CONNECTIONS = 256  # one for each core of a large host
_ALLOWED = '"host:port", a list of such addresses, or a function that returns such a list'


@dataclass(frozen=True)
class Target:
    name: str  # for messages
    find: Callable[[], list[str]]
    """Gives the addresses. It may block and raise, unless they are `fixed`."""
    fixed: bool = False
    authority: str | None = None  # the name that the addresses stand for

    def options(self, given: Options) -> Options:
        """For each replica's channel. TLS must check the name that the user gave, and not the address."""
        options = list(given)
        names = {name for name, _ in options}
        options += [pair for pair in _RECONNECTING.items() if pair[0] not in names]
        if self.authority is not None and names.isdisjoint(_NAMES_THE_SERVER):
            options.append(("grpc.default_authority", self.authority))
        return options


def check_credentials(given: object) -> None:
    """`grpc.insecure_channel` takes its options in this place, which invites a mistake."""
    if given is not None and not isinstance(given, grpc.ChannelCredentials):
        # Only its type is shown, since it may be a token or a key.
        allowed = "None or a grpc.ChannelCredentials, such as grpc.ssl_channel_credentials()"
        raise checks.PolicyError(f"credentials must be {allowed}, not of type {type(given).__name__}")


def check_connections(given: object) -> None:
    checks.whole("connections", given, 1, _MOST_CONNECTIONS)


def checked_options(given: Options | None) -> Options:
    options = list(given or ())
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in options):
        raise checks.wrong("options", given, "a list of (name, value) pairs")
    return options


def parse(given: Given) -> Target | None:
    """None for a target that only gRPC can resolve."""
    if isinstance(given, str):
        return _parse_text(given)
    if callable(given):
        if inspect.iscoroutinefunction(given):
            raise checks.wrong("target", given, "a plain function, as it is called on a thread of its own")
        name = f"{getattr(given, '__name__', type(given).__name__)}()"
        return Target(name, lambda: _addresses(f"what {name} returns", given()))
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise checks.wrong("target", given, _ALLOWED)
    return _fixed(_addresses("target", given))


def _parse_text(given: str) -> Target | None:
    if (given.startswith(_SOCKETS) and not _split(given)) or _OTHER_RESOLVERS.match(given):
        return None
    if given.startswith(("ipv4:", "ipv6:")):
        return _fixed(_addresses("target", given[5:].lstrip("/").split(",")))
    name = given if _split(given) else re.sub(r"^dns:(///)?", "", given)
    if (parts := _split(name)) is None:
        raise checks.wrong("target", given, _ALLOWED)
    if _ip_version(parts[0]):
        return _fixed([name])
    return Target(name, partial(_look_up, *parts), authority=name)


def _fixed(addresses: list[str]) -> Target:
    if not addresses:
        raise checks.wrong("target", addresses, "a list with at least one address")
    return Target(checks.shown(", ".join(addresses), str), lambda: addresses, fixed=True)


def _addresses(setting: str, given: object) -> list[str]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise checks.wrong(setting, given, 'a list of addresses, such as ["10.0.0.1:50051"]')
    addresses = list(given)
    for each in addresses:
        if not isinstance(each, str) or not (_split(each) or each.startswith(_SOCKETS)):
            raise checks.wrong(f"each address in {setting}", each, '"host:port" or "[IPv6 address]:port"')
    return list(dict.fromkeys(addresses))


def _split(address: str) -> tuple[str, int] | None:
    """The host and the port, which is 443 if it is left out, as in gRPC. None if it is no address."""
    found = _HOST_PORT.fullmatch(address)
    if found is None or (found["v6"] and _ip_version(found["v6"]) != 6):
        return None
    port = int(found["port"] or 443)
    return (found["v6"] or found["host"], port) if 0 < port < 65536 else None


def _ip_version(host: str) -> int | None:
    try:
        return ipaddress.ip_address(host).version
    except ValueError:
        return None


def _look_up(host: str, port: int) -> list[str]:
    found = [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    return list(dict.fromkeys(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in found))


def dialled(address: str) -> str:
    """An address as a target for gRPC. An IP address needs no resolver."""
    parts = _split(address)
    if parts is None:
        return address
    host, port = parts
    version = _ip_version(host)
    return (
        f"ipv4:{host}:{port}" if version == 4 else f"ipv6:[{host}]:{port}" if version else f"dns:///{address}"
    )
