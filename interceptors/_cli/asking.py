"""Finds the processes that some addresses stand for, and asks them all for their status at once."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import grpc
from google.protobuf.wrappers_pb2 import StringValue

from .. import _checks as checks
from .._client.replicas import targets
from ..launcher._workers import MOST_WORKERS
from ..status._service import METHOD
from .text import printable
from .totals import Data

UNREADABLE = "the answer is not a status that this version can read"
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_AT_ONCE = 256  # connections, well under the usual limit on open files


class Place(NamedTuple):
    address: str
    name: str | None = None  # that it was looked up by, and that its certificate should have


@dataclass
class Answers:
    processes: list[Data] = field(default_factory=list)  # each one's report, with its `address`
    unanswered: dict[str, str] = field(default_factory=dict)  # why, by address


def check(address: str) -> None:
    if address.lower().startswith(("http://", "https://")) or address.isdigit() or not address.strip():
        raise checks.wrong("ADDRESS", address, "HOST:PORT, such as 127.0.0.1:9000")


def _places(address: str) -> list[Place]:
    """What has no addresses that we can find is left to gRPC, which may have a resolver or a proxy for it."""
    with contextlib.suppress(checks.PolicyError, OSError, UnicodeError):
        if (parsed := targets.parse(address)) is not None and len(found := parsed.find()) > 1:
            return [Place(each, parsed.authority) for each in sorted(found)]
    return [Place(address)]


def _other_workers(place: Place, reply: Data | str) -> list[Place]:
    """An answer names only their ports, so it cannot send us, or our credentials, to another host."""
    host, _, port = place.address.rpartition(":")
    if isinstance(reply, dict) and port.isdigit() and not host.startswith(("unix", "vsock")):
        with contextlib.suppress(*MALFORMED):
            others = [each for each in reply.get("workers", [])[:MOST_WORKERS] if each["pid"] != reply["pid"]]
            return [Place(f"{host}:{int(each['port'])}", place.name) for each in others]
    return []


@dataclass(frozen=True)
class Asker:
    dial: Callable[[Place], grpc.Channel]
    timeout: float
    metadata: Sequence[tuple[str, str]]
    connections: int
    workers: bool

    def ask(self, addresses: Sequence[str]) -> Answers:
        places = list(dict.fromkeys(place for address in addresses for place in _places(address)))
        replies = list(self._replies([place for place in places for _ in range(self.connections)]))
        if self.workers:
            others = (other for place, reply in replies for other in _other_workers(place, reply))
            asked = set(places)
            replies += self._replies([place for place in dict.fromkeys(others) if place not in asked])
        # A name often has addresses of both IP versions, of which its servers listen on only one.
        heard = {(place.name, "[" in place.address) for place, reply in replies if isinstance(reply, dict)}
        answered = {place for place, reply in replies if isinstance(reply, dict)}
        answers, processes = Answers(), dict[str, Data]()
        for place, reply in replies:
            version = "[" in place.address
            if isinstance(reply, dict):
                _add(processes, reply | {"address": place.address})
            elif place not in answered and not (
                place.name and (place.name, not version) in heard and (place.name, version) not in heard
            ):
                answers.unanswered[place.address] = reply
        answers.processes = _told_apart(list(processes.values()))
        return answers

    def _replies(self, places: list[Place]) -> Iterator[tuple[Place, Data | str]]:
        for start in range(0, len(places), _AT_ONCE):
            with contextlib.ExitStack() as stack:
                calls = []
                for place in places[start : start + _AT_ONCE]:
                    channel = stack.enter_context(self.dial(place))
                    get: Any = channel.unary_unary(f"/{METHOD}", None, StringValue.FromString)
                    calls.append((place, get.future(b"", timeout=self.timeout, metadata=self.metadata)))
                yield from ((place, _reply(call)) for place, call in calls)


def _reply(call: Any) -> Data | str:
    """The report, or why there is none."""
    try:
        report = json.loads(call.result().value)
        if isinstance(report["pid"], int) and all(isinstance(each, dict) for each in report["guards"]):
            return dict(report)
    except grpc.RpcError as error:
        return f"{error.code().name}: {printable(error.details())}"
    except MALFORMED:
        pass
    return UNREADABLE


def _add(processes: dict[str, Data], report: Data) -> None:
    """A process counts once, though it may have several addresses, with different guards at each."""
    first = processes.setdefault(str(report.get("id") or (report["address"], report["pid"])), report)
    known = {str(guard.get("id")) for guard in first["guards"]}
    first["guards"] = [*first["guards"], *(g for g in report["guards"] if str(g.get("id")) not in known)]


def _told_apart(processes: list[Data]) -> list[Data]:
    """Workers that share a port are named by their ids too."""
    by_address: dict[str, list[Data]] = {}
    for process in processes:
        by_address.setdefault(process["address"], []).append(process)
    for address, same in by_address.items():
        for process in same if len(same) > 1 else ():
            process["address"] = f"{address} (process {process['pid']})"
    return processes
