"""What the parent process tells A, B and C, and what they tell it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from interceptors import ClientPolicy, ServerPolicy

WORKERS = 4  # at C: its threads, and its database connections
WORK = 0.08  # seconds for which Inventory holds a connection
CAPACITY = WORKERS / WORK  # calls a second
DEADLINE = 0.5
TOKENS, TOKEN_TIME = 30, 0.1  # of an answer from Assistant, and seconds for each
NOTICE = 0.5  # seconds for which a service that got SIGTERM serves on
TOPIC = "demo-chain-payments"

# A proxy named in the environment is not for loopback.
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0)]
# The demo's restarts are over sooner than gRPC's usual second between attempts to connect.
RECONNECT_OPTIONS = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 200)]


class DemoError(Exception):
    """A failure that the user can mend, shown without a traceback."""


@dataclass(frozen=True)
class Plain:
    """A hop with no guards: a fixed timeout for each attempt, and perhaps a retry loop."""

    timeout: float = DEADLINE
    attempts: int = 1


@dataclass(frozen=True)
class Guarded:
    """A hop's policies. With none, its guards have their defaults."""

    inbound: dict[str, ServerPolicy] = field(default_factory=dict)
    outbound: dict[str, ClientPolicy] = field(default_factory=dict)
    deduplicate: tuple[str, ...] = ()


Hop = Plain | Guarded


@dataclass(frozen=True)
class Direct:
    """C sends each event in a call to the receiver at this address."""

    receiver: str = ""
    attempts: int = 3


@dataclass(frozen=True)
class Relayed:
    """C puts each event in an outbox. The key tells this run's records from older ones on the broker."""

    kafka: str = ""
    key: str = ""


@dataclass(frozen=True)
class Plan:
    """How to build the chain."""

    client: Hop
    a: Hop
    b: Hop
    c: Hop
    port: int = 0  # of A
    events: Direct | Relayed | None = None
    replicas: int = 1  # of C
    threads: int = WORKERS  # at C
    checks: int = 1  # calls that B makes to Inventory for each request, in a row
    live_status: bool = False


class Place(NamedTuple):
    """Where one process stands in the chain."""

    backends: tuple[str, ...] = ()  # the addresses that it calls
    port: int = 0
    replica: int = 0


class Entry(NamedTuple):
    """Something that a service did for a request."""

    kind: str
    id: int
    at: float  # Unix time
    seconds: float = 0.0
