"""What the target of `guard.channel` may be, and how its addresses are found."""

from __future__ import annotations

import inspect
import ipaddress
import os
import re
import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import quote, unquote

import grpc

from ... import _checks as checks

Given: TypeAlias = str | Iterable[str] | Callable[[], Iterable[str]]
Options: TypeAlias = Sequence[tuple[str, Any]]

NOWHERE = "dns:///unconnected.invalid"
"""The target of a channel that is never asked to connect."""
OWN_CONNECTION = (("grpc.use_local_subchannel_pool", 1),)
"""Or channels to one address would share a connection."""

_HOST_PORT = re.compile(
    r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w-]+(?:\.[\w-]+)*\.?))(?::(?P<port>[0-9]{1,5}|https?))?"
)
_PORTS = {None: "443", "https": "443", "http": "80"}
_SCHEME = re.compile(r"^(dns|ipv[46]|unix(-abstract)?|vsock|xds):", re.IGNORECASE)
_SOCKETS = ("unix:", "unix-abstract:", "vsock:")
_OTHER_RESOLVERS = re.compile(r"(xds|google-c2p(-experimental)?):(?![0-9]+$).|dns://[^/]+/.")
_NAMES_THE_SERVER = ("grpc.default_authority", "grpc.ssl_target_name_override")
# gRPC's reconnect backoff grows to two minutes, and it looks up a name once in 30 s. A replica that is back,
# perhaps at another address, would get no calls meanwhile.
_RECONNECTING = {
    "grpc.initial_reconnect_backoff_ms": 250,
    "grpc.max_reconnect_backoff_ms": 3000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
}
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
        if (
            self.authority is not None
            and "grpc.enable_http_proxy" not in names
            and _is_exempt(self.authority)
        ):
            options.append(("grpc.enable_http_proxy", 0))
        return options


def _is_exempt(name: str) -> bool:
    """Whether gRPC would use no HTTP proxy for this name. It sees only the addresses, so it cannot tell."""
    host, _ = _split(name) or ("", 0)
    listed = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
    domains = (each.strip().lstrip(".").lower() for each in listed.split(","))
    return any(domain and f".{host.lower()}".endswith(f".{domain}") for domain in domains)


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


def parse(given: Given, connections: int = 1) -> Target | None:
    """None for a target that only gRPC can resolve."""
    if isinstance(given, str):
        text = _SCHEME.sub(lambda scheme: scheme[0].lower(), given)
        if (target := _parse_text(text)) is not None or connections == 1:
            return target
        if not text.startswith((*_SOCKETS, "dns:")):
            raise checks.wrong("connections", connections, "1 for a target whose resolver also balances")
        return _fixed([text])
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
        return _fixed(_addresses("target", [_decoded(each) for each in given[5:].lstrip("/").split(",")]))
    name = _decoded(given if _split(given) else re.sub(r"^dns:(///|/)?", "", given))
    if (parts := _split(name)) is None:
        raise checks.wrong("target", given, _ALLOWED)
    if _ip_version(parts[0]):
        return _fixed([name])
    return Target(name, partial(_look_up, *parts), authority=name)


def _decoded(address: str) -> str:
    """A target is a URI. But an IPv6 zone, which follows a percent sign, is seldom escaped."""
    return decoded if _split(decoded := unquote(address)) else address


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
    found = _HOST_PORT.fullmatch(f"[{address}]" if _ip_version(address) == 6 else address)
    if found is None or (found["v6"] and _ip_version(found["v6"]) != 6):
        return None
    port = int(_PORTS.get(found["port"], found["port"]))
    return (found["v6"] or found["host"], port) if 0 < port < 65536 else None


def _ip_version(host: str) -> int | None:
    try:
        return ipaddress.ip_address(host).version
    except ValueError:
        return None


def _look_up(host: str, port: int) -> list[str]:
    try:
        found = [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    except socket.gaierror:
        if not host.lower().removesuffix(".").endswith(".localhost"):
            raise
        return _look_up("localhost", port)  # by RFC 6761, which gRPC follows and some systems do not
    return list(dict.fromkeys(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in found))


def dialled(address: str) -> str:
    """An address as a target for gRPC. An IP address needs no resolver."""
    parts = _split(address)
    if parts is None:
        return address
    host, port = parts
    version = _ip_version(host)
    if version is None:
        return f"dns:///{address}"
    return f"ipv4:{host}:{port}" if version == 4 else f"ipv6:[{quote(host, ':')}]:{port}"
